"""Payloads, named by the hash of their content, or at random where nobody will have them twice."""

import bisect
import hashlib
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple, TypeVar

from add_package.errors import Malformed
from add_package.wire.buffer_pool import POOL
from add_package.wire.limits import PAYLOAD_BYTES

# Just under 1 MiB: with its own header, a full MiB would cost Redis's allocator 1.25.
CHUNK_BYTES = (1 << 20) - 128

# A random name begins like this, which no hash will.
_RANDOM = bytes(12)

_T = TypeVar("_T")


class Ref(NamedTuple):
    """The name of a blob in a record: its SHA-256 or 32 random bytes, and its size."""

    digest: bytes
    size: int

    @property
    def chunks(self) -> int:
        return -(-self.size // CHUNK_BYTES)

    @property
    def is_hash(self) -> bool:
        """Whether it vouches for the content. Otherwise the way by which that travels must."""
        return not self.digest.startswith(_RANDOM)

    def matches(self, data: bytes | memoryview) -> bool:
        is_intact = not self.is_hash or hashlib.sha256(data).digest() == self.digest
        return len(data) == self.size and is_intact


def batched_by_size(
    items: Iterable[_T], size_of: Callable[[_T], int], enough: int
) -> Iterator[list[_T]]:
    """Yields the items in order, in batches that each end once they have `enough` bytes."""
    batch, size = list[_T](), 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= enough:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def allocate(size: int) -> memoryview:
    """Returns room for a payload. A large one is aligned, and costs memory only as it is filled."""
    if not 0 <= size <= PAYLOAD_BYTES:
        raise Malformed(f"a payload of {size!r} bytes is beyond the limit of 64 GiB")
    if size < CHUNK_BYTES // 16:
        return memoryview(bytearray(size))
    return POOL.take(size)


class Blob:
    """Bytes that lie in several buffers, which are not copied and must not change."""

    def __init__(self, buffers: Iterable[bytes | memoryview]) -> None:
        self.buffers = [memoryview(buffer) for buffer in buffers]
        self._starts = (0, *accumulate(map(len, self.buffers)))
        self.size = self._starts[-1]
        self._ref: Ref | None = None

    @property
    def ref(self) -> Ref:
        if not self._ref:
            hasher = hashlib.sha256()
            for buffer in self.buffers:
                hasher.update(buffer)
            self._ref = Ref(hasher.digest(), self.size)
        return self._ref

    def ref_without_hashing(self) -> Ref:
        """Returns its `ref` if it has one yet, and otherwise a random one."""
        return self._ref or Ref(_RANDOM + secrets.token_bytes(32 - len(_RANDOM)), self.size)

    def unhashed(self) -> "Blob":
        """Gives it a random name, which saves a pass over its bytes at both ends. No cache can then
        know it from an equal blob."""
        self._ref = self.ref_without_hashing()
        return self

    def pieces(self, index: int) -> list[memoryview]:
        """Returns the parts of the buffers that make up one chunk."""
        start, stop = index * CHUNK_BYTES, min((index + 1) * CHUNK_BYTES, self.size)
        first, last = bisect.bisect(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        return [
            self.buffers[i][max(start - self._starts[i], 0) : stop - self._starts[i]]
            for i in range(first, last)
        ]

    def chunk(self, index: int, prefix: bytes = b"") -> bytes:
        if self.size <= CHUNK_BYTES and type(self) is Blob:
            return b"".join([prefix, *self.buffers])
        return b"".join([prefix, *self.pieces(index)])

    def join(self) -> memoryview:
        """Returns a writable copy of the whole blob."""
        return memoryview(bytearray().join(self.buffers))


class LazyBlob(Blob):
    """A blob that is made again if it is ever wanted."""

    def __init__(self, ref: Ref, make: Callable[[], Blob]) -> None:
        self._ref, self.size, self._make = ref, ref.size, make
        self._made: Blob | None = None

    def pieces(self, index: int) -> list[memoryview]:
        blob = self._made or self._make()
        self._made = blob if index + 1 < self.ref.chunks else None
        return blob.pieces(index)

    def join(self) -> memoryview:
        return self._make().join()


class Reassembly:
    """A blob that arrives in chunks. They go straight to their place, and are hashed on the way."""

    def __init__(self, ref: Ref) -> None:
        self.ref, self.data = ref, allocate(ref.size)
        self.restart()

    def restart(self) -> None:
        """Forgets the chunks so far."""
        self._hasher, self._filled, self.touched = hashlib.sha256(), 0, time.monotonic()

    def add(self, index: int, chunk: bytes | memoryview) -> None:
        """Takes a chunk, if it is the next one and fits."""
        if index * CHUNK_BYTES == self._filled <= self.ref.size - len(chunk):
            self.data[self._filled : self._filled + len(chunk)] = chunk
            if self.ref.is_hash:
                self._hasher.update(chunk)
            self._filled, self.touched = self._filled + len(chunk), time.monotonic()

    @property
    def is_whole(self) -> bool:
        """Whether all chunks have come, and match the digest."""
        is_intact = not self.ref.is_hash or self._hasher.digest() == self.ref.digest
        return self._filled == self.ref.size and is_intact
