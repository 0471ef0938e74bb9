"""Records the ops of tensor subclasses, such as MONAI's MetaTensor.

The subclass's own `__torch_function__` runs for each op, as it would plainly, but with the recorder
still listening. So the op that it makes is deferred, and it then wraps the deferred result and
attaches its metadata, which stays on the master. The workers see only plain tensors.
"""

import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from add_package import torch_compat
from add_package.recording.deferred import Unrecordable, real_class, settled, thread_state

# The subclasses whose `__torch_function__` has turned out to need real tensors.
_unrecordable: weakref.WeakSet[type] = weakref.WeakSet()


def _overriding(types: Iterable[type]) -> set[Any]:
    """Returns the subclasses among an op's types whose `__torch_function__` has yet to run."""
    kinds = {*map(real_class, types)} - {torch.Tensor}
    return kinds if kinds and torch_compat.subclasses_are_enabled() else set()


def can_defer(kind: Any) -> bool:
    """Returns whether a deferred tensor can pass for one of this class, and then become one."""
    return (
        issubclass(kind, torch.Tensor)
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and not any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1])
        and kind not in _unrecordable
        and not _asks_for_exact_classes(kind)
    )


def _asks_for_exact_classes(kind: Any) -> bool:
    """Returns whether its `__torch_function__` may test a tensor's exact class.

    `type(x) is cls` would be false of a deferred tensor, whose class only derives from it.
    """
    methods = (vars(base).get("__torch_function__") for base in kind.__mro__)
    codes = [getattr(getattr(method, "__func__", None), "__code__", None) for method in methods]
    return any(code and {"type", "__class__"} & {*code.co_names} for code in codes)


def dispatch_target(types: Iterable[type]) -> Any:
    """Returns the one subclass to `dispatch` a call to, or None."""
    if len(kinds := _overriding(types)) != 1:
        return None
    (kind,) = kinds
    return kind if can_defer(kind) and inspect.ismethod(kind.__torch_function__) else None


def reason_not_to_record(types: Iterable[type]) -> str | None:
    """Says why an op without a `dispatch_target` cannot be recorded, or returns None if it can."""
    names = " and ".join(sorted(kind.__name__ for kind in _overriding(types)))
    return f"an operand is a {names}, which needs real tensors" if names else None


def dispatch(
    recorder: TorchFunctionMode, kind: Any, func: Any, types: Iterable[type], args: Any, kwargs: Any
) -> Any:
    """Calls the subclass's `__torch_function__`, with the recorder listening."""
    types, results = tuple({*map(real_class, types)}), dict[Any, Any]()
    outer, thread_state.subclass_results = getattr(thread_state, "subclass_results", None), results
    try:
        with recorder:
            if (result := kind.__torch_function__(func, types, args, kwargs)) is not NotImplemented:
                return result
    except Unrecordable:
        _unrecordable.add(kind)
    finally:
        thread_state.subclass_results = outer
    # Once more, with real tensors. The op itself must not run twice: it may draw or work in place.
    args, kwargs, results = settled((args, kwargs, results))
    with _Replaying(results):
        if (result := kind.__torch_function__(func, types, args, kwargs)) is not NotImplemented:
            return result
    return func(*args, **kwargs)  # PyTorch then says that the subclass does not support it.


def remember_result(func: Any, result: Any) -> Any:
    """Keeps the result of an op that a subclass has made, until its `dispatch` is over."""
    if (results := getattr(thread_state, "subclass_results", None)) is not None:
        results.setdefault(func, result)
    return result


class _Replaying(TorchFunctionMode):
    """Answers the first call of each function with the result that it has had before."""

    def __init__(self, results: dict[Any, Any]) -> None:
        super().__init__()
        self._results = results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._results.pop(func) if func in self._results else func(*args, **(kwargs or {}))
