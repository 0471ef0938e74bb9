"""Finds the template of an op, which is the nodes that it adds to a graph, and caches it."""

import contextlib
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import torch

from add_package.recording.deferred import Deferred, real_class
from add_package.recording.resizing import build_template
from add_package.tiling.capture import Invalid, NoRule, Operand, Signature, Template
from add_package.wire.tensors import can_travel

_CONSTANTS = (type(None), type(...), bool, int, str, torch.dtype, torch.device, torch.memory_format)
# The limit bounds memory when input shapes keep changing. It must exceed the distinct ops of a deep
# network, or every call would build its templates again.
_MAX_CACHED = 8192
# An op that has no template is cached as the reason.
_cache: dict[Hashable, Template | str] = {}


class _ArgumentDescriber:
    """Replaces the tensors in an op's arguments by `Operand`s, and builds the op's cache key.

    It is a class because a recursive closure is a reference cycle, which would keep tensors alive
    that the user has dropped.
    """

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
    """Returns the op's template, and its tensors in the template's order.

    Raises `NoRule`; or, for a call that is a mistake, what plain PyTorch raises.
    """
    describer = _ArgumentDescriber()
    args, kwargs = (
        describer.describe(args),
        {name: describer.describe(item) for name, item in kwargs.items()},
    )
    tensors = describer.tensors
    kind = main_device(tensors).type
    casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    autocast = torch.get_autocast_dtype(kind) if casts else None
    settings = torch.is_grad_enabled(), autocast, norm_group
    full_key = function, *describer.key, *kwargs, *settings, torch.get_default_dtype()
    found = _cache.get(full_key)
    if found is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        signature = Signature(function, args, kwargs, describer.operands, *settings)
        found = _cache[full_key] = _build(signature, tensors)
    if isinstance(found, str):
        raise NoRule(found)
    return found, tensors


def main_device(tensors: list[torch.Tensor]) -> torch.device:
    """Returns the device on which an op runs. A scalar on the CPU may go with tensors anywhere."""
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), torch.device("cpu"))


def _operand(index: int, tensor: torch.Tensor) -> Operand:
    kind: Any = real_class(type(tensor))
    has_own_kernels = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if has_own_kernels or not can_travel(tensor) or tensor.is_complex():
        raise NoRule("an operand is not an ordinary dense tensor of real numbers")
    if tensor.numel() == 0:
        raise NoRule("an operand is empty")
    grad = torch.is_grad_enabled() and tensor.requires_grad
    return Operand(index, tuple(tensor.shape), tensor.dtype, grad, tensor.stride(), tensor.device)


def _build(signature: Signature, tensors: list[torch.Tensor]) -> Template | str:
    """Returns a new template, or the reason that there is none."""
    try:
        return build_template(signature)
    except Invalid as invalid:
        reason = str(invalid)
    except NoRule as no_rule:
        return str(no_rule)
    _raise_if_invalid(signature, tensors)
    return reason


def _raise_if_invalid(signature: Signature, tensors: list[torch.Tensor]) -> None:
    """Lets PyTorch reject a call in its own words before any job is queued.

    Ones stand in for the operands that have no value yet. So the call is not tried if one of those
    could be a size, an index or a rate: the error might then be ours, and not the user's.
    """
    others = [tensor for tensor in tensors[1:] if isinstance(tensor, Deferred)]
    if any(x.dim() < 2 or x.numel() == 1 or not x.is_floating_point() for x in others):
        return
    device = main_device(tensors)
    with (
        torch.no_grad(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        contextlib.suppress(torch.OutOfMemoryError),
    ):
        pairs = zip(signature.operands, tensors, strict=True)
        signature.call_with(
            [o.ones() if isinstance(x, Deferred) else _copy(x, o) for o, x in pairs]
        )


def _copy(tensor: torch.Tensor, like: Operand) -> torch.Tensor:
    """Copies a tensor with its strides, which decide whether a view is possible."""
    return tensor.clone() if 0 in like.strides else like.empty().copy_(tensor)
