"""Defines what a worker and its loader process tell each other, as pickles on two pipes.

The process answers each `StartEpoch` and `LoadBatch` once, in order. In between, it may send
`ALIVE`.
"""

import pickle
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple

from add_package.data.source import Available, Source

# Makes the user's modules importable for as long as its block lasts. It must be picklable.
Setup = Callable[[], AbstractContextManager[Any]]


class StartEpoch(NamedTuple):
    """Begins an epoch, as a new process of a DataLoader would."""

    source: Source
    setup: Setup
    # The process's id within its loader, as `get_worker_info` gives it.
    id: int
    # The path that `tables.attach` takes.
    tables: str | None
    # The blocks that have arrived, with one bit for each.
    arrived: int
    # The folder through which large batches return.
    folder: Path


class LoadBatch(NamedTuple):
    """Asks for the batch with these indices."""

    # They are unpickled only once the user's modules are there.
    pickled_indices: bytes
    available: Available


class Hello(NamedTuple):
    """The first message. On Windows, the process that was started may be only a launcher."""

    pid: int


class Loaded(NamedTuple):
    """Holds a pickled batch, or the file that does. None answers a `StartEpoch`."""

    batch: bytearray | memoryview | Path | None


class LoadError(NamedTuple):
    """Answers with the exception that the user's code raised."""

    text: str
    # The file that was not found, or "".
    file: str = ""


# The first says that a sample was loaded; the second, that a batch needs rows that are missing.
ALIVE, NOT_ARRIVED = "alive", "not arrived"


def send(pipe: IO[bytes], message: object) -> None:
    """Writes one message, and flushes it."""
    pickle.dump(message, pipe, protocol=5)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Returns the next message, or raises EOFError once the other process has ended."""
    try:
        return pickle.load(pipe)
    except pickle.UnpicklingError as error:  # It ended in the middle of a message.
        raise EOFError from error
