"""A change to a vector of weights, in about as many bytes as the link has room for.

Both ends use the value that `expand` gives, so the sender knows what it still owes, and adds that
to its next change.
"""

import zlib
from typing import Any

import numpy
import torch

# Numbers that share one scale, in the dense 8-bit form.
_GROUP = 256
# The threshold of the sparse form is estimated from this many numbers.
_SAMPLE = 1 << 14
# What a sparse entry takes once its gap and its level are entropy-coded.
_ENTRY_BYTES = 1.2
_LONG_GAP = 255

# The name of a form, then its arrays and numbers.
Change = tuple[Any, ...]


def shrink(vector: torch.Tensor, budget: float) -> Change:
    """Everything; else everything in 8 bits; else the largest entries in 8 bits."""
    if budget >= vector.nbytes:
        return "whole", vector.to("cpu", copy=True).numpy()
    if budget >= len(vector):
        groups = torch.nn.functional.pad(vector, (0, -len(vector) % _GROUP)).view(-1, _GROUP)
        scales = (groups.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
        levels = (groups / scales).round_().to(torch.int8)
        return "dense", levels.cpu().numpy(), scales.cpu().numpy()
    sizes = vector.abs()
    # An odd stride, so that it does not follow the rows of a weight.
    sample = sizes[:: max(len(sizes) // _SAMPLE // 30 * 30 + 1, 1)].cpu()
    rank = round(len(sample) * (1 - budget / _ENTRY_BYTES / len(vector)))
    threshold = float(sample.kthvalue(min(max(rank, 1), len(sample))).values)
    places = (sizes > threshold).nonzero()[:, 0]
    step = max(threshold / 2, float(sizes.max()) / 127, 1e-30)
    levels = (vector[places] / step).round_().to(torch.int8)
    gaps = numpy.diff(places.cpu().numpy(), prepend=0)
    short = numpy.minimum(gaps, _LONG_GAP).astype(numpy.uint8)
    long = gaps[short == _LONG_GAP].astype("<u4")
    return "sparse", step, *map(_entropy_coded, (levels.cpu().numpy(), short, long))


def expand(change: Change, like: torch.Tensor) -> torch.Tensor:
    """As a vector of the size, dtype and device of `like`."""
    match change:
        case "whole", values:
            return torch.from_numpy(values).to(like)
        case "dense", levels, scales:
            groups = torch.from_numpy(levels).to(like) * torch.from_numpy(scales).to(like)
            return groups.view(-1)[: len(like)]
    _, step, *coded = change
    levels, short, long = (
        numpy.frombuffer(bytearray(zlib.decompress(data)), dtype)
        for data, dtype in zip(coded, ("i1", "u1", "<u4"), strict=True)
    )
    gaps = short.astype(numpy.int64)
    gaps[short == _LONG_GAP] = long
    vector = torch.zeros_like(like)
    places = torch.from_numpy(gaps.cumsum()).to(like.device)
    vector[places] = torch.from_numpy(levels).to(like) * step
    return vector


def _entropy_coded(array: numpy.ndarray[Any, Any]) -> bytes:
    """There are no repeats to find, and looking for them would be five times slower."""
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return coder.compress(array.tobytes()) + coder.flush()
