"""Runs the `forward` of a custom autograd Function as ordinary code, when no gradient is needed.

Its ops are then recorded like any others. But a Function is also where models call C++ extensions,
which read a tensor's memory without telling any mode. So Python's profiling hook watches for calls
of compiled code, and has the deferred tensors computed just before one.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from add_package import torch_compat

# The compiled functions of these packages either go through the recorder, or read no tensor.
_HARMLESS_PACKAGES = {"torch", *sys.stdlib_module_names}


class _Context(FunctionCtx):
    """The `ctx` of a call that has no backward. It saves nothing, and so holds no value."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(map(_requires_grad, args))
        self.dirty_tensors = self.saved_tensors = ()

    def save_for_backward(self, *tensors: torch.Tensor) -> None:
        pass

    def save_for_forward(self, *tensors: torch.Tensor) -> None:
        pass


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def can_inline(function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Says whether `inline` can take the place of this call of the Function's `apply`."""
    if torch.is_grad_enabled() and any(map(_requires_grad, (*args, *kwargs.values()))):
        return False
    _, setup_context = torch_compat.function_methods(function)
    # A thread has one profiling hook, and a profiler's cannot be put back once it is replaced.
    return sys.getprofile() is None and (setup_context is not None or not kwargs)


def inline(
    function: type, args: tuple[Any, ...], kwargs: dict[str, Any], on_compiled: Callable[[], None]
) -> Any:
    """Does what the Function's `apply` would. It calls `on_compiled` before any compiled code."""
    forward, setup_context = torch_compat.function_methods(function)
    if setup_context:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    ctx = _Context(args)

    def as_returned(x: Any) -> Any:
        """Returns an output as `apply` does: without a gradient, and no input unless changed."""
        if _requires_grad(x):
            return x.detach()
        is_input = isinstance(x, torch.Tensor) and any(x is arg for arg in args)
        return x.view_as(x) if is_input and not any(x is d for d in ctx.dirty_tensors) else x

    with torch.no_grad():
        with _watching_compiled_calls(on_compiled):
            result = forward(*args, **kwargs) if setup_context else forward(ctx, *args)
            if setup_context:
                setup_context(ctx, args, result)
        if not isinstance(result, tuple):
            return as_returned(result)
        return getattr(type(result), "_make", type(result))(map(as_returned, result))


@contextlib.contextmanager
def _watching_compiled_calls(on_compiled: Callable[[], None]) -> Iterator[None]:
    def watch(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _may_read_memory(function):
            on_compiled()

    try:
        sys.setprofile(watch)
        yield
    finally:
        sys.setprofile(None)


def _may_read_memory(function: Any) -> bool:
    """Says whether a compiled function or method could read a tensor past the recorder."""
    if function.__module__ is None:  # A method, of which only those of compiled classes get here.
        owner = function.__self__
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        module = next((k.__module__ for k in kinds if function.__name__ in vars(k)), "builtins")
    else:
        module = function.__module__
    return module.partition(".")[0] not in _HARMLESS_PACKAGES or "dlpack" in function.__name__
