"""PyTorch's private interfaces that the master relies on, in one place for the next upgrade."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from torch._functorch import eager_transforms, vmap
from torch.autograd.function import FunctionMeta, _SingleLevelFunction

_SCRIPTS = (torch._C.ScriptFunction, torch._C.ScriptMethod)
# Where torch.func begins a transform, and is about to wrap its arguments.
_TRANSFORM_ENTRIES = {
    vmap: ["_vmap_increment_nesting"],
    eager_transforms: ["_grad_increment_nesting", "_jvp_increment_nesting"],
}
# It is compiled from torch 2.14 on.
_APPLY_IS_PYTHON = isinstance(vars(torch.autograd.Function)["apply"], classmethod)
_FUNCTION_HOOK = (
    (_SingleLevelFunction, "apply") if _APPLY_IS_PYTHON else (FunctionMeta, "__getattribute__")
)
_originals: dict[tuple[Any, str], Any] = {}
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


def swap_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """The core of `torch.utils.swap_tensors`, in one step that no thread can come between."""
    torch._C._swap_tensor_impl(first, second)


def forbid_raw_access(tensor: torch.Tensor) -> None:
    """Compiled code that asks for its memory gets an error, instead of a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # type: ignore[attr-defined]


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
def intercepting_opaque_calls(
    interceptor: Callable[..., Any], flush: Callable[[], None]
) -> Iterator[None]:
    """Routes custom autograd Functions and TorchScript to `interceptor(name, call, args, kwargs)`.

    They and torch.func bypass `__torch_function__`, and link their arguments into autograd's graph
    at once. The patch of `apply` lies below `Function`, so it also catches one that was bound at
    import time.
    """
    global _patch_users

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return interceptor(cls.__name__, super(_SingleLevelFunction, cls).apply, args, kwargs)

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        original = _originals[type(script), "__call__"].__get__(script)
        return interceptor(f"TorchScript {script.name}", original, args, kwargs)

    def look_up(cls: Any, name: str) -> Any:
        """Where `apply` is compiled, it asks for `setup_context` before it links anything."""
        found = type.__getattribute__(cls, name)
        if name not in ("apply", "setup_context", "forward") or cls.__module__.startswith(
            "add_package."
        ):
            return found
        if name == "setup_context":
            flush()
            return found
        return wraps(found)(lambda *args, **kwargs: interceptor(cls.__name__, found, args, kwargs))

    def enter(original: Callable[..., Any], *args: Any) -> Any:
        flush()
        return original(*args)

    with _patch_lock:
        _patch_users += 1
        if _patch_users == 1:
            patches: dict[tuple[Any, str], Any] = {(kind, "__call__"): call for kind in _SCRIPTS}
            for module, names in _TRANSFORM_ENTRIES.items():
                patches |= {
                    (module, n): partial(enter, vars(module)[n]) for n in names if n in vars(module)
                }
            for (owner, name), patch in patches.items():
                _originals[owner, name] = vars(owner)[name]
                setattr(owner, name, patch)
            owner, name = _FUNCTION_HOOK
            setattr(owner, name, classmethod(apply) if _APPLY_IS_PYTHON else look_up)
    try:
        yield
    finally:
        with _patch_lock:
            _patch_users -= 1
            if _patch_users == 0:
                delattr(*_FUNCTION_HOOK)
                for (owner, name), original in _originals.items():
                    setattr(owner, name, original)


def is_batched(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and torch._C._functorch.is_legacy_batchedtensor(tensor)
