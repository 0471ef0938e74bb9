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

from add_package import torch_compat
from add_package.master.deferred import Unrecordable, real_class, thread_state

# Those whose `__torch_function__` has turned out to need real tensors.
_unrecordable: weakref.WeakSet[type] = weakref.WeakSet()


def _overriding(types: Iterable[type]) -> set[Any]:
    """Of the types that PyTorch found in a call, those that have yet to hear of it."""
    kinds = {*map(real_class, types)} - {torch.Tensor}
    return kinds if kinds and torch_compat.subclasses_are_heard() else set()


def can_defer(kind: Any) -> bool:
    """Whether a deferred tensor can pass for one of this class, and then become one."""
    return (
        issubclass(kind, torch.Tensor)
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
        and not any("__init_subclass__" in vars(base) for base in kind.__mro__[:-1])
        and kind not in _unrecordable
    )


def in_charge(types: Iterable[type]) -> Any:
    """Returns the one subclass to `dispatch` a call to, or None."""
    if len(kinds := _overriding(types)) != 1:
        return None
    (kind,) = kinds
    return kind if can_defer(kind) and inspect.ismethod(kind.__torch_function__) else None


def objection(types: Iterable[type]) -> str | None:
    """Says why a call that no subclass is `in_charge` of cannot be recorded, if it cannot."""
    names = " and ".join(sorted(kind.__name__ for kind in _overriding(types)))
    return f"an operand is a {names}, which needs real tensors" if names else None


def dispatch(kind: Any, func: Any, types: Iterable[type], args: Any, kwargs: Any) -> Any:
    """Raises `Unrecordable` if the call must run on the master after all."""
    before, thread_state.is_in_subclass = getattr(thread_state, "is_in_subclass", False), True
    try:
        result = kind.__torch_function__(func, tuple({*map(real_class, types)}), args, kwargs)
        if result is NotImplemented:
            raise Unrecordable
    except Unrecordable:
        _unrecordable.add(kind)
        raise
    finally:
        thread_state.is_in_subclass = before
    return result
