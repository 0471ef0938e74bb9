"""Pooling, in one to three dimensions."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from add_package.tiling.capture import Call, NoRule, Operand, captures, per_axis, spatial_rank
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region, sizes
from add_package.tiling.rule import Axis, AxisLink, Roles, Rule, passed_through, scaled
from add_package.tiling.rules.convolution import Window, windows
from add_package.tiling.rules.pointwise import apply


def _in_every_rank(*patterns: str) -> str:
    return " ".join(pattern.format(f"{rank}d") for pattern in patterns for rank in (1, 2, 3))


def _geometry(call: Call, kernel: Any, stride: Any, padding: Any, dilation: Any) -> list[Shape]:
    if not call.result.is_floating_point():
        raise NoRule("it pools integers")
    values = (kernel, stride or kernel, padding, dilation)
    return [per_axis(value, spatial_rank(call)) for value in values]


def _values_and_indices(call: Call, op: str, x: Operand, *attrs: Any) -> list[Operand]:
    """Adds a node for the maxima, and one for their indices if the call returns those."""
    kinds = zip(("max", "argmax"), call.results, strict=False)
    return [call.add(op, [x], kind, *attrs, dtype=result.dtype) for kind, result in kinds]


@captures(_in_every_rank("max_pool{}", "max_pool{}_with_indices"))
def max_pool(
    call: Call,
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> list[Operand]:
    geometry = _geometry(call, kernel_size, stride, padding, dilation)
    return _values_and_indices(call, "pool", input, geometry, ceil_mode)


@captures(_in_every_rank("avg_pool{}"))
def avg_pool(
    call: Call,
    input: Operand,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Operand:
    geometry = _geometry(call, kernel_size, stride, padding, 1)
    divisor = [] if divisor_override is None else [divisor_override]
    return call.add("pool", [input], "avg", geometry, ceil_mode, count_include_pad, *divisor)


@captures(_in_every_rank("lp_pool{}"))
def lp_pool(
    call: Call,
    input: Operand,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Operand:
    if not math.isfinite(norm_type):
        raise NoRule("its norm is infinite")
    powers = apply(call, "torch.pow", input, norm_type)
    mean = avg_pool(call, powers, kernel_size, stride, 0, ceil_mode)
    # PyTorch's way to give a mean of 0 a gradient of 0.
    size = apply(call, "torch.relu", apply(call, "torch.abs", mean))
    signed = apply(call, "torch.mul", apply(call, "torch.sign", mean), size)
    total = apply(call, "torch.mul", signed, math.prod(per_axis(kernel_size, spatial_rank(call))))
    return apply(call, "torch.pow", total, 1 / norm_type)


def adaptive_average(call: Call, x: Operand, rank: int) -> Operand:
    """Adds an adaptive average pool. A global one is a mean, which can be a barrier."""
    if set(call.result.shape[-rank:]) == {1}:
        return call.add("total", [x], list(range(x.ndim - rank, x.ndim)), True)
    return call.add("adaptive_pool", [x], "avg", rank)


@captures(_in_every_rank("adaptive_avg_pool{}"))
def adaptive_avg_pool(call: Call, input: Operand, output_size: Any) -> Operand:
    return adaptive_average(call, input, spatial_rank(call))


@captures(_in_every_rank("adaptive_max_pool{}", "adaptive_max_pool{}_with_indices"))
def adaptive_max_pool(
    call: Call, input: Operand, output_size: Any, return_indices: bool = False
) -> list[Operand]:
    return _values_and_indices(call, "adaptive_pool", input, spatial_rank(call))


@captures(_in_every_rank("fractional_max_pool{}", "fractional_max_pool{}_with_indices"))
def fractional_max_pool(
    call: Call, input: Operand, kernel_size: Any, *, _random_samples: Any = None, **sizes: Any
) -> list[Operand]:
    rank = spatial_rank(call)
    if call.result.dim() != rank + 2:
        raise NoRule("its operand is not a batch")
    samples = _random_samples or call.uniform((*input.shape[:2], rank))
    kinds = enumerate(call.results)
    return [
        call.add("fractional_pool", [input, samples], kernel_size, i, dtype=r.dtype)
        for i, r in kinds
    ]


@captures(_in_every_rank("max_unpool{}"))
def max_unpool(call: Call, input: Operand, indices: Operand, *args: Any, **kwargs: Any) -> Operand:
    return call.add("unpool", [input, indices], spatial_rank(call))


def _function(pattern: str, rank: int) -> Callable[..., Any]:
    return getattr(F, pattern.format(f"{rank}d"))


def _in_whole_image(indices: torch.Tensor, x: Part, rank: int) -> torch.Tensor:
    """Converts flat indices into a part's last `rank` dimensions to those of the whole tensor."""
    result, step = torch.zeros_like(indices), 1
    for dim in range(-1, -rank - 1, -1):
        start, stop = x.region[dim]
        result += (indices % (stop - start) + start) * step
        indices, step = indices // (stop - start), step * x.shape[dim]
    return result


