"""Padding, interpolation and pixel shuffle: each output reads a few inputs near its own place."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from add_package.tiling.capture import Call, Invalid, NoRule, Operand, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region, Span, is_channels_last, sizes
from add_package.tiling.rule import Axis, AxisLink, Roles, Rule, passed_through, scaled
from add_package.tiling.rules.convolution import Window
from add_package.tiling.rules.pooling import adaptive_average

# Every tile asks for the same taps. This many serve all the axes of a deep network at a few sizes.
_CACHED_TAPS = 256


@captures("pad")
def pad(
    call: Call, input: Operand, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Operand:
    if not all(isinstance(amount, int) for amount in pad):
        raise NoRule("its amounts are tensors")
    before = [0] * (call.result.dim() - len(pad) // 2) + list(pad[::2])[::-1]
    if mode == "constant":
        return call.add("pad", [input], before, value or 0)
    if min(pad, default=0) < 0:
        raise NoRule("it both crops and mirrors")
    if mode == "reflect" and any(n >= input.shape[-1 - i // 2] for i, n in enumerate(pad)):
        raise Invalid("it mirrors more than there is")
    return call.add("extend", [input], before, mode, pad)


@captures("interpolate")
def interpolate(
    call: Call,
    input: Operand,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Operand:
    rank = call.result.dim() - 2
    if not input.dtype.is_floating_point:
        raise NoRule("it resizes integers")
    if mode == "area":
        return adaptive_average(call, input, rank)
    if recompute_scale_factor or scale_factor is None:
        scale_factor = None
    elif not isinstance(scale_factor, list | tuple):
        scale_factor = [scale_factor] * rank
    return call.add("interpolate", [input], mode, scale_factor, align_corners, antialias)


@captures("pixel_shuffle")
def pixel_shuffle(call: Call, input: Operand, upscale_factor: int) -> Operand:
    return call.add("pixel_shuffle", [input], upscale_factor, True)


@captures("pixel_unshuffle")
def pixel_unshuffle(call: Call, input: Operand, downscale_factor: int) -> Operand:
    return call.add("pixel_shuffle", [input], downscale_factor, False)


class Pad(Rule, op="pad"):
    """Padding with a constant. Attributes: the amount before each dimension, and the constant."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        shifts = enumerate(node.attrs[0])
        return {dim: Axis([AxisLink(dim, Window(1, 1, before).reads)]) for dim, before in shifts}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        spans = zip(out, node.attrs[0], strict=True)
        return parts[0].window(
            tuple((a - shift, b - shift) for (a, b), shift in spans), node.attrs[1]
        )


class Taps(NamedTuple):
    """Along one axis, output i is the sum over t of weights[t, i] * input[indices[t, i]]."""

    indices: torch.Tensor
    weights: torch.Tensor | None = None

    def span(self, start: int, stop: int) -> Span:
        """Returns the inputs that these outputs read."""
        read = self.indices[:, start:stop]
        return int(read.min()), int(read.max()) + 1

    def apply(self, x: torch.Tensor, dim: int, have: Span, out: Span) -> torch.Tensor:
        """Computes the outputs in `out` along `dim`, where `x` holds the inputs in `have`."""
        indices = (self.indices[:, out[0] : out[1]] - have[0]).to(x.device)
        if self.weights is None:
            return x.index_select(dim, indices[0])
        dtype = torch.promote_types(x.dtype, torch.float32)
        weights = self.weights[:, out[0] : out[1]].to(dtype).to(x.device)
        shape = (-1, *[1] * (x.dim() - dim - 1))
        terms = (
            x.index_select(dim, i) * w.view(shape) for i, w in zip(indices, weights, strict=True)
        )
        return sum(terms, start=next(terms))


class _Tapped(Rule):
    """The base of rules that compute a part from `Taps`, and a whole image with PyTorch."""

    def taps(self, node: Node, shape: Shape) -> dict[int, Taps | None]:
        """Returns the taps of each dimension that the op changes, or None if it cannot be cut."""
        raise NotImplementedError

    def run_uncut(self, node: Node, x: torch.Tensor) -> torch.Tensor:
        """Computes whole images with PyTorch's own function."""
        raise NotImplementedError

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        tables = self.taps(node, shapes[0])
        axes = passed_through(dim for dim in range(len(node.shape)) if dim not in tables)
        return axes | {
            dim: Axis([AxisLink(dim, taps.span)]) for dim, taps in tables.items() if taps
        }

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        x, tables = parts[0], self.taps(node, parts[0].shape)
        if all(sizes(out)[dim] == node.shape[dim] for dim in tables):
            return self.run_uncut(node, x.tensor)
        # `index_select` makes a contiguous result, in whatever order the dimensions have.
        moves = is_channels_last(x.tensor) and min(tables) > 1
        tensor = x.tensor.movedim(1, -1) if moves else x.tensor
        for dim, taps in reversed(tables.items()):
            assert taps
            tensor = taps.apply(tensor, dim - moves, x.region[dim], out[dim])
        return (tensor.movedim(-1, 1) if moves else tensor).to(node.dtype)


