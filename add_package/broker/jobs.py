"""Jobs, results, and the form they have in Redis."""

import secrets
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from add_package.broker.lanes import TILES
from add_package.broker.tile_map import TileMap
from add_package.errors import Error
from add_package.wire.blob import Blob

# A payload up to this size rides inside its record, and so through Lua, which copies it.
INLINE_BYTES = 16 << 10
# How often a job may take down its worker before it fails, unless it says otherwise.
MAX_CRASHES = 5
# The family of all jobs that are not tasks.
TILE_FAMILY = "0000"
# The kind of job that measures a worker and its link.
PROBE = "probe"

# Besides signed records, an inbox holds audit marks and the parts of large results. Neither is
# signed: a mark is a random number, and parts are checked against the digest in their record.
MARK, PART = b"M", b"P"
PART_HEADER = struct.Struct("<c16sI")  # PART, the claim's token, the chunk's number
REPLY_HEADER = struct.Struct("<32sI")  # the blob's digest, the chunk's number

_numbers = count()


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


class Times(NamedTuple):
    """A result's `body["times"]`: when each part of its job began and ended, by the worker's
    `perf_counter`, which has nothing in common with the master's.

    Small inputs arrive earlier, in the claim, and small results leave later, in the commit. So the
    first job of a claim also has `body["claiming"]`, when that began. And as no commit can tell
    its own end, the next result has `body["last_commit"]`, its start and end. They are kept apart
    because they bound no clock: a claim may begin before its job is sent.
    """

    fetching: float
    fetched: float
    computing: float
    computed: float
    sending: float
    sent: float


class Result(NamedTuple):
    worker_name: str
    worker_id: str
    body: dict[str, Any]
    payload: memoryview | None
    bytes_received: int
    # Of a second job for the same work, which was faster.
    is_twin: bool = False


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
    # False if only that worker can run it. It then waits for as long as the worker lives.
    may_be_stolen: bool = True
    lane: str = TILES
    # Four hexadecimal digits. Workers expect the jobs of one family to take about as long.
    family: str = TILE_FAMILY
    max_crashes: int = field(default_factory=lambda: MAX_CRASHES)
    # How errors name it, and what they advise when it takes down its workers.
    name: str = "A job"
    advice: str = "If memory ran out, use a smaller tile."
    # The tile map that a dashboard shows from this job on.
    tile_map: TileMap | None = None

    id: str = field(init=False)
    retries: int = field(default=0, init=False)
    bytes_sent: int = field(default=0, init=False)
    # By `perf_counter`: no worker had it earlier.
    sent_at: float = field(default_factory=time.perf_counter, init=False)
    # By the claim's token: what became of each worker that went down while running this job.
    crashes: dict[str, str] = field(default_factory=dict, init=False)
    # How often the host that held it fell silent.
    hosts_lost: int = field(default=0, init=False)
    may_have_run: bool = field(default=False, init=False)
    is_admitted: bool = field(default=False, init=False)
    is_withdrawn: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.id = f"{self.family}{next(_numbers):012x}"
