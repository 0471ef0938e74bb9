"""A pickle, cut so that a host which has seen most of it before fetches only the rest."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from add_package.errors import CannotTravel
from add_package.storage.disk_cache import Pieces
from add_package.wire import pickling
from add_package.wire.blob import Blob

_SMALL_BYTES, _LARGEST_BYTES = 64 << 10, 8 << 20


class Cut(NamedTuple):
    pieces: Pieces
    # Of the large pieces. They share memory with the value.
    blobs: list[Blob]


def pickled(value: object, what: str, reducer: pickling.Reducer | None = None) -> pickling.Pickled:
    try:
        return pickling.dumps(value, reducer=reducer)
    except Exception as error:
        raise CannotTravel(
            f"{what} cannot be pickled, and so cannot go to the workers: {str(error).rstrip('.')}. "
            "Leave such objects out in its __getstate__, and make them again on first use."
        ) from error


def cut(pickle: pickling.Pickled) -> Cut:
    parts = list(_parts(pickle))
    blobs = {i: Blob([part]) for i, part in enumerate(parts) if len(part) >= _SMALL_BYTES}
    pieces = [blobs[i].ref if i in blobs else zlib.compress(part) for i, part in enumerate(parts)]
    return Cut(pieces, list(blobs.values()))


def _parts(pickle: pickling.Pickled) -> Iterator[bytes | memoryview]:
    """A large buffer starts a part, so that a change elsewhere does not shift it."""
    small = bytearray()
    for buffer in Blob(pickle.buffers).buffers:
        if len(buffer) < _SMALL_BYTES:
            small += buffer
            continue
        if small:
            yield bytes(small)
            small.clear()
        yield from (
            buffer[at : at + _LARGEST_BYTES] for at in range(0, len(buffer), _LARGEST_BYTES)
        )
    if small:
        yield bytes(small)
