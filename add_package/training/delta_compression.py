"""Compresses a change to the weights into about as many bytes as the link has room for.

The methods are 8-bit quantization and top-k sparsification, both with error feedback. Both ends
use the value that `add_to` adds, so the sender knows the residual that it still owes, and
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
# On a CPU, so many numbers are worked on at once. They stay in its cache, and need no new memory.
_CHUNK = 1 << 17

Array = numpy.ndarray[Any, Any]
# The name of a form, then its arrays and numbers.
Delta = tuple[Any, ...]


def compress(vector: torch.Tensor, budget: float, factor: float = 1.0) -> Delta:
    """Returns `factor` times a vector, in the best form that fits.

    That is all entries, all in 8 bits, or the largest in 8 bits.
    """
    if budget >= vector.nbytes:
        return "whole", (vector * factor).cpu().numpy()
    if budget >= len(vector):
        levels, scales = zip(*map(_quantized, _chunks(vector)), strict=True)
        return "dense", torch.cat(levels).cpu().numpy(), (torch.cat(scales) * factor).cpu().numpy()
    # The stride is no multiple of 2, 3 or 5, so that it does not follow the rows of a weight.
    sample = vector[:: max(len(vector) // _SAMPLE // 30 * 30 + 1, 1)].abs().cpu().numpy()
    rank = min(max(round(len(sample) * (1 - budget / _ENTRY_BYTES / len(vector))), 1), len(sample))
    threshold = float(numpy.partition(sample, rank - 1)[rank - 1])
    indices, values = _beyond(vector, threshold)
    step = max(threshold / 2, float(numpy.abs(values).max(initial=0)) / 127, 1e-30)
    gaps = numpy.diff(indices, prepend=0)
    short = numpy.minimum(gaps, _LONG_GAP).astype(numpy.uint8)
    long = gaps[short == _LONG_GAP].astype("<u4")
    parts = numpy.rint(values / step).astype(numpy.int8), short, long
    return "sparse", step * factor, *map(_huffman_coded, parts)


def add_to(delta: Delta, *targets: tuple[torch.Tensor, float]) -> None:
    """Adds a delta to each of some vectors, times that vector's factor."""
    like = targets[0][0]
    match delta:
        case "whole", values:
            for vector, factor in targets:
                vector.add_(torch.from_numpy(values).to(like), alpha=factor)
        case "dense", levels, scales:
            start = 0
            for size in map(len, _chunks(like)):
                rows = slice(start // _GROUP, -(-(start + size) // _GROUP))
                part = torch.from_numpy(levels[rows]).to(like)
                part = part.mul_(torch.from_numpy(scales[rows]).to(like)).view(-1)[:size]
                for vector, factor in targets:
                    vector[start : start + size].add_(part, alpha=factor)
                start += size
        case _, step, *coded:
            levels, short, long = (
                numpy.frombuffer(bytearray(zlib.decompress(data)), dtype)
                for data, dtype in zip(coded, ("i1", "u1", "<u4"), strict=True)
            )
            gaps = short.astype(numpy.int64)
            gaps[short == _LONG_GAP] = long
            indices = torch.from_numpy(gaps.cumsum()).to(like.device)
            part = torch.from_numpy(levels).to(like).mul_(step)
            for vector, factor in targets:
                vector.scatter_add_(0, indices, part if factor == 1 else part * factor)


def _chunks(vector: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return vector.split(_CHUNK) if vector.is_cpu else (vector,)


def _quantized(chunk: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the levels and the scale of each group."""
    if padding := -len(chunk) % _GROUP:
        chunk = torch.nn.functional.pad(chunk, (0, padding))
    groups = chunk.view(-1, _GROUP)
    scales = (groups.abs().amax(1, keepdim=True) / 127).clamp_min_(1e-30)
    return (groups / scales).round_().to(torch.int8), scales


def _beyond(vector: torch.Tensor, threshold: float) -> tuple[Array, Array]:
    """Returns the indices and the values of the entries that are larger than a threshold."""
    if not vector.is_cpu:
        found = (vector.abs() > threshold).nonzero()[:, 0]
        return found.cpu().numpy(), vector[found].cpu().numpy()
    array = vector.numpy()  # NumPy finds them several times as fast.
    starts = range(0, len(array), _CHUNK)
    parts = [s + numpy.flatnonzero(numpy.abs(array[s : s + _CHUNK]) > threshold) for s in starts]
    return (indices := numpy.concatenate(parts)), array[indices]


def _huffman_coded(array: Array) -> bytes:
    """Applies Huffman coding alone. A search for repeats finds none, and is five times slower."""
    coder = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
    return coder.compress(array.tobytes()) + coder.flush()
