"""Any Python object, to a blob and back. Loading runs code: check the signature first.

    | sizes of the parts | pickle | buffer | buffer | ...

The memory of large arrays and tensors stays out of the pickle, at any depth of nesting. It is
sent from where it lies, and used where it arrives.
"""

import contextvars
import pickle
import struct
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from add_package.errors import CannotTravel
from add_package.wire import reducers
from add_package.wire.blob import Blob, Ref
from add_package.wire.limits import PAYLOAD_BYTES

_ALIGNMENT = 64
_Buffers = list[bytes | memoryview]
# Answers as `__reduce__` would, or with NotImplemented.
Reducer = Callable[[Any], Any]

_resolver: contextvars.ContextVar[Callable[[Any], Any]] = contextvars.ContextVar("resolver")
# The classes that this process defined and sent by value.
_own_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Pickled(NamedTuple):
    buffers: _Buffers
    # The stored values that it refers to, directly or through each other.
    handles: tuple["Handle", ...]
    # Bytecode runs only on the version of Python that made it.
    has_bytecode: bool

    @property
    def size(self) -> int:
        return sum(map(len, self.buffers))

    def snapshot(self) -> Blob:
        """Stays as it is when the object changes."""
        return Blob(b if isinstance(b, bytes) else bytes(b) for b in self.buffers)


class Handle:
    """Stands for a value that is sent once per host. It arrives in a task as the value."""

    def __init__(self, blob: Blob, pickled: Pickled) -> None:
        self._blob = blob
        self._within, self._has_bytecode = pickled.handles, pickled.has_bytecode

    def __reduce__(self) -> NoReturn:
        raise CannotTravel("The result of put can only go to a task. Pickle the value instead.")

    def __repr__(self) -> str:
        return f"<a stored value of {self._blob.ref.size:,} bytes>"


class _Pieces:
    """A file that keeps what is written to it, so that long `bytes` are not copied."""

    def __init__(self) -> None:
        self.buffers: _Buffers = []

    def write(self, data: Any) -> None:
        self.buffers.append(data if type(data) is bytes else pickle.PickleBuffer(data).raw())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: _Pieces, outside: _Buffers, is_reply: bool, reducer: Reducer | None
    ) -> None:
        def divert(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes < reducers.SMALL_BYTES:
                return True
            outside.append(raw)
            return False

        super().__init__(file, protocol=5, buffer_callback=divert)
        self._is_reply, self._reducer = is_reply, reducer
        self.handles: dict[Handle, None] = {}
        self.has_bytecode = False

    def reducer_override(self, item: Any) -> Any:
        if self._reducer and (reduced := self._reducer(item)) is not NotImplemented:
            return reduced
        kind = type(item)
        if kind is Handle:
            self.handles |= dict.fromkeys([item, *item._within])
            self.has_bytecode |= item._has_bytecode
            return _resolve, tuple(item._blob.ref)
        if kind is types.CodeType:
            self.has_bytecode = True
            return _code_in_file, (*self.dispatch_table[kind](item), item.co_filename)
        reduced = reducers.reduce(item)
        if reduced is NotImplemented:
            reduced = super().reducer_override(item)
        if reduced is NotImplemented or not isinstance(item, type | types.FunctionType):
            return reduced
        is_class = isinstance(item, type) and len(reduced) == 6
        if self._is_reply and is_class:
            return *reduced[:2], (reduced[5], reduced[2]), None, None, _fill_unless_own
        if not self._is_reply and isinstance(item, type):
            _own_classes.add(item)
        if (
            not self._is_reply
            and item.__module__ == "__main__"
            and item.__qualname__.isidentifier()
        ):
            return _in_main, (item.__qualname__, *reduced[:2]), *reduced[2:]
        return reduced


def _in_main(name: str, make: Callable[..., Any], arguments: Any) -> Any:
    """So that a task can pickle it in turn, as torch.save does."""
    made = make(*arguments)
    setattr(sys.modules["__main__"], name, made)
    return made


def _code_in_file(make: Callable[..., types.CodeType], fields: Any, file: str) -> types.CodeType:
    """cloudpickle leaves the file's name out, and tracebacks need it."""
    return make(*fields).replace(co_filename=file)


def _fill_unless_own(kind: type, filling: tuple[Callable[[type, Any], Any], Any]) -> None:
    """cloudpickle would replace the methods of a class that comes home with their copies."""
    if kind not in _own_classes:
        fill, state = filling
        fill(kind, state)


def left_out(name: Any) -> Any:
    """For a reducer that leaves a value out: whoever loads the pickle provides it."""
    return _resolver.get()(name)


def _resolve(digest: bytes, size: int) -> Any:
    return _resolver.get()(Ref(digest, size))


def _is_scalar(value: Any, depth: int = 2) -> bool:
    """Or a few in a tuple, as many calls and results are. They pickle five times faster alone."""
    if type(value) is tuple:
        return depth > 0 and len(value) < 8 and all(_is_scalar(item, depth - 1) for item in value)
    return type(value) in (int, float, bool, type(None)) or (type(value) is dict and not value)


def dumps(value: object, *, is_reply: bool = False, reducer: Reducer | None = None) -> Pickled:
    """The buffers share memory with `value`. Raises whatever pickling raises."""
    if _is_scalar(value):
        data = pickle.dumps(value, 5)
        return Pickled([struct.pack("<2Q", 1, len(data)) + data], (), False)
    file, outside = _Pieces(), _Buffers()
    pickler = _Pickler(file, outside, is_reply, reducer)
    pickler.dump(value)
    sizes = [sum(map(len, file.buffers)), *map(len, outside)]
    if sum(sizes) > PAYLOAD_BYTES:
        raise ValueError(f"its {sum(sizes):,} bytes are beyond the limit of 64 GiB")
    buffers = [struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes), *file.buffers]
    end = len(buffers[0]) + sizes[0]
    for buffer in outside:
        buffers += [bytes(-end % _ALIGNMENT), buffer]
        end += -end % _ALIGNMENT + len(buffer)
    return Pickled(buffers, tuple(pickler.handles), pickler.has_bytecode)


def loads(data: bytearray | memoryview, resolve: Callable[[Any], Any] | None = None) -> Any:
    """Large arrays are writable views of `data`. `resolve` gives what was stored or left out."""
    view = memoryview(data)
    (count,) = struct.unpack_from("<Q", view)
    parts, end = list[memoryview](), 8 * (count + 1)
    for size in struct.unpack_from(f"<{count}Q", view, 8):
        start = end + (-end % _ALIGNMENT if parts else 0)
        parts.append(view[start : (end := start + size)])
    if resolve is None:
        return pickle.loads(parts[0], buffers=parts[1:])
    token = _resolver.set(resolve)
    try:
        return pickle.loads(parts[0], buffers=parts[1:])
    finally:
        _resolver.reset(token)
