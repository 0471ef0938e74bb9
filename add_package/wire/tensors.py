"""Encodes plain data with tensors in it as a blob. It uses no pickle, so decoding runs no code.

    | header size | msgpack header | tensor | tensor | ...

In the header a tensor is `[dtype, shape, order, offset]`. Its elements travel in the order they
have in memory, so a channels-last tensor is neither copied nor converted. Booleans, such as
dropout's masks, take one bit each. A tensor that is compressed also lists its rows, and the
sizes of its palettes and planes (see `compression.py`).
"""

import math
import struct
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy
import torch
from msgspec.msgpack import Ext

from add_package.errors import Error, Malformed
from add_package.wire.blob import Blob, allocate
from add_package.wire.compression import LEAST_ROW, Compression, compress, expand
from add_package.wire.packing import pack, unpack

# These are the codes of our MessagePack extension types.
_TENSOR, _DTYPE, _COMPRESSED = 1, 2, 3
_HEADER_SIZE = struct.Struct("<I")
# Each tensor starts on a cache line, as PyTorch's own do.
_ALIGNMENT = 64
_DTYPE_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 bfloat16 float32 float64 complex64 complex128"
)
_DTYPES = {name: getattr(torch, name) for name in _DTYPE_NAMES.split()}
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_IMAGE_CHANNELS = 16
_POOLED_BYTES = 256 << 10
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def can_travel(tensor: torch.Tensor) -> bool:
    """Says whether `encode` takes the tensor: it is dense, has data, and has a usual dtype."""
    plain = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_meta
    return plain and tensor.dtype in _NAMES


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Returns the dimensions as they lie in memory, from outermost to innermost."""
    if tensor.is_contiguous():
        return list(range(tensor.dim()))
    return sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim])


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the elements in memory order, as uint8. Only gaps or overlaps force a copy."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    dense = plain.permute(memory_order(tensor)).contiguous()
    return dense.as_strided([dense.numel()], [1]).view(torch.uint8)


def in_memory_order(flat: torch.Tensor, shape: Sequence[int], order: Sequence[int]) -> torch.Tensor:
    """Undoes `flat_bytes`, given elements of the right dtype."""
    stored = flat.view([shape[dim] for dim in order])
    return stored.permute([order.index(dim) for dim in range(len(shape))]).detach()


def pooled_copy(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Copies a tensor on the CPU into a buffer of the pool, with its dimensions in this order."""
    room = allocate(tensor.nbytes)
    source = tensor.detach().resolve_conj().resolve_neg().permute(*order)
    # NumPy transposes twice as fast, and starts no threads that would spin on the workers' cores.
    elements = numpy.from_dlpack(source.view(_INTEGERS[tensor.itemsize]))
    numpy.copyto(numpy.frombuffer(room, elements.dtype).reshape(elements.shape), elements)
    return in_memory_order(torch.frombuffer(room, dtype=tensor.dtype), tensor.shape, order)


def private_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Clones a tensor. A large one without a gradient reuses the pages that the last had."""
    if not tensor.requires_grad and is_worth_pooling(tensor):
        order = memory_order(tensor)
        # The strides of an expanded tensor say nothing of the order that `clone` gives it.
        if tensor.permute(order).is_contiguous():
            return pooled_copy(tensor, order)
    return tensor.clone()


def is_worth_pooling(tensor: torch.Tensor) -> bool:
    """Says whether `pooled_copy` takes the tensor, and is quicker for it than PyTorch."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
    return (
        is_plain
        and can_travel(tensor)
        and tensor.nbytes >= _POOLED_BYTES
        and tensor.itemsize in _INTEGERS
    )


