"""What a worker and its loader process tell each other, as pickles on two private pipes.

The process answers each `Start` and `Load` once, in order. In between, it may send `ALIVE`.
"""

import pickle
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple

from add_package.data.source import Source

# Makes the user's modules importable for as long as its block lasts. It must be picklable.
Setup = Callable[[], AbstractContextManager[Any]]

_LENGTH = struct.Struct("<Q")


class Start(NamedTuple):
    """Begins an epoch, as a new process of a DataLoader would."""

    source: Source
    setup: Setup
    id: int
    # What `tables.attach` takes, and the blocks that have arrived.
    tables: str | None
    arrived: int
    # Where large batches go.
    folder: Path


class Load(NamedTuple):
    # They are unpickled only once the user's modules are there.
    pickled_indices: bytes
    arrived: int


class Hello(NamedTuple):
    """The first message. On Windows, the process that was started may be only a launcher."""

    pid: int


class Done(NamedTuple):
    """Holds a pickled batch, or the file that does. None answers a `Start`."""

    batch: bytearray | memoryview | Path | None


class Failed(NamedTuple):
    text: str
    lacks_file: bool


# A sample was loaded; a batch needs rows that have not arrived.
ALIVE, NOT_ARRIVED = "alive", "not arrived"


def send(pipe: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, 5)
    pipe.write(_LENGTH.pack(len(data)))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Raises EOFError once the other process has ended."""
    (size,) = _LENGTH.unpack(_read(pipe, _LENGTH.size))
    return pickle.loads(_read(pipe, size))


def _read(pipe: IO[bytes], size: int) -> bytes:
    if len(data := pipe.read(size)) < size:
        raise EOFError
    return data
