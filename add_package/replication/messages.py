"""What a worker needs to copy a function and a data set, and how it says that it has failed.

These are pickled inside a job's input. A set of a data set's blocks is an int with a bit for each.
"""

import traceback
import zlib
from typing import Any, Literal, NamedTuple

import numpy

from add_package.broker.messages import Result
from add_package.data.folders import shares
from add_package.data.folders.messages import FilesUnavailable, SharedFolders
from add_package.data.folders.paths import PathMap
from add_package.data.loader_handle import Patience
from add_package.data.loaders import LoadingFailed
from add_package.data.source import LoaderOptions
from add_package.data.tables import Table
from add_package.errors import Error
from add_package.replication.local_loading import file_in
from add_package.storage.disk_cache import Pieces


class DatasetDescription(NamedTuple):
    """A data set and its loader's options. The rows of its tables follow in blocks."""

    # The pickle of the data set, its `collate_fn` and its `worker_init_fn`, without the tables.
    pieces: Pieces
    tables: list[Table]
    block_count: int
    # The digest of all tables, which names their blocks in a host's disk cache.
    digest: bytes
    options: LoaderOptions
    patience: Patience


class CopySetup(NamedTuple):
    """What a worker gets with its first job of an epoch, or of a call of `predict`."""

    # The pickle of the function without its tensors, and that of the tensors which are not trained.
    function: Pieces
    tensors: Pieces
    # None if the worker already has this data set.
    data: DatasetDescription | None
    has_loader_processes: bool
    seed: int
    # The dtype of the autocast that the call was made in, or None.
    autocast: Any
    # The dtypes that it may compute in, and the device that it uses on the master.
    dtypes: frozenset[Any]
    master_device: str
    precision: tuple[Any, ...]
    # The variables that libraries read when they are imported.
    environment: dict[str, str]
    may_use_channels_last: bool
    # None if no folder is shared, or if the worker has the master's own files.
    shared: SharedFolders | None
    # Files that are not shared, and whose lack the data set might overlook.
    unshared: list[str]


class CopyFailed(Result, frozen=True):
    """The worker has no copy any more, and says why."""

    cause: Literal["lost", "diverged", "freezing", "files", "layout", "error"]
    text: str = ""
    # The file that its host lacks, as the master would name it.
    file: str = ""
    # What became of the loader processes that the worker had to replace.
    incidents: list[str] = []  # noqa: RUF012


def describe_failure(error: BaseException, paths: PathMap | None) -> CopyFailed:
    """Returns the result for an exception on a worker, whose traceback goes to the log."""
    if isinstance(error, FilesUnavailable):
        return CopyFailed("files", _printable(str(error)))
    # A channels-last activation refuses `view`. That is no fault: the usual layout is tried next.
    if not (is_layout := "view size is not" in str(error)):
        traceback.print_exception(error)
    is_ours = isinstance(error, Error)
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    file = error.file if isinstance(error, LoadingFailed) else shares.missing_file(error)
    # A decoder seldom says which file is damaged.
    if isinstance(error, OSError) and not error.filename and (damaged := file_in(error)):
        text += f" (while loading {damaged})" * (damaged not in text)
    if paths:
        text, file = paths.to_master(text), paths.to_master(file)
    if file:
        return CopyFailed("files", _printable(f"it lacks a file. {text}"), _printable(file))
    return CopyFailed("layout" if is_layout else "error", _printable(text))


def _printable(text: str) -> str:
    return text[:1000].encode(errors="replace").decode()


def pack_indices(indices: Any) -> tuple[Any, str | None]:
    """Returns a batch's indices in the narrowest integer type, if they are plain integers.

    On a slow link, they would otherwise be a tenth of the traffic.
    """
    if type(indices) is list and set(map(type, indices)) == {int} and min(indices) >= 0:
        array = numpy.array(indices, numpy.min_scalar_type(max(indices)))
        if not array.dtype.hasobject:
            return array.tobytes(), array.dtype.str
    return indices, None


def unpack_indices(packed: tuple[Any, str | None]) -> Any:
    """Undoes `pack_indices`."""
    indices, dtype = packed
    return numpy.frombuffer(indices, dtype).tolist() if dtype else indices


def pack_mask(mask: numpy.ndarray[Any, Any]) -> bytes:
    """Returns an array of truth values in at most a bit each."""
    return zlib.compress(numpy.packbits(mask).tobytes(), 1)


def unpack_mask(packed: bytes, count: int) -> numpy.ndarray[Any, Any]:
    """Undoes `pack_mask`."""
    bits = numpy.frombuffer(zlib.decompress(packed), numpy.uint8)
    return numpy.unpackbits(bits, count=count).astype(bool)
