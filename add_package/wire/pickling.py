"""Pickles any Python object, and loads it again. Loading runs code: check the signature first.

    | sizes of the parts | pickle | buffer | buffer | ...

The memory of large arrays and tensors stays out of the pickle, at any depth of nesting
(the out-of-band buffers of PEP 574). It is sent from where it lies, and used where it arrives.
"""

import contextvars
import io
import pickle
import struct
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, Protocol

import cloudpickle

from add_package.errors import CannotTravel
from add_package.wire import reducers
from add_package.wire.blob import Blob
from add_package.wire.limits import PAYLOAD_BYTES

# Each buffer starts on a cache line, as PyTorch's own tensors do.
_ALIGNMENT = 64
_Buffers = list[bytes | memoryview]
# A reducer answers as `__reduce__` would, or with NotImplemented.
Reducer = Callable[[Any], Any]
# This bit, in the count of a pickle's parts, says that it has marked paths.
_HAS_PATHS = 1 << 32

# During `loads`, this gives the values that were left out of the pickle.
_resolver: contextvars.ContextVar[Callable[[Any], Any]] = contextvars.ContextVar("resolver")
# The classes that this process defined and sent by value.
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Paths(Protocol):
    """Chooses the texts in a pickle that are paths of shared files."""

    def mark(self, text: str) -> str | None:
        """Returns what `loads` should get in place of a text and `locate`, or None to keep it."""


class Pickled(NamedTuple):
    """A pickle, in buffers that may still share memory with its object."""

    buffers: _Buffers
    # The stored values that it refers to, directly or through each other.
    handles: tuple["Handle", ...]
    # Bytecode runs only on the version of Python that made it.
    has_bytecode: bool
    # What was asked about its texts, and so knows which shared folders it names.
    paths: Any = None

    @property
    def size(self) -> int:
        return sum(map(len, self.buffers))

    def snapshot(self) -> Blob:
        """Returns a copy, which stays as it is when the object changes."""
        return Blob(b if isinstance(b, bytes) else bytes(b) for b in self.buffers)


class Handle:
    """What `put` returns. Its value is sent once per host, and a task receives that value."""

    def __init__(self, blob: Blob, pickled: Pickled) -> None:
        self._blob, self._paths = blob, pickled.paths
        self._nested_handles, self._has_bytecode = pickled.handles, pickled.has_bytecode

    def __reduce__(self) -> NoReturn:
        raise CannotTravel("The result of put can only go to a task. Pickle the value instead.")

    def __repr__(self) -> str:
        return f"<a stored value of {self._blob.ref.size:,} bytes>"


class _BufferFile:
    """A file that keeps what is written to it, so that long `bytes` are not copied."""

    def __init__(self) -> None:
        self.buffers: _Buffers = []

    def write(self, data: Any) -> None:
        self.buffers.append(data if type(data) is bytes else pickle.PickleBuffer(data).raw())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle's pickler, which also notes the handles and the bytecode that it meets."""

    def __init__(
        self, file: _BufferFile, out_of_band: _Buffers, is_reply: bool, reducer: Reducer | None
    ) -> None:
        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < reducers.SMALL_BYTES:
                return True
            out_of_band.append(raw)
            return False

        super().__init__(file, protocol=5, buffer_callback=keep_in_band)
        self._is_reply, self._reducer = is_reply, reducer
        self.handles: dict[Handle, None] = {}
        self.has_bytecode = False

    def reducer_override(self, item: Any) -> Any:
        if self._reducer and (reduced := self._reducer(item)) is not NotImplemented:
            return reduced
        kind = type(item)
        if kind is Handle:
            self.handles |= dict.fromkeys([item, *item._nested_handles])
            self.has_bytecode |= item._has_bytecode
            return left_out, (item._blob.ref,)
        if kind is types.CodeType:
            self.has_bytecode = True
            return _code_in_file, (*self.dispatch_table[kind](item), item.co_filename)
        reduced = reducers.reduce(item)
        if reduced is NotImplemented:
            reduced = super().reducer_override(item)
        if reduced is NotImplemented or not isinstance(item, type | types.FunctionType):
            return reduced
        # What is left is a function or a class that travels by value.
        if self._is_reply:
            if not (isinstance(item, type) and len(reduced) == 6):
                return reduced
            return *reduced[:2], (reduced[5], reduced[2]), None, None, _fill_unless_own
        if isinstance(item, type):
            _own_classes.add(item)
        if item.__module__ == "__main__" and item.__qualname__.isidentifier():
            return _in_main, (item.__qualname__, *reduced[:2]), *reduced[2:]
        return reduced