def narrowed(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Returns an activation or its gradient in the precision that the user chose for the wire."""
    if dtype is None or not tensor.is_floating_point() or tensor.dtype.itemsize <= dtype.itemsize:
        return tensor
    narrow = tensor.to(dtype)
    if (overflows := narrow.isinf()).any() and (overflows := overflows & tensor.isfinite()).any():
        raise Error(
            f"The value {tensor[overflows].abs().max().item():g} overflows wire={dtype}. "
            "Use wire=torch.bfloat16, which has the range of float32, or wire=None."
        )
    return narrow


def encode(value: object, level: Compression = Compression.NONE) -> Blob:
    """Encodes a value. The blob shares the memory of dense CPU tensors, which must not change."""
    buffers: list[bytes | memoryview] = []
    offset = 0

    def to_extension(item: Any) -> object:
        nonlocal offset
        if isinstance(item, torch.dtype):
            return Ext(_DTYPE, pack(_NAMES[item]))
        if base := next((kind for kind in (int, float, str) if isinstance(item, kind)), None):
            return base(item)  # A subclass of one of those, such as NumPy's float64.
        if not isinstance(item, torch.Tensor):
            raise TypeError(f"a {type(item).__name__} cannot be part of a tile job")
        fields = [_NAMES[item.dtype], list(item.shape), memory_order(item), offset]
        if level and (compressed := _compressed(item, level)):
            fields[2], rows, parts = compressed
            code, fields = _COMPRESSED, [*fields, rows, list(map(len, parts))]
        else:
            code, elements = _TENSOR, flat_bytes(item).cpu().numpy()
            parts = [(numpy.packbits(elements) if item.dtype == torch.bool else elements).data]
        size = sum(map(len, parts))
        buffers.extend([*parts, gap := bytes(-size % _ALIGNMENT)])
        offset += size + len(gap)
        return Ext(code, pack(fields))

    header = pack(value, to_extension)
    head = _HEADER_SIZE.pack(len(header)) + header
    return Blob([head + bytes(-len(head) % _ALIGNMENT), *buffers])


def _compressed(
    tensor: torch.Tensor, level: Compression
) -> tuple[list[int], int, list[bytes | memoryview]] | None:
    """Returns the order of a tensor's dimensions, its rows, and their palettes and planes.

    A row is one channel: of one image if that is large, and otherwise of all.
    """
    if tensor.dim() < 3 or tensor.dtype == torch.bool or tensor.itemsize not in _INTEGERS:
        return None
    order, rows = list(range(tensor.dim())), tensor.shape[0] * tensor.shape[1]
    if math.prod(tensor.shape[2:]) < LEAST_ROW:
        order[:2], rows = (1, 0), tensor.shape[1]
    if not tensor.numel() or (level < Compression.DEFLATE and not _may_have_palette(tensor)):
        return None
    elements = flat_bytes(tensor.permute(order).contiguous()).cpu().numpy()
    is_float = tensor.dtype in (torch.float16, torch.float32, torch.float64)
    found = compress(elements.view(f"{'uf'[is_float]}{tensor.itemsize}").reshape(rows, -1), level)
    return (order, rows, [found[0], *found[1]]) if found else None


def _may_have_palette(tensor: torch.Tensor) -> bool:
    """Says whether a tensor looks like images, and not like the many channels of activations."""
    return tensor.is_floating_point() and tensor.shape[1] <= _MOST_IMAGE_CHANNELS


def decode(data: memoryview) -> Any:
    """Undoes `encode`, or raises `Malformed`. Most tensors are writable views of `data`."""
    if len(data) < _HEADER_SIZE.size:
        raise Malformed("a payload is too short to have a header")
    header_end = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(data)[0]
    start = header_end + -header_end % _ALIGNMENT

    def from_extension(code: int, fields: memoryview) -> object:
        match code, unpack(fields):
            case 2, str(name) if name in _DTYPES:
                return _DTYPES[name]
            case 1, (str(name), list(shape), list(order), int(offset)) if name in _DTYPES:
                return _view(data, start, _DTYPES[name], tuple(shape), tuple(order), offset)
            case 3, (str(name), list(shape), list(order), int(offset), int(rows), list(sizes)):
                if name in _DTYPES and _are_counts(offset, rows, *sizes) and rows and sizes:
                    parts = pairwise(accumulate(sizes, initial=start + offset))
                    found = [data[first:last] for first, last in parts]
                    return _expanded(found, _DTYPES[name], tuple(shape), tuple(order), rows)
        raise Malformed("a payload holds something that is not a tensor")

    try:
        return _with_tuples(unpack(data[_HEADER_SIZE.size : header_end], extend=from_extension))
    except RecursionError:
        raise Malformed("a payload is nested too deeply") from None


def _with_tuples(value: Any) -> Any:
    """Turns the lists in a decoded value into tuples, which programs and regions are made of."""
    if type(value) is list:
        return tuple(map(_with_tuples, value))
    return {k: _with_tuples(v) for k, v in value.items()} if type(value) is dict else value


def _are_counts(*numbers: object) -> bool:
    return all(type(number) is int and number >= 0 for number in numbers)


def _checked_count(shape: tuple[int, ...], order: tuple[int, ...]) -> int:
    """Returns the elements of a tensor that a header describes."""
    is_valid = _are_counts(*shape, *order) and len(shape) <= 64
    if not is_valid or sorted(order) != list(range(len(shape))):
        raise Malformed("a tensor's shape or layout makes no sense")
    return math.prod(shape)


def _expanded(
    parts: list[memoryview],
    dtype: torch.dtype,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    rows: int,
) -> torch.Tensor:
    """Undoes `_compressed`. The tensor comes back contiguous."""
    count = _checked_count(shape, order)
    if not count or count % rows or dtype == torch.bool or dtype.itemsize not in _INTEGERS:
        raise Malformed("a compressed tensor's shape or dtype makes no sense")
    room = allocate(count * dtype.itemsize)
    expand(parts[0], parts[1:], numpy.frombuffer(room, f"u{dtype.itemsize}").reshape(rows, -1))
    return in_memory_order(torch.frombuffer(room, dtype=dtype), shape, order).contiguous()


def _view(
    data: memoryview,
    start: int,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    order: tuple[int, ...],
    offset: int,
) -> torch.Tensor:
    """Returns the tensor that a header describes, after checking that the payload holds it."""
    count = _checked_count(shape, order)
    size = -(-count // 8) if dtype == torch.bool else count * dtype.itemsize
    if offset < 0 or offset % _ALIGNMENT or start + offset + size > len(data):
        raise Malformed("a tensor reaches beyond its payload")
    try:
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        if dtype == torch.bool:
            bits = numpy.frombuffer(data, numpy.uint8, size, start + offset)
            flat = torch.from_numpy(numpy.unpackbits(bits, count=count).view(bool))
        else:
            flat = torch.frombuffer(data, dtype=dtype, count=count, offset=start + offset)
    except RuntimeError as error:
        raise Malformed(f"a tensor's shape is impossible ({error})") from error
    return in_memory_order(flat, shape, order)
