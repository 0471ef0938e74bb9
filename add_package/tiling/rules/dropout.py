"""Dropout, with a mask that is a hash of a seed and of each element's place in the whole tensor.

So overlapping tiles, the backward pass and replays on any device all see one mask, and
`torch.manual_seed` repeats it. It is not the mask that PyTorch would draw.
"""

import torch

from add_package.tiling.capture import Call, NoRule, Operand, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, Rule, passed_through

NAMES = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"
# The value that SELU saturates at, which alpha dropout drops to.
_SELU_FLOOR = -1.7580993408473766


@captures(NAMES, within="F")
def dropout(
    call: Call, input: Operand, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Operand:
    name = call.signature.function.__name__
    if not call.result.is_floating_point():
        raise NoRule("its operand is not floating-point")
    if not training or p == 0:
        return call.add("reshape", [input])
    # How many leading dimensions the mask varies along; unbatched input has one fewer.
    if name in ("dropout", "alpha_dropout"):
        rank = input.ndim
    else:
        rank = 2 if input.ndim == {"dropout1d": 3, "dropout3d": 5}.get(name, input.ndim) else 1
    return call.add("dropout", [input, call.seed()], float(p), rank, "alpha" in name)


def _signed(number: int) -> int:
    return number - (1 << 64) if number >> 63 else number


def _uniform(seed: torch.Tensor, region: Region, shape: Shape) -> torch.Tensor:
    """Integers in [0, 2**32): the SplitMix64 stream of `seed`, at each element's flat index."""
    state, step = seed, 0x9E3779B97F4A7C15
    for dim in reversed(range(len(shape))):
        places = torch.arange(*region[dim], device=seed.device) * _signed(step)
        state = state + places.view(-1, *[1] * (len(shape) - dim - 1))
        step = step * shape[dim] % (1 << 64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ ((state >> shift) & ((1 << 64 - shift) - 1))) * _signed(factor)
    return (state >> 32) & 0xFFFFFFFF


class Dropout(Rule, op="dropout"):
    """Operands: x, seed. Attributes: p, the mask's rank, and whether it is alpha dropout."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return passed_through(range(len(node.shape)), 2)

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        (p, rank, alpha), x = node.attrs, parts[0].tensor
        if p == 1:
            return x * 0
        draws = _uniform(parts[1].tensor.to(x.device), out[:rank], node.shape[:rank])
        kept = (draws >= round(p * 2**32))[(..., *[None] * (x.dim() - rank))].to(x.dtype)
        if not alpha:
            return x * (kept / (1 - p))
        gain = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        return x * (kept * gain) + (1 - kept - p) * (gain * _SELU_FLOOR)