class _PathPickler(_Pickler):
    """Also marks paths. A pickler shows a `str` only to `persistent_id`, which slows it."""

    paths: Paths
    has_paths = False

    def persistent_id(self, item: Any) -> str | None:
        if type(item) is not str or (marked := self.paths.mark(item)) is None:
            return None
        self.has_paths = True
        return marked

    def reducer_override(self, item: Any) -> Any:
        reduced = reducers.reduce_texts(item, lambda text: self.paths.mark(text) is not None)
        return super().reducer_override(item) if reduced is NotImplemented else reduced


def _in_main(name: str, make: Callable[..., Any], arguments: Any) -> Any:
    """Rebuilds a function or a class in `__main__`, where a task's own pickling looks for it."""
    made = make(*arguments)
    setattr(sys.modules["__main__"], name, made)
    return made


def _code_in_file(make: Callable[..., types.CodeType], fields: Any, file: str) -> types.CodeType:
    """Rebuilds bytecode with its file's name, which tracebacks need and cloudpickle drops."""
    return make(*fields).replace(co_filename=file)


def _fill_unless_own(kind: type, filling: tuple[Callable[[type, Any], Any], Any]) -> None:
    """Sets a class's attributes, unless it is ours: copies would replace its own methods."""
    if kind not in _own_classes:
        fill, state = filling
        fill(kind, state)


def left_out(name: Any) -> Any:
    """Stands in a pickle for a value that `loads` gets from its `resolve`, by this name."""
    return _resolver.get()(name)


def _is_scalar(value: Any, depth: int = 2) -> bool:
    """Says whether the value is a scalar or a few in a tuple, as many calls and results are.

    Plain pickle takes those five times faster than cloudpickle.
    """
    if type(value) is tuple:
        return depth > 0 and len(value) < 8 and all(_is_scalar(item, depth - 1) for item in value)
    return type(value) in (int, float, bool, type(None)) or (type(value) is dict and not value)


def dumps(
    value: object,
    *,
    is_reply: bool = False,
    reducer: Reducer | None = None,
    paths: Paths | None = None,
) -> Pickled:
    """Pickles a value, whose memory the buffers share. It raises whatever pickling raises.

    `is_reply` marks what goes back to the process that sent the code. `reducer` is asked first
    about each object, and `paths` about each text.
    """
    if _is_scalar(value):
        data = pickle.dumps(value, 5)
        return Pickled([struct.pack("<2Q", 1, len(data)) + data], (), False)
    file, out_of_band = _BufferFile(), _Buffers()
    pickler = (_PathPickler if paths else _Pickler)(file, out_of_band, is_reply, reducer)
    if paths:
        pickler.paths = paths
    pickler.dump(value)
    sizes = [sum(map(len, file.buffers)), *map(len, out_of_band)]
    if sum(sizes) > PAYLOAD_BYTES:
        raise ValueError(f"its {sum(sizes):,} bytes are beyond the limit of 64 GiB")
    count = len(sizes) | _HAS_PATHS * bool(paths and pickler.has_paths)
    buffers = [struct.pack(f"<{len(sizes) + 1}Q", count, *sizes), *file.buffers]
    end = len(buffers[0]) + sizes[0]
    for buffer in out_of_band:
        buffers += [bytes(-end % _ALIGNMENT), buffer]
        end += -end % _ALIGNMENT + len(buffer)
    return Pickled(buffers, tuple(pickler.handles), pickler.has_bytecode, paths)


def loads(
    data: bytearray | memoryview,
    resolve: Callable[[Any], Any] | None = None,
    locate: Callable[[str], str] | None = None,
) -> Any:
    """Undoes `dumps`. Large arrays are writable views of `data`.

    `resolve` returns the value of a handle, given its `Ref`, or of any other `left_out` name.
    `locate` returns this host's path for a marked one.
    """
    view = memoryview(data)
    has_paths, count = divmod(struct.unpack_from("<Q", view)[0], _HAS_PATHS)
    parts, end = list[memoryview](), 8 * (count + 1)
    for size in struct.unpack_from(f"<{count}Q", view, 8):
        start = end + (-end % _ALIGNMENT if parts else 0)
        parts.append(view[start : (end := start + size)])
    token = _resolver.set(resolve) if resolve else None
    try:
        if has_paths:
            return _PathUnpickler(parts, locate or str).load()
        return pickle.loads(parts[0], buffers=parts[1:])
    finally:
        if token:
            _resolver.reset(token)


class _PathUnpickler(pickle.Unpickler):
    def __init__(self, parts: list[memoryview], locate: Callable[[str], str]) -> None:
        super().__init__(io.BytesIO(parts[0]), buffers=parts[1:])
        self._locate = locate

    def persistent_load(self, text: str) -> str:
        return self._locate(text)
