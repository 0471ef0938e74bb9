"""Turns a call into the job that carries it, and the job's result into a value or an exception."""

import functools
import linecache
import re
import sys
import threading
import types
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from add_package.broker.lanes import PYTHON, Needs
from add_package.broker.master_status import StatusCollector
from add_package.broker.messages import DEFAULT_REPLAYS
from add_package.broker.submission import Reply, Submission
from add_package.data.folders import shares
from add_package.data.folders.messages import FilesUnavailable, SharedFolders
from add_package.data.folders.paths import PathFinder
from add_package.data.folders.server import FileServer
from add_package.errors import CannotTravel, WorkerError
from add_package.storage import files
from add_package.storage.host_cache import HostCache
from add_package.tasks.messages import LacksFiles, TaskJob
from add_package.tasks.own_modules import OwnModules
from add_package.wire import pickling
from add_package.wire.blob import Blob, Ref
from add_package.wire.pickling import Handle, Pickled
from add_package.wire.signing import new_id

# A function this small rides in each task's record, which is cheaper than looking it up. That is
# an eighth of `INLINE_BYTES`, since every task of a map carries it again.
_INLINE_FUNCTION_BYTES = 2048
# So many larger functions stay stored between tasks. More would keep what they captured in memory.
_RECENT_FUNCTIONS = 8
_ADVICE = "If memory ran out, give it less to hold. What it printed is in `add-package logs`."


class TaskOptions(NamedTuple):
    """The settings that `Cluster.options` gives to tasks."""

    retries: int = DEFAULT_REPLAYS
    # It is in seconds, and 0 means no limit.
    time_limit: float = 0.0
    gpu: bool = False


class PickledFunction(NamedTuple):
    """A task's function, with the stored values that it refers to."""

    name: str
    blob: Blob
    handles: tuple[Handle, ...]
    has_bytecode: bool
    paths: PathFinder | None


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a task raised. Its text is the worker's traceback."""


class TaskCodec:
    """Encodes the tasks of one cluster, and remembers what it has stored for them."""

    def __init__(self, master: str, status: StatusCollector, host_cache: HostCache | None) -> None:
        """Large arguments go through `host_cache`, so give one only if every worker can read it."""
        self._master, self._status, self._host_cache = master, status, host_cache
        # The tasks that name the same listings share a server, and so a progress bar.
        self._servers = weakref.WeakValueDictionary[tuple[bytes, ...], FileServer]()
        self._modules = OwnModules()
        self._stored: weakref.WeakValueDictionary[Ref, Blob] = weakref.WeakValueDictionary()
        # These references keep large functions stored between one task and the next.
        self._recent: deque[Blob] = deque(maxlen=_RECENT_FUNCTIONS)
        # The last function whose pickle is only its name, and so need not be made again.
        self._last_named: tuple[object, PickledFunction | None] = None, None
        self._lock = threading.RLock()

    def put(self, value: object) -> Handle:
        """Stores a copy of `value`, for as long as the handle or a task refers to it."""
        pickled = self._pickle(value, lambda: f"The {type(value).__qualname__} given to put")
        return Handle(self._store(pickled), pickled)

    def pickle_function(self, function: Callable[..., Any], name: str) -> PickledFunction:
        """Pickles a function anew for each `submit`, because what it refers to may have changed."""
        last, result = self._last_named
        if result and function is last and _is_importable(function):
            return result
        pickled = self._pickle(function, lambda: f"The function {name}, or something that it uses,")
        if pickled.size <= _INLINE_FUNCTION_BYTES:
            blob = pickled.snapshot()
        else:
            blob = self._store(pickled)
            with self._lock:
                if blob not in self._recent:
                    self._recent.append(blob)
        result = PickledFunction(name, blob, pickled.handles, pickled.has_bytecode, pickled.paths)
        if not result.has_bytecode and _is_importable(function):
            self._last_named = function, result
        return result

    def _store(self, pickled: Pickled) -> Blob:
        """Returns the stored blob with this content. What is stored already is not copied again."""
        if not (blob := self._stored.get(Blob(pickled.buffers).ref)):
            blob = pickled.snapshot()
            self._stored[blob.ref] = blob
        return blob

    def encode(
        self,
        function: PickledFunction,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: TaskOptions,
        *,
        is_idle: bool,
    ) -> tuple[Submission, int]:
        """Returns the job for one call, and the bytes of its arguments, which it copies now."""
        pickled = self._pickle(
            (args, kwargs), lambda: _name_bad_argument(function.name, args, kwargs)
        )
        file = None
        if self._host_cache and pickled.size >= files.MIN_BYTES:
            file = self._host_cache.save(f"{new_id()}.arguments", pickled)
        own = [] if file else [pickled.snapshot()]
        handles = *function.handles, *pickled.handles
        stored = [handle._blob for handle in handles]
        finders = function.paths, pickled.paths, *(handle._paths for handle in handles)
        shared, server = self._shared_folders(finders, is_idle) if any(finders) else (None, None)
        (own if function.blob.size <= _INLINE_FUNCTION_BYTES else stored).append(function.blob)
        modules = self.modules(is_idle=is_idle)
        job = TaskJob(
            function=function.blob.ref,
            arguments=str(file) if file else own[0].ref,
            own=[blob.ref for blob in own],
            stored=[blob.ref for blob in stored],
            modules=modules.ref,
            dtype=_default_dtype(),
            retries=options.retries,
            time_limit=options.time_limit,
            shared=shared,
        )
        submission = Submission(
            job,
            inputs=own,
            shared=[modules, *stored],
            answer=server.answer if server else None,
            lane=Needs(PYTHON * (function.has_bytecode or pickled.has_bytecode), options.gpu).lane,
            family=f"{zlib.crc32(ascii(function.name).encode()) % 0xFFFF + 1:04x}",
            name=f"The task {function.name}",
            advice=_ADVICE,
        )
        if file:
            # Not at exit, because that may be the exit of a fork.
            weakref.finalize(submission, files.remove, file).atexit = False
        return submission, pickled.size

    def _pickle(self, value: object, describe: Callable[[], str]) -> Pickled:
        declared = shares.shared_by(self._master)
        return _pickle(value, describe, PathFinder(declared) if declared else None)

    def _shared_folders(
        self, finders: Iterable[PathFinder | None], is_idle: bool
    ) -> tuple[SharedFolders | None, FileServer | None]:
        """Describes the folders that some pickles name. A host gets each of them whole."""
        used = [share for finder in finders if finder for share in finder.used]
        if not used or self._host_cache:  # Then every worker is on this computer.
            return None, None
        declared = shares.shared_by(self._master)
        named = (share for share in declared if any(share.holds(part.root) for part in used))
        listings = [share.listing(declared, is_idle=is_idle) for share in named]
        key = tuple(listing.folder.listing for listing in listings)
        server = self._servers.setdefault(key, FileServer(listings, self._status))
        return shares.describe(listings), server

    def modules(self, *, is_idle: bool) -> Blob:
        """Returns the bundle of the user's own modules. See `OwnModules.bundle`."""
        with self._lock:
            return self._modules.bundle(is_idle=is_idle)


