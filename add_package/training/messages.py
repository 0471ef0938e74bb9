"""The messages between a master and a replica.

    master --- RoundJob, which names a pickled RoundRequest -------------> worker
           <-- RoundDone with a pickled RoundReport, or CopyFailed ------

A set of a data set's blocks is an int with one bit for each block.
"""

from typing import Any, NamedTuple

import numpy

from add_package.broker.messages import Job, Policy, Result
from add_package.replication.messages import CopyFailed, CopySetup
from add_package.training.counters import Deviations
from add_package.training.delta_compression import Delta
from add_package.training.param_groups import GroupValues
from add_package.training.scheduler_calls import SchedulerCall
from add_package.wire import pickling
from add_package.wire.blob import Blob, Ref

# For each optimizer, the "state" of its `state_dict`.
OptimizerStates = list[dict[int, Any]]


class Moment(NamedTuple):
    """Where in the epoch a batch is trained, as its step sees that."""

    # How many batches were handed out before it, which its counters follow.
    number: int
    # The optimizers' settings when its step begins, and once that has stepped a scheduler.
    settings: GroupValues
    next_settings: GroupValues
    # Each scheduler's `last_epoch`, at those two times.
    positions: list[tuple[Any, Any]]


class EpochSetup(NamedTuple):
    """What a replica gets with its first round of each epoch."""

    copy: CopySetup
    # The shape, the dtype and the `requires_grad` of each trained parameter.
    forms: list[tuple[tuple[int, ...], Any, bool]]
    # None if the replica keeps its own.
    optimizer_states: OptimizerStates | None
    # Whether the replica undoes the part of its change that it has not sent yet.
    discard_residual: bool


class RateBoost(NamedTuple):
    """By how much a replica raises the learning rates while an optimizer steps."""

    factor: float
    # By parameter group, the rate that it must not exceed. Other groups are left alone.
    limits: dict[int, float]


class RoundRequest(NamedTuple):
    """What a replica is to do in one round."""

    setup: EpochSetup | None
    # What it first adds to its weights, to move them towards the merged ones.
    pull: Delta | None
    # For each batch, the packed indices of its samples, and its moment.
    batches: list[tuple[Any, Moment]]
    # The `first` and the `strays` of the master's `Counting`.
    first_counts: list[int]
    stray_counters: dict[int, Any]
    boost: RateBoost
    # Blocks of the data set, by number.
    blocks: dict[int, bytes]
    # The numbers of the shared files that must be in place, or None for all.
    files: Any
    # The bytes that the delta in its report may take.
    budget: float
    # Whether the report should have a `FinalState`, and that in turn the optimizers' states.
    is_final: bool
    wants_optimizer_state: bool


class FinalState(NamedTuple):
    """What training has changed that cannot be averaged. One replica sends it after each epoch."""

    # Tensors that are neither trained nor buffers, such as a moving average of the weights, by
    # their index in `StepPayload.constants`.
    constants: dict[int, Any]
    # Values in the optimizers' `param_groups`, such as a count of steps.
    groups: GroupValues
    # The `state_dict` of each `GradScaler`.
    scalers: list[dict[str, Any]]
    # The names of the Python objects that have changed, and that cannot go back to the master.
    side_effects: list[str]
    optimizer_states: OptimizerStates | None


class RoundReport(NamedTuple):
    """What a replica has done in one round."""

    # What the step returned for the first so many batches. That is not all if it needed rows or
    # files that had not arrived.
    results: list[Any]
    samples: int
    scheduler_calls: list[SchedulerCall]
    deviations: Deviations
    # The buffers that this epoch has changed, by their index in `TrainStep.buffers`.
    buffers: dict[int, Any]
    batch_seconds: float
    # How long it waited for this round.
    idle_seconds: float
    # The replica gives the fields above, and its handler adds the rest.
    delta: Delta | None = None
    # The blocks that it has, and those that it found in its host's disk cache.
    blocks: int = 0
    cached_blocks: int = 0
    # After a setup, which shared files its host holds.
    held_files: bytes | None = None
    final: FinalState | None = None

    @property
    def batches(self) -> int:
        return len(self.results)


def dump_report(report: memoryview, delta: Delta | None) -> Blob:
    """Joins a report, which was pickled without its delta, and that delta, which is ready later."""
    return Blob(pickling.dumps((numpy.frombuffer(report, numpy.uint8), delta)).buffers)


def load_report(payload: memoryview) -> RoundReport:
    """Undoes `dump_report`."""
    report, delta = pickling.loads(payload)
    return pickling.loads(report.data)._replace(delta=delta)


class RoundDone(Result, frozen=True):
    """The round has run. Its payload is for `load_report`."""

    # What became of the loader processes that the worker had to replace.
    incidents: list[str]


class RoundJob(Job, frozen=True):
    """Asks the worker that holds a replica to run its next round."""

    kind, result_type = "round", RoundDone | CopyFailed

    # The id of that worker, the name of the replica, and the number of the round.
    worker: str
    replica: bytes
    serial: int
    # A pickled `RoundRequest`, and the sources of the user's own modules.
    request: Ref
    modules: Ref
    # Whether the replica has trained, and so is worth waiting for.
    has_trained: bool

    @property
    def policy(self) -> Policy:
        """Pins a replica's rounds to its worker. Another could only say that it is lost."""
        return Policy(may_be_stolen=not self.has_trained, may_be_raced=False, replays=0)
