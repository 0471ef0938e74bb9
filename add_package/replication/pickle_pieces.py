"""Cuts a pickle into pieces, so that a host which has cached most of it fetches only the rest."""

import zlib
from collections.abc import Iterator

from add_package.errors import CannotTravel
from add_package.storage.disk_cache import Pieces
from add_package.wire import pickling
from add_package.wire.blob import Blob

# A smaller piece rides in the request, as a fetch would cost more than it saves. The largest piece
# bounds what one change makes a host fetch again. Both decide the names of files in `data-1`.
_SMALL_BYTES, _LARGEST_BYTES = 64 << 10, 8 << 20


def pickled(
    value: object,
    what: str,
    reducer: pickling.Reducer | None = None,
    paths: pickling.Paths | None = None,
) -> pickling.Pickled:
    """Pickles a value, or raises a `CannotTravel` that calls it `what`."""
    try:
        return pickling.dumps(value, reducer=reducer, paths=paths)
    except Exception as error:
        raise CannotTravel(
            f"{what} cannot be pickled, and so cannot go to the workers: {str(error).rstrip('.')}. "
            "Leave such objects out in its __getstate__, and make them again on first use."
        ) from error


def cut(pickle: pickling.Pickled) -> tuple[Pieces, list[Blob]]:
    """Returns the pieces, and the blobs of the large ones, which share memory with the value."""
    parts = list(_parts(pickle))
    blobs = {i: Blob([part]) for i, part in enumerate(parts) if len(part) >= _SMALL_BYTES}
    pieces = [blobs[i].ref if i in blobs else zlib.compress(part) for i, part in enumerate(parts)]
    return pieces, list(blobs.values())


def _parts(pickle: pickling.Pickled) -> Iterator[bytes | memoryview]:
    """Yields the parts. A large buffer starts one, so that a change elsewhere does not shift it."""
    small = bytearray()
    for buffer in Blob(pickle.buffers).buffers:
        if len(buffer) < _SMALL_BYTES:
            small += buffer
            continue
        if small:
            yield bytes(small)
            small.clear()
        for start in range(0, len(buffer), _LARGEST_BYTES):
            yield buffer[start : start + _LARGEST_BYTES]
    if small:
        yield bytes(small)
