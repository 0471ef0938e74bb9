"""From a call's actual arguments to its cached template."""

import contextlib
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import torch

from add_package.master.deferred import Deferred
from add_package.tiling.capture import Call, Invalid, NoRule, Operand, Signature, Template
from add_package.wire.tensors import can_travel

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, Deferred)
_CONSTANTS = (type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format)
_MAX_CACHED = 8192
_cache: dict[Hashable, Template | str] = {}


class _Arguments:
    """Not a recursive closure, whose cycle would keep tensors alive that the user has dropped."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self.operands: list[Operand] = []
        self.key: list[Hashable] = []

    def describe(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            operand = _operand(len(self.tensors), value)
            self.tensors.append(value)
            self.operands.append(operand)
            self.key.append(operand)
            return operand
        if isinstance(value, list | tuple):
            self.key.append((type(value), len(value)))
            return (list if isinstance(value, list) else tuple)(map(self.describe, value))
        if isinstance(value, slice):
            self.key.append(slice)
            bounds = self.describe((value.start, value.stop, value.step))
            if any(isinstance(bound, Operand) for bound in bounds):
                raise NoRule("it indexes with a tensor or a list")
            return slice(*bounds)
        if not isinstance(value, _CONSTANTS):
            if not isinstance(value, numbers.Real):
                raise NoRule("there is no rule for these arguments")
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        # As text, because 1, 1.0 and True are equal and make different calls.
        self.key.append(repr(value))
        return value


def template_for(
    function: Callable[..., Any], args: Any, kwargs: dict[str, Any], norm_group: int | None
) -> tuple[Template, list[torch.Tensor]]:
    """With the call's tensors, in the template's order.

    Raises `NoRule`; or, for a call that is a mistake, what plain PyTorch raises.
    """
    seen = _Arguments()
    args, kwargs = seen.describe(args), {name: seen.describe(item) for name, item in kwargs.items()}
    tensors = seen.tensors
    kind = main_device(tensors).type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    autocast = torch.get_autocast_dtype(kind) if casts else None
    settings = torch.is_grad_enabled(), autocast, norm_group
    full_key = function, *seen.key, *kwargs, *settings, torch.get_default_dtype()
    found = _cache.get(full_key)
    if found is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        found = _cache[full_key] = _build(
            Signature(function, args, kwargs, seen.operands, *settings)
        )
    if isinstance(found, str):
        raise NoRule(found)
    return found, tensors


def main_device(tensors: list[torch.Tensor]) -> torch.device:
    """A number on the CPU may go with tensors anywhere."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _operand(index: int, tensor: torch.Tensor) -> Operand:
    if type(tensor) not in _PLAIN_TENSORS or not can_travel(tensor) or tensor.is_complex():
        raise NoRule("an operand is not an ordinary dense tensor of real numbers")
    if tensor.numel() == 0:
        raise NoRule("an operand is empty")
    grad = torch.is_grad_enabled() and tensor.requires_grad
    return Operand(index, tuple(tensor.shape), tensor.dtype, grad, tensor.stride(), tensor.device)


def _build(signature: Signature) -> Template | str:
    try:
        return Call(signature).build()
    except Invalid as doubt:
        reason = str(doubt)
    except NoRule as refusal:
        return str(refusal)
    # If it is a mistake, PyTorch says so in its own words, and before any job is queued.
    with torch.no_grad(), contextlib.suppress(torch.OutOfMemoryError):
        signature.call_with([operand.zeros() for operand in signature.operands])
    return reason
