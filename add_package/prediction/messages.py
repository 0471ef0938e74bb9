"""The messages between a master and a worker that predicts.

master --- PredictJob, which names a pickled PredictRequest ---------> worker
       <-- PredictDone with a pickled list of Computed, or CopyFailed
"""

from typing import Any, NamedTuple

from add_package.broker.messages import Job, Policy, Result
from add_package.replication.messages import CopyFailed, CopySetup
from add_package.wire.blob import Ref
from add_package.wire.packing import Message

# A worker names at most this many of the objects that the function has changed.
MAX_SIDE_EFFECTS = 20


class PredictRequest(NamedTuple):
    """What a worker is to do in one job. The first of each call has a setup, and no batches."""

    setup: CopySetup | None
    # The worker declines a setup for which its host would have to fetch more bytes than this.
    max_start_bytes: float
    # The packed indices of each batch.
    batches: list[Any]
    # The numbers of the shared files that must be in place, or None for all.
    files: Any
    may_skip: bool
    # Files of its samples that are not shared, and that the host must therefore have.
    unshared: list[str]


class Computed(NamedTuple):
    """What has become of one batch."""

    # It holds the function's result, or nothing if every sample was left out.
    result: tuple[Any, ...]
    # The indices of the samples that could not be loaded.
    skipped: list[Any]


class WantBlocks(Message, frozen=True):
    """Asks for blocks of the data set's tables. The answer may hold only the first few."""

    blocks: list[int]


class PredictDone(Result, frozen=True):
    """The job has run. Its payload has the results of its batches, up to one that failed."""

    # The seconds that it waited for its loader.
    loading_seconds: float = 0.0
    # Why it stopped before the last batch. That is None if it lacked a file that it did not expect.
    failure: CopyFailed | None = None
    # The objects that the function has changed, and whether it has drawn random numbers.
    side_effects: list[str] = []  # noqa: RUF012
    has_drawn: bool = False
    # After a setup, which shared files its host holds.
    held_files: bytes | None = None
    incidents: list[str] = []  # noqa: RUF012


class Declined(Result, frozen=True):
    """The call would be over before the worker's host had what it needs."""


class PredictJob(Job, frozen=True):
    """Asks a worker to set up its copy of a function, or to compute batches with it."""

    kind, result_type = "prediction", PredictDone | Declined | CopyFailed
    # Only its own worker has the copy. The master itself gives late batches to others.
    policy = Policy(may_be_stolen=False, may_be_raced=False, replays=0)

    # The id of that worker, the name of its copy, and the id of the call.
    worker: str
    copy: bytes
    call: str
    # A pickled `PredictRequest`, and the sources of the user's own modules.
    request: Ref
    modules: Ref
