"""Builds the templates of the commonest ops for new sizes, without fake tensors.

A trial on fake tensors takes milliseconds, and a deep network makes hundreds of calls that differ
only in sizes. So the first call of each kind is tried, and shows that its other arguments are
valid, and what dtype and layout its result has. Later ones need only the arithmetic of shapes.

Calls are of one kind if their operands have the same memory format, and have size 1 in the same
dimensions, because PyTorch chooses a result's strides by those. Any doubt leads to a trial.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from add_package.tiling.capture import (
    CAPTURES,
    Call,
    NoRule,
    Operand,
    Signature,
    Template,
    per_axis,
    spatial_rank,
)
from add_package.tiling.graph import Shape
from add_package.tiling.rules import convolution, normalization, pointwise, pooling, rearranging

# The limit bounds memory when a model's scalar arguments keep changing. A full cache is emptied.
_MAX_KINDS = 4096
# From this many elements on, PyTorch chooses other kernels, which may give another layout.
_HUGE = 2**31
_FORMATS = torch.contiguous_format, torch.channels_last, torch.channels_last_3d


class _Result(NamedTuple):
    """What a trial has shown of the result of every call of its kind."""

    dtype: torch.dtype
    memory_format: torch.memory_format
    is_in_place: bool


_results: dict[Hashable, _Result] = {}


def build_template(signature: Signature) -> Template:
    """Returns the same as `Call(signature).build()`, and raises the same."""
    call = Call(signature)
    try:
        shape = _result_shape(call)
        kind = _kind(signature, shape)
    except NoRule:
        return call.build()
    if known := _results.get(kind):
        first = signature.operands[0]
        operand = result = _without_data(first.shape, first.strides, first.dtype)
        if not known.is_in_place:
            result = _without_data(shape, _strides(shape, known.memory_format), known.dtype)
        call.assume(result, operand)
        with contextlib.suppress(NoRule):  # A trial may find another reason, which then counts.
            return call.build()
        return Call(signature).build()
    template = call.build()
    if len(template.outputs) == 1 and not (template.container or template.outputs[0].is_view):
        result, strides = call.result, template.outputs[0].strides
        if result.shape == shape and (formats := _formats(shape, strides)):
            if len(_results) >= _MAX_KINDS:
                _results.clear()
            _results[kind] = _Result(result.dtype, formats[0], template.returns_self)
    return template


def _without_data(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _require(condition: object) -> None:
    if not condition:
        raise NoRule("only a trial can tell")


def _kind(signature: Signature, shape: Shape) -> Hashable:
    """Returns all that decides a call's result, sizes apart."""
    function, args, kwargs, operands, *settings = signature
    _require(math.prod(shape) < _HUGE)
    arguments = _form(args), tuple(kwargs), _form(tuple(kwargs.values()))
    # A convolution's kernel, and so its layout, also depends on the size of the batch.
    is_convolution = CAPTURES[function] is convolution.conv
    batch = operands[0].shape[0] if is_convolution and not _are_contiguous(operands) else None
    return function, arguments, _ones(shape), batch, *settings, torch.get_default_dtype()


def _form(value: Any) -> Hashable:
    """Returns an argument without its tensors' sizes."""
    if isinstance(value, Operand):
        formats = _formats(value.shape, value.strides)
        _require(formats and math.prod(value.shape) < _HUGE)
        return _ones(value.shape), formats, value.dtype, value.device, value.grad
    if not isinstance(value, list | tuple):
        return repr(value)
    return type(value), *map(_item_form, value)


def _item_form(value: Any) -> Hashable:
    """Returns the `_form` of a list's item. For tensors that are joined, the set of theirs."""
    if isinstance(value, list | tuple) and value[1:] and isinstance(value[0], Operand):
        return frozenset(map(_form, value))
    return _form(value)


def _ones(shape: Shape) -> tuple[bool, ...]:
    return tuple(size == 1 for size in shape)


@lru_cache(maxsize=_MAX_KINDS)
def _formats(shape: Shape, strides: Shape) -> tuple[torch.memory_format, ...]:
    """Returns the memory formats in which a new tensor of this shape has just these strides."""
    possible = _FORMATS[:1] + {4: _FORMATS[1:2], 5: _FORMATS[2:]}.get(len(shape), ())
    return tuple(form for form in possible if _strides(shape, form) == strides)


