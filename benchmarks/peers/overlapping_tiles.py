"""Overlapping tiles, as Real-ESRGAN's `--tile` and `--tile_pad` cut them."""

from itertools import product

import torch

from add_package.bench.workloads import Forward

# The default of `--tile_pad`.
PAD = 10


def in_overlapping_tiles(
    forward: Forward, x: torch.Tensor, *, scale: int, tile: int, pad: int = PAD
) -> torch.Tensor:
    """Upscales each square of `tile` pixels with `pad` more around it, and keeps its own part.

    Nothing is blended. It is exact only if `pad` covers the receptive field.
    """
    batch, channels, height, width = x.shape
    out = x.new_empty(batch, channels, height * scale, width * scale)
    side = tile * scale
    for top, left in product(range(0, height, tile), range(0, width, tile)):
        above, before = min(top, pad), min(left, pad)
        padded = x[..., top - above : top + tile + pad, left - before : left + tile + pad]
        own = forward(padded)[..., above * scale :, before * scale :][..., :side, :side]
        out[..., top * scale :, left * scale :][..., :side, :side] = own
    return out