def _is_importable(function: Any) -> bool:
    if not isinstance(function, types.FunctionType | types.BuiltinFunctionType):
        return False
    return getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function


def _default_dtype() -> str:
    """Returns the name of torch's default dtype, without importing torch."""
    get = getattr(sys.modules.get("torch"), "get_default_dtype", None)
    return str(get()).removeprefix("torch.") if get else "float32"


def name_of(function: object) -> str:
    """Returns the name by which errors and progress bars call a task's function."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    if name.endswith("<lambda>") and (code := getattr(function, "__code__", None)):
        return f"<lambda> of line {code.co_firstlineno}"
    return str(name)


def _pickle(value: object, describe: Callable[[], str], paths: PathFinder | None) -> Pickled:
    """Pickles `value`, or raises a `CannotTravel` whose subject is what `describe` returns."""
    try:
        return pickling.dumps(value, paths=paths)
    except Exception as error:
        is_deep = isinstance(error, RecursionError) or "deep recursion" in str(error)
        advice = (
            "Flatten it: nesting is limited by Python's recursion limit."
            if is_deep
            else "Pass plain data, and make open files, locks and connections inside the task."
        )
        reason = str(error).rstrip(".")
        raise CannotTravel(f"{describe()} cannot be pickled: {reason}. {advice}") from error


def _name_bad_argument(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    for label, value in (*enumerate(args, 1), *kwargs.items()):
        try:
            pickling.dumps(value)
        except Exception:
            return f"Argument {label!r} of {function}, of type {type(value).__qualname__},"
    return f"The arguments of {function}"


def _with_source(traceback: str) -> str:
    """Adds the lines that the worker could not show: those of the script, or of a notebook."""

    def frame(match: re.Match[str]) -> str:
        line = linecache.getline(match[1], int(match[2])).strip()
        return f"{match[0]}    {line}\n" if line else match[0]

    return re.sub(r'(?m)^  File "(.+)", line (\d+), in .*\n(?!    )', frame, traceback)


def decode(submission: Submission, reply: Reply) -> tuple[Any, BaseException | None]:
    """Returns the task's value and None, or None and the exception that its future raises."""
    if isinstance(reply.result, LacksFiles):
        where = f"{submission.name} cannot run on {reply.worker_name}"
        return None, FilesUnavailable(f"{where}: {reply.result.cause}.")
    worker, text = reply.worker_name, reply.result.traceback
    text = text and _with_source(text)
    try:
        assert reply.payload
        if (python := reply.result.python or PYTHON) != PYTHON:
            raise ValueError(f"it holds bytecode of Python {python}, and this is Python {PYTHON}")
        value = pickling.loads(reply.payload)
    except Exception as error:
        if text:
            return None, WorkerError(f"{submission.name} failed on worker {worker}:\n\n{text}")
        value = CannotTravel(
            f"{submission.name} ran on {worker}, but its result cannot be unpickled here: "
            f"{error!r}. Return plain data instead."
        )
        value.__cause__ = error
        return None, value
    if text is None:
        return value, None
    BaseException.__setattr__(value, "__cause__", RemoteTraceback(f"on worker {worker}\n\n{text}"))
    return None, value
