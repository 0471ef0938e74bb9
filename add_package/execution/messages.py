"""The jobs that carry tiles to workers, and their results."""

from typing import Any

from add_package.broker.messages import DEFAULT_REPLAYS, Job, Policy, Result
from add_package.tiling.program import Tile
from add_package.wire.blob import Blob, Ref
from add_package.wire.compression import Compression
from add_package.wire.packing import pack

# One phase of one tile, as a term of a sum of weight gradients.
Term = tuple[int, Tile]


def history_blob(given: list[Ref]) -> Blob:
    """Returns the list of what each phase of a tile was given."""
    return Blob([pack(given)])


class TileResult(Result, frozen=True):
    """Answers a tile job. The payload has two tables: the phase's values, and weight gradients."""

    # The terms that those gradients are the sum of.
    terms: list[Term]
    # Whether the worker lacked the tile's state, and first ran the earlier phases.
    replayed: bool = False


class NoMemory(Result, frozen=True):
    """The tile did not fit on the worker's device."""

    free_bytes: int


class TileJob(Job, frozen=True):
    """Asks for the next phase of one tile. Any worker can do it, by replaying the `history`."""

    kind, result_type = "tile", TileResult | NoMemory
    may_be_batched = True
    policy = Policy(may_be_stolen=True, may_be_raced=True, replays=DEFAULT_REPLAYS)

    program: Ref
    # The table that says which blob holds which region of each weight.
    manifest: Ref
    # PyTorch's switches on the master, and the dtype in which activations travel.
    precision: tuple[Any, ...]
    wire: str | None
    # How far the result's values are compressed.
    compression: Compression
    # A worker keeps the tile's state under these two.
    run: bytes
    tile: Tile
    # The phase to compute, and what it is given.
    phase: int
    given: Ref
    # The `history_blob` of the earlier phases, which only a worker that replays them fetches.
    history: Ref
    # The weight gradients of the `summed` phases are added to the worker's sum of this name.
    sum_name: bytes = b""
    summed: tuple[int, ...] = ()
    # Whether the result brings that sum along.
    send_sum: bool = False


class PreloadJob(Job, frozen=True):
    """Has a worker fetch the weights of later stages while it computes an earlier one."""

    kind, result_type = "preload", Result
    fetches_aside = True
    policy = Policy(may_be_stolen=True, may_be_raced=False, replays=DEFAULT_REPLAYS)

    program: Ref
    manifest: Ref
    precision: tuple[Any, ...]
    stages: int


class CollectJob(Job, frozen=True):
    """Asks a worker for its sum of weight gradients. Any other worker answers with no terms."""

    kind, result_type = "collect", TileResult
    sends_aside = True
    policy = Policy(may_be_stolen=True, may_be_raced=False, replays=DEFAULT_REPLAYS)

    sum_name: bytes
    manifest: Ref
