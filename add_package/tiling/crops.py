"""Crops one value to all the regions that its readers need, in one step of autograd.

PyTorch pads the gradient of each crop with zeros, and then adds them all: three passes over memory
for each. A dense block crops its input five times. Here each gradient is added where it belongs.
"""

from collections.abc import Sequence
from typing import Any

import torch

from add_package.tiling.regions import Part, Region, empty_like


def crops(part: Part, regions: Sequence[Region]) -> dict[Region, Part]:
    """Returns `part.crop(region)` for each region, all of which lie within the part."""
    tensors = _Crops.apply(part.tensor, part.region, regions)
    pairs = zip(regions, tensors, strict=True)
    return {region: Part(tensor, region, part.shape) for region, tensor in pairs}


class _Crops(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, held: Region, regions: Sequence[Region]) -> Any:
        ctx.set_materialize_grads(False)
        ctx.held, ctx.regions = held, regions
        return tuple(Part(x.detach(), held, ()).window(region) for region in regions)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        terms = {r: g for r, g in zip(ctx.regions, gradients, strict=True) if g is not None}
        if not terms:
            return None, None, None
        total = Part(empty_like(next(iter(terms.values())), ctx.held), ctx.held, ())
        if ctx.held in terms:
            total.tensor.copy_(terms.pop(ctx.held))
        else:
            total.tensor.zero_()
        for region, term in terms.items():
            total.window(region).add_(term)
        return total.tensor, None, None
