"""Works out which pieces each tile reads, and so which borders each band sends to which other."""

import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from add_package.tiling.exchange.stages import Exchange, Stage
from add_package.tiling.graph import Node
from add_package.tiling.program import Tile
from add_package.tiling.regions import Region, Span, bounding_box, cells_across, volume, whole

# A value of the whole run, and the tile that makes this piece of it. A barrier's total is no
# tile's: each band that needs it has a piece of its own, whose place is (-1, band).
PieceId = tuple[int, Tile]


@dataclass(eq=False)
class Piece:
    """The part of a value that one tile makes, or a tile's partial of a barrier."""

    id: PieceId
    node: Node
    # None for a partial, which is only ever read whole.
    region: Region | None
    maker: "Unit"
    # Whether the master gets it.
    is_output: bool
    readers: list["Unit"] = field(default_factory=list)
    # What each other band reads of it.
    borders: dict[int, Region | None] = field(default_factory=dict)

    @property
    def is_statistic(self) -> bool:
        """Says whether it is a barrier's partial or total, which travel in full precision."""
        return self.region is None or self.maker.tile is None

    def region_in(self, band: int) -> Region | None:
        """Returns as much of it as a band holds."""
        return self.region if band == self.maker.band else self.borders[band]

    def nbytes_in(self, band: int) -> int:
        region = self.region_in(band)
        return volume(region) * self.node.dtype.itemsize if region else self.node.nbytes


class Read(NamedTuple):
    """A `region` of a piece, and its `place` in a tile's input. They differ where that wraps."""

    piece: Piece
    region: Region
    place: Region


@dataclass(eq=False)
class Unit:
    """What a band computes in one go: one tile of one stage, or the total of a stage's barrier."""

    stage: int
    band: int
    # None for a total.
    tile: Tile | None
    # Both are by the values of the stage's own program.
    inputs: dict[int, list[Read]] = field(default_factory=dict)
    outputs: dict[int, Piece] = field(default_factory=dict)
    # Each piece that it reads, once. For a total these are the partials, in the tiles' order.
    sources: dict[Piece, None] = field(default_factory=dict)


class Routes:
    """The units and pieces of all bands. The first stage's units stand for the master."""

    def __init__(self, exchange: Exchange) -> None:
        self.stages, self._outputs = exchange.stages, set(exchange.outputs)
        self.units: list[list[Unit]] = [[] for _ in range(exchange.bands)]
        self.pieces: dict[PieceId, Piece] = {}
        # For each value that leaves a stage: that stage, and its value there.
        self._made_in: dict[int, tuple[int, int]] = {}
        for number, stage in enumerate(self.stages):
            for tile in stage.program.tiles:
                self._add_tile(number, stage, tile)
            self._made_in |= {stage.origins[v]: (number, v) for v in stage.program.outputs}
            for barrier in self._outputs.intersection(
                stage.origins[v] for v in stage.program.barriers
            ):
                self._total(barrier, 0).is_output = True

    def inputs_of(self, band: int) -> list[Piece]:
        """Lists the pieces that the master gives to a band."""
        return [p for unit in self.units[band] if not unit.stage for p in unit.outputs.values()]

    def outputs_of(self, band: int) -> list[Piece]:
        """Lists the pieces that a band gives to the master."""
        return [p for unit in self.units[band] for p in unit.outputs.values() if p.is_output]

    def _add_tile(self, number: int, stage: Stage, tile: Tile) -> None:
        program, layout = stage.program, stage.program.layout(tile)
        unit = Unit(number, stage.band_of(tile), tile)
        for value in program.inputs if number else ():
            if value in layout.held:
                reads = list(self._reads(stage.origins[value], layout.held[value], unit.band))
                unit.inputs[value] = reads
                for read in reads:
                    _link(read.piece, unit, read.region)
        for value, owned in layout.owned.items():
            origin, node = stage.origins[value], program.graph[value]
            region = None if value in program.barriers else owned
            piece = Piece((origin, tile), node, region, unit, False)
            piece.is_output = region is not None and origin in self._outputs
            unit.outputs[value] = self.pieces[piece.id] = piece
        self.units[unit.band].append(unit)

    def _reads(self, origin: int, wanted: Region, band: int) -> Iterator[Read]:
        """Yields the parts of pieces that make up a region of a value."""
        number, value = self._made_in[origin]
        program = self.stages[number].program
        if value in program.barriers:
            yield Read(self._total(origin, band), wanted, wanted)
            return
        for box in product(*map(_unwrapped, wanted, program.graph[value].shape)):
            places = (
                cells_across(cut[1], box[cut[0]][0]) if cut else [0] for cut in program.cuts[value]
            )
            for tile in product(*places):
                if (piece := self.pieces.get((origin, tile))) and piece.region is not None:
                    pairs = zip(box, piece.region, strict=True)
                    spans = [(max(a, c), min(b, d), by) for ((a, b), by), (c, d) in pairs]
                    region = tuple((start, stop) for start, stop, _ in spans)
                    yield Read(piece, region, tuple((a + by, b + by) for a, b, by in spans))

    def _total(self, origin: int, band: int) -> Piece:
        """Returns a band's total of a barrier. The first reader adds the unit that makes it."""
        if (name := (origin, (-1, band))) not in self.pieces:
            number, value = self._made_in[origin]
            program, unit = self.stages[number].program, Unit(number, band, None)
            for tile in program.tiles:
                if partial := self.pieces.get((origin, tile)):
                    _link(partial, unit, None)
            node = program.graph[value]
            unit.outputs[value] = self.pieces[name] = Piece(
                name, node, whole(node.shape), unit, False
            )
            self.units[band].append(unit)
        return self.pieces[name]


_routes: weakref.WeakKeyDictionary[Exchange, Routes] = weakref.WeakKeyDictionary()


def routes_of(exchange: Exchange) -> Routes:
    """Returns the routes of a run, which are worked out once."""
    return _routes.get(exchange) or _routes.setdefault(exchange, Routes(exchange))


def _link(piece: Piece, reader: Unit, region: Region | None) -> None:
    """Notes that a unit reads a region of a piece, which for another band widens its border."""
    if piece not in reader.sources:
        reader.sources[piece] = None
        piece.readers.append(reader)
    if reader.band != piece.maker.band:
        before = piece.borders.get(reader.band)
        piece.borders[reader.band] = bounding_box(before, region) if before and region else region


def _unwrapped(span: Span, size: int) -> list[tuple[Span, int]]:
    """Returns the spans within `size` that make up a span, each with how far it is shifted."""
    turns = range(span[0] // size, math.ceil(span[1] / size))
    return [((max(span[0] - t * size, 0), min(span[1] - t * size, size)), t * size) for t in turns]
