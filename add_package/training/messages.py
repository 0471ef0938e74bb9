"""The messages between a master and a replica.

    master --- RoundJob, which names a pickled RoundRequest -------------> worker
           <-- RoundDone with a pickled RoundReport, or RoundFailed -----

A set of a data set's blocks is an int with one bit for each block.
"""

from typing import Any, Literal, NamedTuple

import numpy

from add_package.broker.messages import Job, Policy, Result
from add_package.data.loader_handle import Patience
from add_package.data.source import LoaderOptions
from add_package.data.tables import Table
from add_package.storage.disk_cache import Pieces
from add_package.training.delta_compression import Delta
from add_package.training.param_groups import GroupValues
from add_package.wire.blob import Ref


class DatasetDescription(NamedTuple):
    """A data set and its loader's options. The rows of its tables follow in blocks."""

    # The pickle of the data set, its `collate_fn` and its `worker_init_fn`, without the tables.
    pieces: Pieces
    tables: list[Table]
    block_count: int
    # The digest of all tables, which names their blocks in a host's disk cache.
    digest: bytes
    options: LoaderOptions
    patience: Patience


class EpochSetup(NamedTuple):
    """What a replica gets with its first round of each epoch."""

    # The pickle of the model, the loss and the optimizer, without the trained weights.
    model: Pieces
    # None if the replica already has this data set.
    data: DatasetDescription | None
    has_loader_processes: bool
    # None if the replica keeps its own.
    optimizer_state: dict[int, Any] | None
    seed: int
    autocast: Any
    precision: tuple[Any, ...]
    # The variables that libraries read when they are imported.
    environment: dict[str, str]
    may_use_channels_last: bool
    # Whether the replica undoes the part of its change that it has not sent yet.
    discard_residual: bool


class RoundRequest(NamedTuple):
    """What a replica is to do in one round."""

    setup: EpochSetup | None
    # What it first adds to its weights, to move them towards the merged ones.
    pull: Delta | None
    # For each batch, the packed indices of its samples, and its learning rates.
    batches: list[tuple[Any, GroupValues]]
    # Blocks of the data set, by number.
    blocks: dict[int, bytes]
    # The bytes that the delta in its report may take.
    budget: float
    # Whether the report should have a `FinalState`, and that in turn the optimizer's state.
    is_final: bool
    wants_optimizer_state: bool


class FinalState(NamedTuple):
    """What training has changed that cannot be averaged. One replica sends it after each epoch."""

    # Tensors that are neither trained nor buffers, such as a moving average of the weights, by
    # their index in `ModelPayload.constants`.
    constants: dict[int, Any]
    # Values in the optimizer's `param_groups`, such as a count of steps.
    groups: GroupValues
    # The names of the Python objects that have changed, and that cannot go back to the master.
    side_effects: list[str]
    optimizer_state: dict[int, Any] | None


class RoundReport(NamedTuple):
    """What a replica has done in one round."""

    # It trained the first so many batches. That is not all if it needed rows that had not arrived.
    batches: int
    samples: int
    loss_sum: float
    delta: Delta | None
    # The buffers that this epoch has changed, by their index in `TrainStep.buffers`.
    buffers: dict[int, Any]
    batch_seconds: float
    # How long it waited for this round.
    idle_seconds: float
    # The blocks that it has, and those that it found in its host's disk cache.
    blocks: int
    cached_blocks: int
    final: FinalState | None


def pack_indices(indices: Any) -> tuple[Any, str | None]:
    """Returns a batch's indices in the narrowest integer type, if they are plain integers.

    On a slow link, they would otherwise be a tenth of the traffic.
    """
    if type(indices) is list and set(map(type, indices)) == {int} and min(indices) >= 0:
        array = numpy.array(indices, numpy.min_scalar_type(max(indices)))
        if not array.dtype.hasobject:
            return array.tobytes(), array.dtype.str
    return indices, None


def unpack_indices(packed: tuple[Any, str | None]) -> Any:
    """Undoes `pack_indices`."""
    indices, dtype = packed
    return numpy.frombuffer(indices, dtype).tolist() if dtype else indices


class RoundDone(Result, frozen=True):
    """The round has run. Its payload is a pickled `RoundReport`."""

    # What became of the loader processes that the worker had to replace.
    incidents: list[str]


class RoundFailed(Result, frozen=True):
    """The worker has no replica any more, and says why."""

    cause: Literal["lost", "diverged", "files", "error"]
    text: str = ""
    incidents: list[str] = []  # noqa: RUF012


class RoundJob(Job, frozen=True):
    """Asks the worker that holds a replica to run its next round."""

    kind, result_type = "round", RoundDone | RoundFailed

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