def _roles(node: Node, rank: int) -> Roles:
    return Roles(0 if len(node.shape) > rank + 1 else None, space=rank)


class Pool(Rule, op="pool"):
    """Pooling with a fixed window.

    Attributes: "max", "argmax" or "avg"; the geometry; then PyTorch's remaining arguments.

    A part starts on the stride grid, and PyTorch pools it with the user's own arguments. Windows
    that reach a false border are cropped away. At true borders padding, `ceil_mode` and the
    divisors are then PyTorch's own.
    """

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        geometry = windows(*node.attrs[1])
        first = len(node.shape) - len(geometry)
        axes = passed_through(range(first))
        for dim, window in enumerate(geometry, first):
            axes[dim] = Axis([self._link(dim, window, shapes[0][dim], node.shape[dim])])
        return axes

    def _link(self, dim: int, window: Window, size: int, count: int) -> AxisLink:
        def span(start: int, stop: int) -> tuple[int, int]:
            low, high = window.covers(size, count, start, stop)
            # PyTorch refuses some inputs that are smaller than the kernel.
            low = max(min(low, size - window.extent), 0)
            low -= low % window.stride
            return low, max(high, low + window.extent)

        return AxisLink(dim, span)

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        kind, (kernel, stride, padding, dilation), *rest = node.attrs
        x, rank = parts[0], len(kernel)
        if kind == "avg":
            pooled = _function("avg_pool{}", rank)(x.tensor, kernel, stride, padding, *rest)
        else:
            function = _function("max_pool{}" if kind == "max" else "max_pool{}_with_indices", rank)
            pooled = function(x.tensor, kernel, stride, padding, dilation, *rest)
        if kind == "argmax":
            pooled = _in_whole_image(pooled[1], x, rank)
        starts = [span[0] // step for span, step in zip(x.region[-rank:], stride, strict=True)]
        made = tuple((a, a + size) for a, size in zip(starts, pooled.shape[-rank:], strict=True))
        return Part(pooled, out[:-rank] + made, node.shape).window(out)

    def roles(self, node: Node) -> Roles:
        return _roles(node, len(node.attrs[1][0]))


class AdaptivePool(Rule, op="adaptive_pool"):
    """Pooling to a given size. Attributes: "max", "argmax" or "avg"; the rank."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        first = len(node.shape) - node.attrs[1]
        axes = passed_through(range(first))
        for dim in range(first, len(node.shape)):
            # The bins repeat with this period, so PyTorch finds the same ones in a whole number
            # of periods as in the whole image.
            size, count = shapes[0][dim], node.shape[dim]
            axes[dim] = Axis([scaled(dim, size, count)], grain=count // math.gcd(size, count))
        return axes

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        (kind, rank), x = node.attrs, parts[0]
        if kind == "avg":
            return _function("adaptive_avg_pool{}", rank)(x.tensor, sizes(out)[-rank:])
        pooled = _function("adaptive_max_pool{}_with_indices", rank)(x.tensor, sizes(out)[-rank:])
        return pooled[0] if kind == "max" else _in_whole_image(pooled[1], x, rank)

    def roles(self, node: Node) -> Roles:
        return _roles(node, node.attrs[1])


class FractionalPool(Rule, op="fractional_pool"):
    """Pooling with random windows, so space is not cut. Attributes: kernel, and which result."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return {dim: Axis([AxisLink(dim)] * 2) for dim in (0, 1)}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        (kernel, result), (x, samples) = node.attrs, parts
        function = _function("fractional_max_pool{}_with_indices", len(out) - 2)
        return function(x.tensor, kernel, node.shape[2:], _random_samples=samples.tensor)[result]


class Unpool(Rule, op="unpool"):
    """Max unpooling. An index may point anywhere, so space is not cut. Attribute: the rank."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return {dim: Axis([AxisLink(dim)] * 2) for dim in range(len(node.shape) - node.attrs[0])}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        rank = node.attrs[0]
        values, indices = (part.tensor.flatten(-rank) for part in parts)
        canvas = values.new_zeros(sizes(out)).flatten(-rank)
        return canvas.scatter(-1, indices, values).view(sizes(out))
