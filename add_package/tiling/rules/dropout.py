"""Dropout. The master draws PyTorch's own mask, which travels as an input of the tiles.

So a call has the same mask wherever it runs. Only a mask that the master might not be able to hold
is instead a hash of a seed and of each element's place in the whole tensor, which each tile
computes for itself. `torch.manual_seed` repeats that one too, but it is not PyTorch's.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from add_package.tiling.capture import Call, NoRule, Operand, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Rule, passed_through

_NAMES = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
# The value that SELU saturates at, which alpha dropout drops to.
_SELU_FLOOR = -1.7580993408473766
# The most elements of a mask that the master draws. That takes two tensors of 128 MB in float32.
LARGEST_DRAWN_MASK = 1 << 25


@captures(_NAMES, within="F")
def dropout(
    call: Call, input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Operand:
    name = call.signature.function.__name__
    if not call.result.is_floating_point():
        raise NoRule("its operand is not floating-point")
    # How many leading dimensions the mask varies along; unbatched input has one fewer.
    if name in ("dropout", "alpha_dropout"):
        rank = input.ndim
    else:
        rank = 2 if input.ndim == {"dropout1d": 3, "dropout3d": 5}.get(name, input.ndim) else 1
    shape = input.shape[:rank]
    call.template.draws_as_plain = math.prod(shape) <= LARGEST_DRAWN_MASK
    if not training or p == 0:
        return call.add("reshape", [input])
    if p == 1:
        return call.add("dropout", [input], 1.0, rank, False)
    if call.template.draws_as_plain:
        ones = (1,) * (input.ndim - rank)
        like = input
        if ones:  # One value for each channel, which PyTorch draws in the usual order.
            like = replace(input, shape=shape + ones, strides=_usual_strides(shape + ones))
        draw = partial(_draw_mask, partial(call.signature.function, p=p, inplace=inplace), like)
        noise = call.random(lambda: draw().reshape(shape), shape, torch.bool)
    else:
        noise = call.random(partial(torch.randint, 2**62, (), device="cpu"), (), torch.int64)
    return call.add("dropout", [input, noise], float(p), rank, "alpha" in name)


def dropped(call: Call, x: Operand, p: float) -> Operand:
    """Adds PyTorch's plain dropout of a contiguous value, for captures that are made of several."""
    if math.prod(x.shape) > LARGEST_DRAWN_MASK:
        raise NoRule("its dropout mask is too large to draw in advance")
    like = replace(x, strides=_usual_strides(x.shape), device=call.result.device)
    mask = call.random(partial(_draw_mask, partial(F.dropout, p=p), like), x.shape, torch.bool)
    return call.add("dropout", [x, mask], p, x.ndim, False, shape=x.shape)


def _usual_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _draw_mask(function: Callable[..., torch.Tensor], like: Operand) -> torch.Tensor:
    """Draws PyTorch's own mask, by running its dropout on ones.

    Its draws depend on the device, dtype and layout. In every kind of dropout, a one that is kept
    stays positive, and one that is dropped does not.
    """
    return function(like.ones(), training=True) > 0


def _signed(number: int) -> int:
    """Returns the int64 that has the bits of this unsigned number."""
    return number - (1 << 64) if number >> 63 else number


def _uniform(seed: torch.Tensor, region: Region, shape: Shape) -> torch.Tensor:
    """Returns integers in [0, 2**32): the SplitMix64 stream of `seed`, at each flat index."""
    state, step = seed, 0x9E3779B97F4A7C15
    for dim in reversed(range(len(shape))):
        places = torch.arange(*region[dim], device=seed.device) * _signed(step)
        state = state + places.view(-1, *[1] * (len(shape) - dim - 1))
        step = step * shape[dim] % (1 << 64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ ((state >> shift) & ((1 << 64 - shift) - 1))) * _signed(factor)
    return (state >> 32) & 0xFFFFFFFF


class Dropout(Rule, op="dropout"):
    """Dropout of any kind.

    Operands: x, and its mask or a seed. Attributes: p, the mask's rank, and whether it is alpha
    dropout.
    """

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        axes = passed_through(range(len(node.shape)), len(shapes))
        masked = range(len(shapes[1]) if shapes[1:] else 0)
        return axes | {dim: Axis([AxisLink(dim), AxisLink(dim)]) for dim in masked}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        (p, rank, alpha), x = node.attrs, parts[0].tensor
        if p == 1:
            return x * 0
        mask = parts[1].tensor.to(x.device)
        if mask.dtype != torch.bool:
            mask = _uniform(mask, out[:rank], node.shape[:rank]) >= round(p * 2**32)
        kept = mask[(..., *[None] * (x.dim() - rank))].to(x.dtype)
        if not alpha:
            return x * (kept / (1 - p))
        gain = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        return x * (kept * gain) + (1 - kept - p) * (gain * _SELU_FLOOR)
