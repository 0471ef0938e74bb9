"""The messages between a master and a worker. Each is a declared type, which decoding checks.

    master --- JobRecord(Job) ---------------------------------> worker
           <-- WorkerMessage(Done(Result) or another Event) ----

The kinds of `Job` and `Result` live with their features, in `execution/messages.py`,
`tasks/messages.py`, `training/messages.py` and `worker/probe.py`. Large values are not part of a
message: it names them by their `Ref`, and `storage/__init__.py` says how they travel.
"""

import struct
from typing import Any, ClassVar, NamedTuple

from msgspec import Raw

from add_package.broker.data_plane.messages import Endpoint
from add_package.wire.blob import Ref
from add_package.wire.packing import Message

# A payload up to this size rides inside its record. Lua copies and hashes every record that it
# handles, so more would slow each claim by more than the round trip that it saves.
INLINE_BYTES = 16 << 10
# Enough to outlast a few unrelated crashes, and few enough that a fatal job fails within a minute.
DEFAULT_REPLAYS = 4

# Besides signed records, an inbox holds audit marks and the parts of large results. Neither is
# signed: a mark is a random number, and parts are checked against the digest in their record.
MARK, PART = b"M", b"P"
PART_HEADER = struct.Struct("<c16sI")  # PART, the claim's token, the chunk's number
REPLY_HEADER = struct.Struct("<32sI")  # the blob's digest, the chunk's number


class Policy(NamedTuple):
    """What the master and Redis may do with a job to get it done."""

    # Whether an idle worker may take it from the live worker that it is pinned to (work stealing).
    may_be_stolen: bool
    # Whether a second worker may run it too when it is late (speculative execution).
    may_be_raced: bool
    # How often it runs again after it has taken down its worker.
    replays: int
    # The seconds after which the worker's supervisor stops it, or 0 for no limit.
    time_limit: float = 0.0


class Job(Message, frozen=True):
    """What a master asks of a worker. Each kind is a subclass, which states its `policy`."""

    # Its name in traces and on the dashboard.
    kind: ClassVar[str]
    # The `Result` subclass that answers it, or a union of several.
    result_type: ClassVar[Any]
    # Whether its blobs, or its result, travel in the background, so that later jobs can pass it.
    fetches_aside: ClassVar[bool] = False
    sends_aside: ClassVar[bool] = False
    # Whether a worker claims several at once, where they are quicker than the link's round trip.
    may_be_batched: ClassVar[bool] = False

    @property
    def policy(self) -> Policy:
        raise NotImplementedError


class Result(Message, frozen=True):
    """What a worker answers to a job. Each kind is a subclass."""

    @property
    def has_failed(self) -> bool:
        """Whether the user's code has raised, for the dashboard."""
        return False


class JobRecord(Message, frozen=True):
    """A job as it lies in a Redis list, with what its worker needs whatever its kind is."""

    job: Raw
    # The job's small input blobs, by digest.
    inline: dict[bytes, bytes] = {}  # noqa: RUF012
    time_limit: float = 0.0
    # The folder of the master's host cache. A worker that has the same leaves large results there.
    host_cache: str = ""
    data_plane: Endpoint | None = None
    # Whether the worker should connect for the job's later phases.
    has_follow_ups: bool = False
    # Its larger inputs, which a worker asks for together with those of the rest of its batch.
    outside: list[Ref] = []  # noqa: RUF012


class Times(NamedTuple):
    """When each part of a job began and ended, by its worker's `perf_counter`.

    That clock has nothing in common with the master's. See `submission.clock_offset`.
    """

    fetching: float
    fetched: float
    computing: float
    computed: float
    sending: float
    sent: float
    # Small inputs arrive earlier, in the claim. Its first job says when that began.
    claiming: float | None = None
    # Small results leave later, in the commit. The next result says when that began and ended.
    last_commit: tuple[float, float] | None = None


class InParts(Message, frozen=True):
    """A payload that goes through the inbox in chunks. As an event, it announces them."""

    ref: Ref


class InFile(Message, frozen=True):
    """A payload that lies in the host cache, which its reader shares with its writer."""

    path: str


class InStream(Message, frozen=True):
    """A payload that the master has already taken in, through its data plane."""


class Done(Message, frozen=True):
    """The job has a result."""

    result: Raw
    times: Times
    payload: bytes | InParts | InFile | InStream | None = None
    # The seconds from its worker to Redis and back.
    round_trip: float = 0.0


class Failed(Message, frozen=True):
    """The job's handler raised. A task's own exception is a result instead."""

    traceback: str


class Returned(Message, frozen=True):
    """The worker gives the job back without having run it."""


class Crashed(Message, frozen=True):
    """The worker died on the job, or was stopped. Its supervisor says so in its name."""

    # Completes the sentence "The worker ...".
    cause: str
    # Whether it was stopped because the job ran past its time limit.
    is_overrun: bool


class WantChunks(Message, frozen=True):
    """Redis lacks these chunks, each given by its blob's digest and its number."""

    chunks: list[tuple[bytes, int]]


class Ask(Message, frozen=True):
    """A question that the job's `Submission.answer` answers, such as for a shared file."""

    # It is new for each question, and comes back as the subject of the answer.
    id: str
    question: bytes


class Answer(Message, frozen=True):
    """The answer to an `Ask`, or why the master refuses to give one."""

    data: bytes = b""
    refusal: str = ""


# The events that end a claim.
Outcome = Done | Failed | Returned | Crashed


class WorkerMessage(Message, frozen=True):
    """An event of one claim, on its way to the master's inbox."""

    token: str
    worker_name: str
    worker_id: str
    event: Outcome | WantChunks | Ask | InParts


def to_worker(master: str) -> str:
    """Returns the signing context of a master's jobs."""
    return f"job:{master}"


def to_asker(master: str) -> str:
    """Returns the signing context of a master's answers."""
    return f"answer:{master}"


def to_master(master: str) -> str:
    """Returns the signing context of what workers send to a master."""
    return f"inbox:{master}"