class Extend(_Tapped, op="extend"):
    """Padding with the image's own pixels.

    Attributes: the amount before each dimension; "reflect", "replicate" or "circular"; `pad`.
    """

    def taps(self, node: Node, shape: Shape) -> dict[int, Taps | None]:
        before, mode, _ = node.attrs
        changed = (dim for dim, size in enumerate(shape) if size != node.shape[dim])
        return {dim: _extension(mode, shape[dim], node.shape[dim], before[dim]) for dim in changed}

    def run_uncut(self, node: Node, x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, node.attrs[2], node.attrs[1])


@lru_cache(maxsize=_CACHED_TAPS)
def _extension(mode: str, size: int, count: int, before: int) -> Taps:
    places = torch.arange(count, device="cpu")[None] - before
    if mode == "reflect":
        return Taps(size - 1 - (size - 1 - places.abs()).abs())
    return Taps(places % size if mode == "circular" else places.clamp(0, size - 1))


class Interpolate(_Tapped, op="interpolate"):
    """Resizing.

    Attributes: mode, scale factors (None if the size decides), align_corners, antialias.
    """

    def taps(self, node: Node, shape: Shape) -> dict[int, Taps | None]:
        mode, scales, corners, antialias = node.attrs
        axes = list(zip(shape[2:], node.shape[2:], scales or [None] * len(shape), strict=False))
        # PyTorch's kernels disagree on whether a scale counts when the size stays or doubles.
        ambiguous = any(s and count in (n, 2 * n) and count != s * n for n, count, s in axes)
        if antialias or ambiguous or mode not in _MODES:
            return dict.fromkeys(range(2, len(shape)))
        table = partial(_interpolation, mode, bool(corners), node.dtype == torch.float64)
        return {dim: table(*axis) for dim, axis in enumerate(axes, 2)}

    def run_uncut(self, node: Node, x: torch.Tensor) -> torch.Tensor:
        mode, scales, corners, antialias = node.attrs
        size = None if scales else node.shape[2:]
        return F.interpolate(x, size, scales, mode, corners, antialias=antialias)

    def roles(self, node: Node) -> Roles:
        return Roles(0, space=len(node.shape) - 2)


_MODES = ("nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic")


@lru_cache(maxsize=_CACHED_TAPS)
def _interpolation(
    mode: str, corners: bool, double: bool, size: int, count: int, scale: float | None
) -> Taps:
    dtype = torch.float64 if double else torch.float32
    if mode.startswith("nearest"):
        # Which neighbour is nearest hangs on PyTorch's rounding, so PyTorch is asked.
        ramp = torch.arange(size, dtype=dtype, device="cpu")[None, None]
        return Taps(F.interpolate(ramp, None if scale else count, scale, mode)[0].long())
    places = torch.arange(count, dtype=dtype, device="cpu")
    if corners:
        places = places * ((size - 1) / max(count - 1, 1))
    else:
        places = (places + 0.5) * (1 / scale if scale else size / count) - 0.5
    if mode != "bicubic":
        places = places.clamp(min=0)
    offsets = torch.tensor([-1, 0, 1, 2] if mode == "bicubic" else [0, 1], device="cpu")
    indices = places.floor().long() + offsets[:, None]
    distances = (indices - places).abs()
    weights = _cubic(distances) if mode == "bicubic" else 1 - distances
    return Taps(indices.clamp(0, size - 1), weights)


def _cubic(d: torch.Tensor, a: float = -0.75) -> torch.Tensor:
    """Evaluates Keys's cubic convolution kernel, with the constant that PyTorch uses."""
    return torch.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)


class PixelShuffle(Rule, op="pixel_shuffle"):
    """Pixel shuffle or its inverse. Attributes: the factor, and whether the image grows."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        channel = len(node.shape) - 3
        axes = passed_through(range(channel))
        for dim in range(channel, len(node.shape)):
            size, count = shapes[0][dim], node.shape[dim]
            axes[dim] = Axis([scaled(dim, size, count)], grain=max(count // size, 1))
        return axes

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        factor, grows = node.attrs
        return (F.pixel_shuffle if grows else F.pixel_unshuffle)(parts[0].tensor, factor)