def _strides(shape: Shape, memory_format: torch.memory_format) -> Shape:
    return torch.empty(shape, memory_format=memory_format, device="meta").stride()


def _are_contiguous(operands: Sequence[Operand]) -> bool:
    return all(torch.contiguous_format in _formats(x.shape, x.strides) for x in operands)


def _result_shape(call: Call) -> Shape:
    """Returns the shape of a call's result. Raises `NoRule` unless its sizes are surely valid."""
    signature = call.signature
    shape_of = _SHAPES.get(CAPTURES[signature.function])
    if not shape_of:
        raise NoRule("only a trial can tell")
    try:
        return shape_of(call, *signature.args, **signature.kwargs)
    except (TypeError, AttributeError, LookupError, ValueError, ArithmeticError) as error:
        raise NoRule("its arguments are malformed") from error


def _convolved(
    call: Call,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Shape:
    rank = spatial_rank(call)
    filters, channels, *kernel = weight.shape
    _require(input.ndim == weight.ndim == rank + 2)
    _require(input.shape[1] == channels * groups and filters % groups == 0)
    # Otherwise, the sizes choose between kernels that keep channels-last and kernels that do not.
    _require((rank, groups) == (2, 1) or _are_contiguous(call.signature.operands))
    if padding == "same":
        _require(all(size % 2 for size in kernel))  # PyTorch pads an even one in an op of its own.
        return input.shape[0], filters, *input.shape[2:]
    padding = 0 if padding == "valid" else padding
    return input.shape[0], filters, *_positions(input, rank, kernel, stride, padding, dilation)


def _max_pooled(
    call: Call,
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Shape:
    rank = spatial_rank(call)
    geometry = kernel_size, stride or kernel_size, padding, dilation
    return *input.shape[:-rank], *_positions(input, rank, *geometry, ceil_mode=ceil_mode)


def _average_pooled(
    call: Call,
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Shape:
    rank = spatial_rank(call)
    # In three dimensions, PyTorch wants the kernel to fit without the padding.
    _positions(input, rank, kernel_size, 1, 0, 1)
    return _max_pooled(call, input, kernel_size, stride, padding, 1, ceil_mode)


def _positions(x: Operand, rank: int, *geometry: Any, ceil_mode: bool = False) -> list[int]:
    """Counts a kernel's positions along each axis, given its size, stride, padding and dilation."""
    counts = []
    windows = convolution.windows(*(per_axis(value, rank) for value in geometry))
    for size, (extent, stride, padding) in zip(x.shape[-rank:], windows, strict=True):
        room = size + 2 * padding - extent
        _require(room >= 0 and stride > 0)
        # With `ceil_mode`, a last window may reach beyond the padding, unless it starts in it.
        last = -(-room // stride) if ceil_mode else room // stride
        counts.append(last + (not ceil_mode or last * stride < size + padding))
    return counts


def _normalized(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Shape:
    _require(all(x.shape == input.shape[1:2] for x in call.signature.operands[1:]))
    return input.shape


def _broadcast(call: Call, /, *args: Any, **kwargs: Any) -> Shape:
    shapes = (reversed(x.shape) for x in call.signature.operands)
    aligned = [set(sizes) for sizes in zip_longest(*shapes, fillvalue=1)]
    _require(all(len(sizes - {1}) <= 1 for sizes in aligned))
    return tuple(map(max, reversed(aligned)))


def _joined(call: Call, tensors: Sequence[Operand], dim: int = 0) -> Shape:
    shapes = [list(x.shape) for x in tensors]
    total = sum(shape[dim] for shape in shapes)
    for shape in shapes:
        shape[dim] = total
    _require(all(shape == shapes[0] for shape in shapes))
    return tuple(shapes[0])


# By capture function: what computes the result's shape. Each is called with the user's arguments,
# and so repeats PyTorch's signature, as the capture function does.
_SHAPES: dict[Callable[..., Any], Callable[..., Shape]] = {
    convolution.conv: _convolved,
    normalization.batch_norm: _normalized,
    pointwise.pointwise: _broadcast,
    pooling.avg_pool: _average_pooled,
    pooling.max_pool: _max_pooled,
    rearranging.cat: _joined,
}
