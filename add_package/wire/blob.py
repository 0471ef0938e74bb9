"""Payloads, named by the hash of their content."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

# Just under 1 MiB: with its own header, a full MiB would cost Redis's allocator 1.25.
CHUNK_BYTES = (1 << 20) - 128


class Ref(NamedTuple):
    """How a record names a blob."""

    digest: bytes
    size: int

    @property
    def chunks(self) -> int:
        return -(-self.size // CHUNK_BYTES)

    def matches(self, data: bytes | bytearray) -> bool:
        return len(data) == self.size and hashlib.sha256(data).digest() == self.digest


class Blob:
    """Bytes that lie in several buffers, which are not copied and must not change."""

    def __init__(self, buffers: Iterable[bytes | memoryview]) -> None:
        self._buffers = [memoryview(buffer) for buffer in buffers]
        hasher = hashlib.sha256()
        for buffer in self._buffers:
            hasher.update(buffer)
        self.ref = Ref(hasher.digest(), sum(map(len, self._buffers)))

    def chunk(self, index: int, prefix: bytes = b"") -> bytes:
        start, stop = index * CHUNK_BYTES, (index + 1) * CHUNK_BYTES
        pieces = []
        for buffer in self._buffers:
            if stop > 0 and start < len(buffer):
                pieces.append(buffer[max(start, 0) : stop])
            start, stop = start - len(buffer), stop - len(buffer)
        return b"".join([prefix, *pieces])

    def join(self) -> bytearray:
        return bytearray().join(self._buffers)
