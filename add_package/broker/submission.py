"""A job as its master keeps it: from its `Submission` to its `Completion`."""

import queue
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from msgspec import Raw

from add_package.broker.data_plane.messages import Endpoint
from add_package.broker.lanes import TILES
from add_package.broker.messages import INLINE_BYTES, Job, JobRecord, Times
from add_package.broker.tile_map import TileMap
from add_package.errors import Error
from add_package.wire.blob import Blob
from add_package.wire.packing import pack

# The family of all jobs that are not tasks.
TILE_FAMILY = "0000"

_numbers = count()


class KeepAlive:
    """While the master keeps this object, workers keep what they cached under its `digest`."""

    def __init__(self) -> None:
        self.digest = secrets.token_bytes(32)


@dataclass(eq=False)
class Submission:
    """A job with the blobs that it names, its destination, and what has happened to it so far."""

    job: Job
    # These blobs are in Redis while the job is.
    inputs: Sequence[Blob] = ()
    # These are sent once, and workers cache them for as long as the master keeps the object.
    shared: Sequence[Blob] = ()
    # These go only to a worker that asks, because it lacks the state that the job builds on.
    spare: Sequence[Blob] = ()
    keep_alive: Sequence[KeepAlive] = ()
    # Given a worker's name and its question, this returns the answer or raises an `Error` that
    # refuses it. It runs on the queue's thread.
    answer: Callable[[str, bytes], bytes] | None = None
    # The id of the worker that should get the job, or None for any worker of its lane.
    pin: str | None = None
    lane: str = TILES
    # Four hexadecimal digits. Workers expect the jobs of one family to take about as long.
    family: str = TILE_FAMILY
    # How errors name it, and what they advise when it takes down its workers.
    name: str = "A job"
    advice: str = "If memory ran out, use a smaller tile."
    # The tile map that a dashboard shows from this job on.
    tile_map: TileMap | None = None
    # If it is not 0, a pinned job may go as a follow-up, and gets this long for its answer.
    follow_up_seconds: float = 0.0

    # The rest belongs to the transport.
    id: str = field(init=False)
    reply_to: "Completions" = field(init=False, repr=False)
    retries: int = field(default=0, init=False)
    bytes_sent: int = field(default=0, init=False)
    # No worker had it before this time, by `perf_counter`.
    sent_at: float = field(default_factory=time.perf_counter, init=False)
    # The host cache and the data plane in its record. Only the very same record retracts it.
    ways: tuple[str, Endpoint | None] = field(default=("", None), init=False)
    # What became of each worker that went down while it ran this job, by the claim's token.
    crashes: dict[str, str] = field(default_factory=dict, init=False)
    # How often the host that held it fell silent.
    hosts_lost: int = field(default=0, init=False)
    may_have_run: bool = field(default=False, init=False)
    is_admitted: bool = field(default=False, init=False)
    is_withdrawn: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.id = f"{self.family}{next(_numbers):012x}"

    @property
    def blobs(self) -> tuple[Blob, ...]:
        """All blobs that its worker may ask for."""
        return *self.inputs, *self.shared, *self.spare

    def record(self) -> JobRecord:
        """Returns the job as it travels, with its small inputs."""
        inline = {b.ref.digest: b.chunk(0) for b in self.inputs if b.size <= INLINE_BYTES}
        outside = [blob.ref for blob in self.inputs if blob.size > INLINE_BYTES]
        limit, has_follow_ups = self.job.policy.time_limit, self.follow_up_seconds > 0
        return JobRecord(Raw(pack(self.job)), inline, limit, *self.ways, has_follow_ups, outside)

    def complete(self, outcome: "Reply | Error") -> None:
        """Hands the job's outcome to whoever submitted it."""
        self.reply_to.put(Completion(self, outcome))


class Reply(NamedTuple):
    """A job's result, as its master has received it."""

    worker_name: str
    worker_id: str
    # It has the job's `result_type`.
    result: Any
    payload: memoryview | None
    times: Times
    bytes_received: int
    # When it arrived, by the master's `perf_counter`.
    arrived: float

    @property
    def compute_seconds(self) -> float:
        return self.times.computed - self.times.computing

    @property
    def fetch_seconds(self) -> float:
        return self.times.fetched - self.times.fetching


class Completion(NamedTuple):
    """The one answer that every submission gets, unless it is cancelled."""

    submission: Submission
    outcome: Reply | Error


Completions = queue.SimpleQueue[Completion]


def clock_offset(trips: Sequence[tuple[Times, float]], sent: Sequence[float] = ()) -> float:
    """Returns what to add to one worker's times to put them on its master's clock.

    Each of the `trips` is a job's times, and when its result arrived. No result arrives before it
    leaves, which bounds the offset from above. No job begins before it is `sent`, which bounds it
    from below. The middle of the narrowest bounds errs by half a round trip at most, as in NTP.
    Leave `sent` out if all of the jobs may have waited long in a list.
    """
    most = min(arrived - times.sent for times, arrived in trips)
    least = (start - times.fetching for start, (times, _) in zip(sent, trips, strict=False))
    return (max(least, default=most) + most) / 2
