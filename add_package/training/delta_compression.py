"""Compresses a change to the weights into about as many bytes as the link has room for.

The methods are 8-bit quantization and top-k sparsification, both with error feedback. Both ends
use the value that `decompress` gives, so the sender knows the residual that it still owes, and
adds that to its next delta. As in Deep Gradient Compression, top-k's threshold comes from a sample.
"""

import zlib
from typing import Any

import numpy
import torch

# In the dense 8-bit form, this many numbers share one scale, which adds 1.6% to the size.
_GROUP = 256
# The size of the sample. It holds over 150 of the largest 1%, and is quick to rank.
_SAMPLE = 1 << 14
# About what a sparse entry takes once its gap and its level are Huffman-coded.
_ENTRY_BYTES = 1.2
# A gap between two entries takes one byte. This value says that it is in the list of long ones.
_LONG_GAP = 255

# The name of a form, then its arrays and numbers.
Delta = tuple[Any, ...]


def compress(vector: torch.Tensor, budget: float) -> Delta:
    """Returns the best form that fits: all entries, all in 8 bits, or the largest in 8 bits."""
    if budget >= vector.nbytes:
        return "whole", vector.to("cpu", copy=True).numpy()
    if budget >= len(vector):
        groups = torch.nn.functional.pad(vector, (0, -len(vector) % _GROUP)).view(-1, _GROUP)
        scales = (groups.abs().amax(1, keepdim=True) / 127).clamp_min(1e-30)
        levels = (groups / scales).round_().to(torch.int8)
        return "dense", levels.cpu().numpy(), scales.cpu().numpy()
    sizes = vector.abs()
    # The stride is no multiple of 2, 3 or 5, so that it does not follow the rows of a weight.
    sample = sizes[:: max(len(sizes) // _SAMPLE // 30 * 30 + 1, 1)].cpu()
    rank = round(len(sample) * (1 - budget / _ENTRY_BYTES / len(vector)))
    threshold = float(sample.kthvalue(min(max(rank, 1), len(sample))).values)
    indices = (sizes > threshold).nonzero()[:, 0]
    step = max(threshold / 2, float(sizes.max()) / 127, 1e-30)
    levels = (vector[indices] / step).round_().to(torch.int8)
    gaps = numpy.diff(indices.cpu().numpy(), prepend=0)
    short = numpy.minimum(gaps, _LONG_GAP).astype(numpy.uint8)
    long = gaps[short == _LONG_GAP].astype("<u4")
    return "sparse", step, *map(_huffman_coded, (levels.cpu().numpy(), short, long))


def decompress(delta: Delta, like: torch.Tensor) -> torch.Tensor:
    """Returns the delta as a vector with the size, dtype and device of `like`."""
    match delta:
        case "whole", values:
            return torch.from_numpy(values).to(like)
        case "dense", levels, scales:
            groups = torch.from_numpy(levels).to(like) * torch.from_numpy(scales).to(like)
            return groups.view(-1)[: len(like)]
    _, step, *coded = delta
    levels, short, long = (
        numpy.frombuffer(bytearray(zlib.decompress(data)), dtype)
        for data, dtype in zip(coded, ("i1", "u1", "<u4"), strict=True)
    )
    gaps = short.astype(numpy.int64)
    gaps[short == _LONG_GAP] = long
    vector = torch.zeros_like(like)
    indices = torch.from_numpy(gaps.cumsum()).to(like.device)
    vector[indices] = torch.from_numpy(levels).to(like) * step
    return vector


def _huffman_coded(array: numpy.ndarray[Any, Any]) -> bytes:
    """Applies Huffman coding alone. A search for repeats finds none, and is five times slower."""
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return coder.compress(array.tobytes()) + coder.flush()
