"""Jobs, results, and the form they have in Redis."""

import secrets
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from add_package.errors import Error
from add_package.wire.blob import Blob
from add_package.wire.signing import new_id

# A payload up to this size rides inside its record, and so through Lua, which copies it.
INLINE_BYTES = 16 << 10

# Besides signed records, an inbox holds audit marks and the parts of large results. Neither is
# signed: a mark is a random number, and parts are checked against the digest in their record.
MARK, PART = b"M", b"P"
PART_HEADER = struct.Struct("<c16sI")  # PART, the claim's token, the chunk's number
REPLY_HEADER = struct.Struct("<32sI")  # the blob's digest, the chunk's number


def to_worker(master: str) -> str:
    """The signing context of a master's jobs."""
    return f"job:{master}"


def to_master(master: str) -> str:
    """The signing context of what workers send to a master."""
    return f"inbox:{master}"


class Hold:
    """While the master keeps this object, workers keep what they cached under its `digest`."""

    def __init__(self) -> None:
        self.digest = secrets.token_bytes(32)


@dataclass(frozen=True)
class Result:
    worker_name: str
    worker_id: str
    body: dict[str, Any]
    payload: bytearray | None
    bytes_received: int


@dataclass(eq=False)
class Job:
    """Run at least once, answered exactly once. `body` names blobs by their `ref`."""

    kind: str
    body: dict[str, Any]
    # Called on the queue's thread, so it must not block.
    on_done: Callable[["Job", Result | Error], None]
    # In Redis while the job is.
    inputs: Sequence[Blob] = ()
    # Sent once, and cached by the workers for as long as the master keeps the object.
    shared: Sequence[Blob] = ()
    # Sent only to a worker that asks, because it lacks the state that the job builds on.
    spare: Sequence[Blob] = ()
    holds: Sequence[Hold] = ()
    # The id of the worker that should get the job, unless it is gone or too busy.
    pin: str | None = None

    id: str = field(default_factory=new_id, init=False)
    retries: int = field(default=0, init=False)
    bytes_sent: int = field(default=0, init=False)
    # What became of each worker that went down while running this job.
    crashes: list[str] = field(default_factory=list, init=False)
