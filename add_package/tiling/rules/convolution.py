"""Convolution and transposed convolution, in one to three dimensions.

With kernel extent k = dilation * (size - 1) + 1, outputs [a, b) read these inputs:

    a * stride - padding                           (b - 1) * stride - padding + k
    |<---------------------------------------------------------------------->|
     0  0 | x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x  x | 0  0

Only what lies beyond the true border is padding. The rest is the halo, read from the operand.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from add_package.tiling.capture import Call, Invalid, Operand, captures, per_axis, spatial_rank
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region, Span, sizes
from add_package.tiling.rule import Axis, AxisLink, Roles, Rule, passed_through, scaled

CONVOLUTIONS = ("conv", "conv_transpose")
# A tile makes up to this many times its outputs to avoid a padded copy, which costs about as much.
_MOST_OUTPUTS = 1.07


class Window(NamedTuple):
    """A kernel's geometry along one axis."""

    extent: int
    stride: int
    # Before the first element. What comes after the last follows from the output's size.
    padding: int

    def reads(self, start: int, stop: int) -> Span:
        """Returns the inputs that these outputs read, which may reach into the padding."""
        return (
            start * self.stride - self.padding,
            (stop - 1) * self.stride - self.padding + self.extent,
        )

    def covers(self, size: int, count: int, start: int, stop: int) -> Span:
        """Returns what these of `count` outputs read, and the inputs after them that none reads.

        Plain PyTorch computes those too, and a NaN among them reaches the weights' gradients.
        """
        low, high = self.reads(start, stop)
        return low, size if stop == count else max(high, stop * self.stride - self.padding)

    def readers(self, start: int, stop: int) -> Span:
        """Returns the positions of the kernel at which it touches this span."""
        first = -(-(start + self.padding - self.extent + 1) // self.stride)
        return first, (stop - 1 + self.padding) // self.stride + 1


def windows(kernel: Shape, stride: Shape, padding: Shape, dilation: Shape) -> list[Window]:
    """Returns the `Window` along each axis, from PyTorch's arguments."""
    geometry = zip(kernel, stride, padding, dilation, strict=True)
    return [Window(d * (k - 1) + 1, s, p) for k, s, p, d in geometry]


def convolution_flops(input: Shape, weight: Shape, output: Shape, *, transposed: bool) -> int:
    return 2 * math.prod(input if transposed else output) * math.prod(weight[1:])


def _operands(call: Call, x: Operand, weight: Operand, bias: Operand | None) -> list[Operand]:
    rank = spatial_rank(call)
    if weight.ndim != rank + 2 or (bias and bias.shape != (call.result.shape[-rank - 1],)):
        raise Invalid("its weight or bias has the wrong shape")
    return call.of_one_dtype(x, weight, bias)


@captures("conv1d conv2d conv3d")
def conv(
    call: Call,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Operand:
    operands, rank = _operands(call, input, weight, bias), spatial_rank(call)
    dilation = per_axis(dilation, rank)
    if padding == "same":
        padding = [d * (k - 1) // 2 for d, k in zip(dilation, weight.shape[2:], strict=True)]
    padding = per_axis(0 if padding == "valid" else padding, rank)
    return call.add("conv", operands, per_axis(stride, rank), padding, dilation, groups)


@captures("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(
    call: Call,
    input: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Operand:
    operands, rank = _operands(call, input, weight, bias), spatial_rank(call)
    stride, padding, dilation, extra = (
        per_axis(value, rank) for value in (stride, padding, dilation, output_padding)
    )
    if any(not 0 <= e < max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)):
        raise Invalid("its output padding is too large")
    return call.add("conv_transpose", operands, stride, padding, dilation, groups, extra)


class _Convolving(Rule):
    """The base of both convolutions. Attributes: stride, padding, dilation, groups."""

    saves = (0, 1)
    transposed: bool

    def roles(self, node: Node) -> Roles:
        rank = len(node.attrs[0])
        channel = len(node.shape) - rank - 1
        return Roles(0 if channel else None, channel, rank)

    def flops(self, node: Node, shapes: list[Shape]) -> int:
        return convolution_flops(shapes[0], shapes[1], node.shape, transposed=self.transposed)

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        channel, count = len(node.shape) - len(node.attrs[0]) - 1, len(shapes)
        axes = passed_through(range(channel), count)
        for dim, window in enumerate(self._windows(node, shapes[1]), channel + 1):
            covers = partial(window.covers, shapes[0][dim], node.shape[dim])
            link = AxisLink(dim, window.readers if self.transposed else covers)
            axes[dim] = Axis([link, None, None][:count])
        groups = node.attrs[3]
        if groups == 1:
            axes[channel] = Axis([None, AxisLink(int(self.transposed)), AxisLink(0)][:count])
        else:
            reads, filters = shapes[0][channel] // groups, node.shape[channel] // groups
            rows = scaled(0, reads, filters) if self.transposed else AxisLink(0)
            axes[channel] = Axis(
                [scaled(channel, reads, filters), rows, AxisLink(0)][:count], filters
            )
        return axes

    def _windows(self, node: Node, weight: Shape) -> list[Window]:
        return windows(weight[2:], *node.attrs[:3])

    def _groups(self, node: Node, x: Part) -> int:
        """Returns the number of groups that this part has."""
        channel = -len(node.attrs[0]) - 1
        return node.attrs[3] * x.tensor.shape[channel] // x.shape[channel]


def _is_strided_1x1(node: Node, parts: list[Part]) -> bool:
    """Returns whether this is a strided 1x1 convolution that needs a gradient.

    With few channels, channels-last, oneDNN's backward for those writes out of bounds. That was
    seen in torch 2.9 to 2.14.
    """
    return node.grad and max(node.attrs[0]) > 1 and set(parts[1].shape[2:]) == {1}


class Convolution(_Convolving, op="conv"):
    """A convolution, whose tiles read a halo."""

    transposed = False

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        x, padding, groups, made = self.prepare(node, parts, out)
        stride, _, dilation, _ = node.attrs
        bias = parts[2].tensor if len(parts) > 2 else None
        function = (F.conv1d, F.conv2d, F.conv3d)[len(stride) - 1]
        if _is_strided_1x1(node, parts) and not any(padding):
            steps = [1] * (x.dim() - len(stride)) + list(stride)
            x, stride = x[tuple(slice(None, None, step) for step in steps)], 1
        result = function(x, parts[1].tensor, bias, stride, padding, dilation, groups)
        return Part(result, made, node.shape).window(out)

    def prepare(
        self, node: Node, parts: list[Part], out: Region
    ) -> tuple[torch.Tensor, list[int], int, Region]:
        """Returns the operand, the padding and the groups for PyTorch's convolution, and the
        region that it then makes, which is right within `out`.

        Its padding is free but symmetric. So a tile at one border makes a few outputs too many at
        its other end, which costs less than a padded copy of its operand.
        """
        x, rank = parts[0], len(node.attrs[0])
        wanted, made, padding = list(x.region), list(out), [0] * rank
        for dim, window in enumerate(self._windows(node, parts[1].shape), -rank):
            (first, last), (start, stop), reads = x.region[dim], out[dim], window.reads(*out[dim])
            pad = max(first - reads[0], reads[1] - last, 0)
            early, misfit = divmod(reads[0] - first + pad, window.stride)
            count = (last - first + 2 * pad - window.extent) // window.stride + 1
            if pad <= window.padding and not misfit and count <= (stop - start) * _MOST_OUTPUTS:
                padding[dim], made[dim] = pad, (start - early, start - early + count)
            else:
                wanted[dim] = reads
        return x.window(tuple(wanted)), padding, self._groups(node, x), tuple(made)


class TransposedConvolution(_Convolving, op="conv_transpose"):
    """A transposed convolution, whose tiles read each input that reaches them."""

    transposed = True

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        stride, padding, dilation, _, extra = node.attrs
        x, weight, rank = parts[0], parts[1].tensor, len(stride)
        bias = parts[2].tensor if len(parts) > 2 else None
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[rank - 1]
        groups = self._groups(node, x)
        if _is_strided_1x1(node, parts):
            x = x._replace(tensor=x.tensor.contiguous())
            weight = weight.clone(memory_format=torch.contiguous_format)
        if x.is_whole_from(-rank) and sizes(out)[-rank:] == node.shape[-rank:]:
            return function(x.tensor, weight, bias, stride, padding, extra, groups, dilation)
        # Each input paints its window on the output. Pixels that none reaches have only the bias.
        spans = zip(self._windows(node, parts[1].shape), x.region[-rank:], strict=True)
        painted = out[:-rank] + tuple(window.reads(*span) for window, span in spans)
        canvas = function(x.tensor, weight, None, stride, 0, 0, groups, dilation)
        result = Part(canvas, painted, node.shape).window(out)
        return result if bias is None else result + bias.view(-1, *[1] * rank)
