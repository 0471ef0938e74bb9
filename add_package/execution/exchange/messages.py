"""The job that has a worker go on with a band, its results, and the form of parcels."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from add_package.broker.messages import DEFAULT_REPLAYS, Job, Policy, Result
from add_package.execution.messages import NoMemory
from add_package.tiling.exchange.band import Parcel
from add_package.wire.blob import Ref

# A job computes for this long, and the master then hears from its worker. That bounds how long a
# cancelled call, or another master, waits for the worker. Each job costs a few milliseconds.
SLICE_SECONDS = 0.5


class Attempt(NamedTuple):
    """One try at a band: its worker's id, and a random name under which it gets its borders."""

    worker: str
    name: str


class BandResult(Result, frozen=True):
    """Answers a band job. The payload has the master's parcels, and a table of weight gradients."""

    # The units that the band has computed, in both passes, and the seconds that they took.
    progress: int
    seconds: float
    # The bytes of borders that it has sent since its last result.
    border_bytes: int
    # Whether it computed nothing in this job, for lack of a border.
    is_blocked: bool
    # Whether it has computed and returned all of this pass. The first such result of a backward
    # pass has the weight gradients, and says so.
    is_done: bool
    has_sums: bool = False


class BandLost(Result, frozen=True):
    """This worker cannot go on with the band: it never had it, or has missed a job or a border."""


class BandJob(Job, frozen=True):
    """Asks for the next time slice of a band. Any worker but the band's own answers `BandLost`."""

    kind, result_type = "band", BandResult | BandLost | NoMemory
    policy = Policy(may_be_stolen=True, may_be_raced=False, replays=DEFAULT_REPLAYS)

    # These are as in `TileJob`.
    program: Ref
    manifest: Ref
    precision: tuple[Any, ...]
    wire: str | None
    run: bytes

    exchange: Ref
    band: int
    # The current attempt of every band.
    attempts: list[Attempt]
    # How many jobs this attempt has had before.
    number: int
    is_backward: bool
    # Parcels from the master, if any, and whether more follow. Computing begins after the last.
    given: Ref | None
    has_more: bool


def as_parcels(decoded: Iterable[tuple[Any, ...]]) -> list[Parcel]:
    """Returns the parcels that were encoded, which decoding has made plain tuples."""
    return [Parcel(*fields) for fields in decoded]
