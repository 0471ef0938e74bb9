"""Makes tensors smaller for a slow link, and gives back the very same bits.

A photograph that was normalised has at most 256 values in each channel, evenly spaced. So it can
travel as one byte for each element, with a *palette* that lists those values. What is left may then
go through zlib: a picture's bytes as the differences between neighbours, as in PNG, and any other
tensor as one plane for each byte of its elements, as in Blosc's shuffle.
"""

import math
import zlib
from enum import IntEnum
from typing import Any

import numpy

from add_package.errors import Malformed

Array = numpy.ndarray[Any, Any]

# A smaller tensor rides in its job's record, and is not worth the calls.
_LEAST_BYTES = 16 << 10
# A row with this many elements has a palette of its own, which then adds at most 6% to it.
LEAST_ROW = 16 << 10
_COLOURS = 256
# So many elements tell whether a tensor may have a palette, and so many bytes whether zlib gains.
_GLANCE, _SAMPLE_BYTES = 1024, 8 << 10
# A plane is left as it is unless zlib saves a tenth of it.
_WORTH_DEFLATING = 0.9
# Elements are handled in pieces that stay in a core's own cache.
_PIECE = 64 << 10


class Compression(IntEnum):
    """How much of the sender's time to spend. Each level includes the one before."""

    NONE = 0
    PALETTE = 1
    DEFLATE = 2


def compress(rows: Array, level: Compression) -> tuple[bytes, list[bytes | memoryview]] | None:
    """Returns palettes and planes for a matrix, or None if it would hardly shrink.

    Each row gets one palette. Without any, there is a plane for each byte of an element.
    """
    if not level or rows.nbytes < _LEAST_BYTES:
        return None
    palettes, indices = _with_palettes(rows) or (b"", None)
    if level < Compression.DEFLATE:
        return None if indices is None else (palettes, [indices.data])
    if indices is not None or rows.itemsize == 1:
        plane = rows.reshape(-1).view(numpy.uint8) if indices is None else indices
        steps = numpy.diff(plane, prepend=numpy.uint8(0))
        planes = [_deflated(steps) or plane.data]
    else:
        columns = rows.reshape(-1, 1).view(numpy.uint8).T
        planes = [_deflated(plane) or plane.data for plane in map(numpy.ascontiguousarray, columns)]
    is_smaller = sum(map(len, planes)) < _WORTH_DEFLATING * rows.nbytes
    return (palettes, planes) if is_smaller else None


def expand(palettes: memoryview, planes: list[memoryview], rows: Array) -> None:
    """Undoes `compress` into `rows`, or raises `Malformed`. Its dtype need only have the size."""
    has_one_plane = bool(palettes) or rows.itemsize == 1
    if len(planes) != (1 if has_one_plane else rows.itemsize):
        raise Malformed("a compressed tensor has the wrong number of planes")
    found = [_inflated(plane, rows.size, has_steps=has_one_plane) for plane in planes]
    if not palettes:
        for column, plane in zip(rows.reshape(-1, 1).view(numpy.uint8).T, found, strict=True):
            column[:] = plane
        return
    if len(palettes) != len(rows) * _COLOURS * rows.itemsize:
        raise Malformed("a compressed tensor has the wrong number of palettes")
    tables = numpy.frombuffer(palettes, rows.dtype).reshape(len(rows), _COLOURS)
    for table, indices, row in zip(tables, found[0].reshape(rows.shape), rows, strict=True):
        for at in range(0, len(row), _PIECE):
            table.take(indices[at : at + _PIECE], out=row[at : at + _PIECE], mode="wrap")


def _with_palettes(rows: Array) -> tuple[bytes, Array] | None:
    """Returns each row's palette and all elements' indices, unless a row has other values.

    Evenly spaced values fall into different ones of 256 equal bins between the least and the
    greatest. Whatever the values are, each is then compared with its palette's, bit for bit.
    """
    if rows.dtype.kind != "f" or rows.shape[1] < _GLANCE * 4:
        return None
    bits = rows.view(f"u{rows.itemsize}")
    if len(numpy.unique(bits[0, :: rows.shape[1] // _GLANCE])) > _COLOURS:
        return None
    # All ones is a NaN, which no row with a palette has.
    unused = numpy.iinfo(bits.dtype).max
    tables = numpy.full((len(rows), _COLOURS), unused, bits.dtype)
    indices, wide = numpy.empty(rows.shape, "u1"), numpy.promote_types(rows.dtype, numpy.float32)
    with numpy.errstate(all="ignore"):
        for row, exact, table, own in zip(rows, bits, tables, indices, strict=True):
            least, greatest = float(row.min()), float(row.max())
            if not math.isfinite(greatest - least):
                return None
            width = (greatest - least) / (_COLOURS - 1) or 1
            for piece in (slice(at, at + _PIECE) for at in range(0, len(row), _PIECE)):
                bins = numpy.subtract(row[piece], least - width / 2, dtype=wide)
                own[piece] = numpy.multiply(bins, 1 / width, out=bins)
                places, before = own[piece].astype(numpy.intp), table.copy()
                table[places] = exact[piece]
                has_kept = ((before == unused) | (before == table)).all()
                if not (has_kept and (table.take(places, mode="wrap") == exact[piece]).all()):
                    return None
    return tables.tobytes(), indices.reshape(-1)


def _deflated(plane: Array) -> bytes | None:
    """Returns a plane in Huffman codes and runs, which is zlib's quickest way, if that pays."""

    def deflate(data: Array) -> bytes:
        coder = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, strategy=zlib.Z_RLE)
        return coder.compress(data.data) + coder.flush()

    sample = plane[len(plane) // 2 :][:_SAMPLE_BYTES]
    if len(deflate(sample)) > _WORTH_DEFLATING * len(sample):
        return None
    return data if len(data := deflate(plane)) < len(plane) else None


def _inflated(plane: memoryview, size: int, *, has_steps: bool) -> Array:
    """Returns a plane of `size` bytes. One that is shorter was deflated."""
    if len(plane) == size:
        return numpy.frombuffer(plane, numpy.uint8)
    try:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(plane, size)
    except zlib.error as error:
        raise Malformed(f"a compressed tensor is damaged ({error})") from error
    if len(data) != size:
        raise Malformed("a compressed tensor is too short")
    found = numpy.frombuffer(data, numpy.uint8)
    return found.cumsum(dtype=numpy.uint8) if has_steps else found
