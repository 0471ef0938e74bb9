"""What a master and a copy tell each other. Both are pickled, inside signed jobs."""

from typing import Any, Literal, NamedTuple

import numpy

from add_package.broker.messages import Job, Policy, Result
from add_package.data.loader_handle import Patience
from add_package.data.source import Options
from add_package.data.tables import Table
from add_package.storage.disk_cache import Pieces
from add_package.training.delta_compression import Change
from add_package.wire.blob import Ref

# Of each parameter group: its learning rate and so on, as far as a scheduler has changed them.
Settings = list[dict[str, Any]]


class Data(NamedTuple):
    # The data set with its `collate_fn` and `worker_init_fn`, without the tables.
    pieces: Pieces
    tables: list[Table]
    blocks: int
    # Of all tables.
    digest: bytes
    options: Options
    patience: Patience


class Opening(NamedTuple):
    """An epoch's model, loss and optimizer. The trained weights are not in it."""

    script: Pieces
    # None where the copy's own is still right.
    data: Data | None
    has_loader_processes: bool
    optimizer_state: dict[int, Any] | None
    seed: int
    autocast: Any
    precision: tuple[Any, ...]
    # Variables that libraries read when they are imported.
    environment: dict[str, str]
    may_reorder_memory: bool
    # Of the change that the copy has not sent yet.
    forget: bool


class Order(NamedTuple):
    opening: Opening | None
    # Towards the merged weights.
    pull: Change | None
    # Each with the indices of its samples.
    batches: list[tuple[Any, Settings]]
    # By number.
    blocks: dict[int, bytes]
    # The bytes that its change may take.
    budget: float
    # For one copy, after its epoch.
    wants_constants: bool
    wants_optimizer_state: bool


class Report(NamedTuple):
    # The first so many of its batches. Fewer than all if it needed rows that had not arrived.
    batches: int
    samples: int
    loss_sum: float
    change: Change | None
    # By their place in `buffers()`: those that training changes.
    buffers: dict[int, Any]
    seconds_per_batch: float
    # Since its previous round.
    idle_seconds: float
    # One bit per block: those that it has, and those in its host's stock.
    blocks: int
    stocked_blocks: int
    # By their place in the script: those that are no buffers, and that training changed all the
    # same, such as a moving average of the weights.
    constants: dict[int, Any]
    # What training changed in the optimizer's `param_groups`, such as a count of steps.
    groups: Settings
    # The names of the Python objects that training changed, and that cannot go back.
    side_effects: list[str]
    optimizer_state: dict[int, Any] | None


def pack_indices(indices: Any) -> tuple[Any, str | None]:
    """Of one batch. On a slow link they would be a tenth of the traffic."""
    if type(indices) is list and set(map(type, indices)) == {int} and min(indices) >= 0:
        array = numpy.array(indices, numpy.min_scalar_type(max(indices)))
        if not array.dtype.hasobject:
            return array.tobytes(), array.dtype.str
    return indices, None


def unpack_indices(packed: tuple[Any, str | None]) -> Any:
    indices, dtype = packed
    return numpy.frombuffer(indices, dtype).tolist() if dtype else indices


class RoundDone(Result, frozen=True):
    """The round has run. Its payload is a pickled `Report`."""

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
    # A pickled `Order`, and the sources of the user's own modules.
    order: Ref
    modules: Ref
    # Whether the replica has trained, and so is worth waiting for.
    has_trained: bool

    @property
    def policy(self) -> Policy:
        """No other worker has the replica. One that steals the job only says that it is lost."""
        return Policy(may_be_stolen=not self.has_trained, may_be_raced=False, replays=0)
