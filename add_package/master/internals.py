"""PyTorch's private interfaces that the master relies on, in one place for the next upgrade."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction

_SCRIPT_CALLS: dict[Any, Any] = {
    kind: vars(kind)["__call__"] for kind in (torch._C.ScriptFunction, torch._C.ScriptMethod)
}
_patch_lock = threading.Lock()
_patch_users = 0


def saved_tensor_hooks() -> Any:
    """Those in force. Checkpointing is built on them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def graph_is_retained() -> bool:
    """During a backward pass: whether it was started with `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def active_transform() -> str | None:
    """What else is watching or rewriting PyTorch's calls, and would not see the workers' part."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return "a torch.func transform, or forward-mode differentiation, is active"
    if torch._C._is_tracing() or torch.compiler.is_compiling():
        return "the model is being traced or compiled"
    return None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For our own arithmetic, which no recorder and no autocast may touch."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def intercepting_opaque_calls(interceptor: Callable[..., Any]) -> Iterator[None]:
    """Routes custom autograd Functions and TorchScript to `interceptor(name, call, args, kwargs)`.

    Both bypass `__torch_function__`, and link their arguments into autograd's graph at once. The
    patch of `apply` lies below `Function`, so it also catches one that was bound at import time.
    """
    global _patch_users

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return interceptor(cls.__name__, super(_SingleLevelFunction, cls).apply, args, kwargs)

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = _SCRIPT_CALLS[type(script)].__get__(script)
        return interceptor(f"TorchScript {script.name}", original, args, kwargs)

    with _patch_lock:
        _patch_users += 1
        if _patch_users == 1:
            _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[attr-defined]
            for kind in _SCRIPT_CALLS:
                kind.__call__ = call
    try:
        yield
    finally:
        with _patch_lock:
            _patch_users -= 1
            if _patch_users == 0:
                del _SingleLevelFunction.apply  # type: ignore[attr-defined]
                for kind, original in _SCRIPT_CALLS.items():
                    kind.__call__ = original


def is_batched(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)
