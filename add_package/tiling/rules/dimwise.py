"""Ops that work along some dimensions and treat the others alike, such as softmax over channels."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from add_package.tiling.capture import Call, NoRule, Operand, captures, dimensions
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Reduction, Rule
from add_package.tiling.rules.torch_calls import describe, function_name, invoke


def dimwise(call: Call, dims: Sequence[int], args: Sequence[Any], kwargs: Any) -> list[Operand]:
    """Repeats the user's call on parts that are whole along `dims` of its first operand."""
    operands, described = describe(function_name(call), args, kwargs)
    several = len(call.results) > 1
    return [
        call.add("along", operands, described, dims, i if several else None, dtype=result.dtype)
        for i, result in enumerate(call.results)
    ]


def _dim_argument(args: Sequence[Any], kwargs: dict[str, Any], position: int, default: Any) -> Any:
    """Finds the argument that names the dimensions, by keyword or at `position`."""
    named = [kwargs[name] for name in ("dim", "dims", "axis") if name in kwargs]
    return next(iter([*named, *args[position:]]), default)


@captures("softmax log_softmax softmin argmax argmin amax amin logsumexp cumsum glu")
def with_dim(call: Call, input: Operand, *args: Any, **kwargs: Any) -> list[Operand]:
    """Captures an op whose `dim` is the first argument after its input."""
    dims = dimensions(_dim_argument(args, kwargs, 0, None), input.ndim)
    return dimwise(call, dims, (input, *args), kwargs)


@captures("max min")
def extreme(call: Call, input: Operand, *args: Any, **kwargs: Any) -> list[Operand]:
    """Captures `max` or `min`: along a dimension, or pointwise if it has two operands."""
    if len(call.signature.operands) == 1:
        return with_dim(call, input, *args, **kwargs)
    operands, described = describe(function_name(call), (input, *args), kwargs)
    return [call.add("pointwise", operands, described)]


@captures("flip")
def flip(call: Call, input: Operand, *args: Any, **kwargs: Any) -> list[Operand]:
    dims = args if len(args) > 1 else _dim_argument(args, kwargs, 0, None)
    return dimwise(call, dimensions(dims, input.ndim), (input, *args), kwargs)


@captures("channel_shuffle local_response_norm")
def across_channels(call: Call, input: Operand, *args: Any, **kwargs: Any) -> list[Operand]:
    return dimwise(call, [1], (input, *args), kwargs)


@captures("layer_norm rms_norm")
def layer_norm(
    call: Call, input: Operand, normalized_shape: Any, *args: Any, **kwargs: Any
) -> list[Operand]:
    count = len(normalized_shape) if isinstance(normalized_shape, list | tuple) else 1
    if len({operand.dtype for operand in call.signature.operands}) > 1:
        call.of_one_dtype(*call.signature.operands)
    dims = list(range(input.ndim - count, input.ndim))
    return dimwise(call, dims, (input, normalized_shape, *args), kwargs)


@captures("sum mean")
def total(
    call: Call, input: Operand, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Operand:
    if not call.result.is_floating_point():
        raise NoRule("it sums integers")
    is_mean = call.signature.function.__name__ == "mean"
    x = call.cast(input, call.result.dtype)
    return call.add("total", [x], dimensions(dim, input.ndim), is_mean)


def _other_axes(node: Node, shapes: list[Shape], dims: Sequence[int]) -> dict[int, Axis]:
    """Returns the axes besides `dims`, whether the op keeps those dimensions or drops them."""
    others = [dim for dim in range(len(shapes[0])) if dim not in dims]
    places = others if len(node.shape) == len(shapes[0]) else range(len(others))
    rest = [None] * (len(shapes) - 1)
    return {place: Axis([AxisLink(dim), *rest]) for place, dim in zip(places, others, strict=True)}


class Dimwise(Rule, op="along"):
    """An op along some dimensions. Attributes: the call, the dimensions, and which result it is."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return _other_axes(node, shapes, node.attrs[1])

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        described, _, index = node.attrs
        result = invoke(described, [part.tensor for part in parts])
        return result if index is None else result[index]


class Statistic(Reduction):
    """The base of rules that reduce one operand along the dimensions in their first attribute."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return _other_axes(node, shapes, node.attrs[0])

    def reduced(self, node: Node, shape: Shape) -> Iterable[int]:
        return node.attrs[0]


def keeps_dims(node: Node, part: Part) -> bool:
    """Says whether a reduction of this operand was called with `keepdim`."""
    return len(node.shape) == len(part.shape)


class Total(Statistic, op="total"):
    """A sum or a mean; global average pooling is one. Attributes: the dimensions, is_mean."""

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return self._reduce(node, parts[0], node.dtype)

    def partial(self, node: Node, parts: list[Part]) -> torch.Tensor:
        return self._reduce(node, parts[0], torch.promote_types(node.dtype, torch.float32))

    def combine(self, node: Node, partials: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        return (partials * shares if node.attrs[1] else partials).sum(0).to(node.dtype)

    def _reduce(self, node: Node, part: Part, dtype: torch.dtype) -> torch.Tensor:
        dims, is_mean = node.attrs
        keepdim = keeps_dims(node, part)
        return (torch.mean if is_mean else torch.sum)(part.tensor, dims, keepdim, dtype=dtype)
