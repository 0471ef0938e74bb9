"""Computes one band of a run, forward and backward, as a dataflow: a tile runs once it has its
pieces. Tiles whose pieces other bands wait for come first, so borders travel while the rest run.

Backward is the same graph in reverse. Each reader of a piece adds to that piece's gradient, and a
border's gradient goes back to the band that made the border.
"""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import count
from typing import NamedTuple, Protocol

import torch

from add_package.tiling import cost
from add_package.tiling.exchange.routes import Piece, PieceId, Read, Routes, Unit
from add_package.tiling.execute import Tensors, TileRun, add_gradients, combine, uncombine
from add_package.tiling.graph import WEIGHT
from add_package.tiling.inference_kernels import Shortcuts
from add_package.tiling.regions import Part, Region, empty_like, volume

# Stands for the master where a band is expected.
MASTER = -1


class Parcel(NamedTuple):
    """A piece, or its gradient, on its way between a band and another band or the master."""

    piece: PieceId
    is_gradient: bool
    # None is a gradient that nothing has added to.
    tensor: torch.Tensor | None


class Store(Protocol):
    """Where a band keeps its pieces and their gradients. `get` may return a copy on the CPU."""

    device: torch.device

    def put(self, key: Hashable, tensor: torch.Tensor) -> None: ...

    def get(self, key: Hashable) -> torch.Tensor | None: ...

    def drop(self, key: Hashable) -> None: ...

    def reserve(self, key: Hashable, size: int) -> bool:
        """Sets bytes of the device aside until `drop`, if it has them to spare."""


class BandRun:
    """One band on its way. The caller brings parcels, calls `advance`, and empties `outbox`."""

    def __init__(
        self,
        routes: Routes,
        band: int,
        weights: dict[int, Part],
        shortcuts: Shortcuts,
        store: Store,
    ) -> None:
        self._routes, self._band, self._store = routes, band, store
        self._weights, self._shortcuts = weights, shortcuts
        self._units = [unit for unit in routes.units[band] if unit.stage]
        self._has_backward = any(p.is_output and p.node.grad for p in routes.pieces.values())
        # The parcels to send, each with its destination.
        self.outbox: list[tuple[int, Parcel]] = []
        self.weight_gradients: Tensors = {}
        # The units that have run, in both passes together.
        self.progress = 0
        self._received: set[tuple[int, PieceId, bool]] = set()
        self._ready: list[tuple[int, bool, int, Unit]] = []
        self._order, self._may_go_back = count(), False
        # What each unit still waits for: its pieces, and in backward its pieces' gradients.
        self._lacking = {unit: len(unit.sources) for unit in self._units}
        self._lacking_gradients = {
            unit: 1 + len(_trained(unit.outputs.values())) for unit in self._units
        }
        # For each piece: the units that still need it, and the terms that its gradient still lacks.
        self._uses = Counter(piece for unit in self._units for piece in unit.sources)
        self._terms = Counter({piece: self._uses[piece] for piece in _trained(self._uses)})
        for piece in _trained(p for unit in routes.units[band] for p in unit.outputs.values()):
            self._terms[piece] += len(piece.borders) + piece.is_output
        # The tiles whose autograd graphs are kept. Any other keeps its pieces, and runs again.
        self._kept: dict[Unit, TileRun] = {}
        for unit in self._units:
            if not unit.sources:
                self._make_ready(unit, is_backward=False)

    def is_done(self, is_backward: bool) -> bool:
        """Says whether the forward pass, or both passes, have run and have sent everything."""
        if is_backward:
            return self.progress == 2 * len(self._units) and not self._terms
        return self.progress >= len(self._units)

    def receive(self, sender: int, parcel: Parcel) -> None:
        """Takes a parcel, unless it has had that one. A band that replays sends all again."""
        if (name := (sender, parcel.piece, parcel.is_gradient)) in self._received:
            return
        self._received.add(name)
        piece = self._routes.pieces[parcel.piece]
        if parcel.is_gradient:
            region = piece.region if sender == MASTER else piece.borders[sender]
            self._add_gradient(piece, region, parcel.tensor)
            self._note_term(piece)
        else:
            assert parcel.tensor is not None
            self._place(piece, parcel.tensor)

    def allow_backward(self) -> None:
        """Lets the backward pass follow the forward one."""
        if not self._may_go_back:
            self._may_go_back = True
            for piece in [piece for piece, terms in self._terms.items() if not terms]:
                self._finish_gradient(piece)  # Nothing reads it.
            self._start_backward_if_due()

    def advance(self) -> bool:
        """Runs one unit, or returns False if none is ready."""
        if not self._ready:
            return False
        unit, is_backward = heapq.heappop(self._ready)[-1], self.progress >= len(self._units)
        (self._backward if is_backward else self._forward)(unit)
        self.progress += 1
        self._start_backward_if_due()
        return True

    def _start_backward_if_due(self) -> None:
        if self._may_go_back and self.progress == len(self._units):
            for unit in self._units:
                self._note_gradient(unit)

    def _make_ready(self, unit: Unit, is_backward: bool) -> None:
        if is_backward:
            stage, is_awaited = -unit.stage, any(p.maker.band != self._band for p in unit.sources)
        else:
            stage, is_awaited = unit.stage, any(piece.borders for piece in unit.outputs.values())
        heapq.heappush(self._ready, (stage, not is_awaited, next(self._order), unit))

    def _place(self, piece: Piece, tensor: torch.Tensor) -> None:
        """Keeps a piece for this band's readers. One of its own also goes to who else reads it."""
        if piece.maker.band == self._band:
            for band, border in piece.borders.items():
                part = self._part(piece, tensor).window(border) if border else tensor
                self.outbox.append((band, Parcel(piece.id, False, part)))
            if piece.is_output:
                self.outbox.append((MASTER, Parcel(piece.id, False, tensor)))
        if self._uses[piece]:
            self._store.put((piece.id, False), tensor)
        for reader in piece.readers:
            if reader.band == self._band:
                self._lacking[reader] -= 1
                if not self._lacking[reader]:
                    self._make_ready(reader, is_backward=False)

    def _part(self, piece: Piece, tensor: torch.Tensor) -> Part:
        return Part(tensor, piece.region_in(self._band) or (), piece.node.shape)

    def _stored(self, piece: Piece) -> torch.Tensor:
        tensor = self._store.get((piece.id, False))
        assert tensor is not None
        return tensor

    def _release(self, unit: Unit) -> None:
        for piece in unit.sources:
            self._uses[piece] -= 1
            if not self._uses[piece]:
                self._store.drop((piece.id, False))

    def _forward(self, unit: Unit) -> None:
        program = self._routes.stages[unit.stage].program
        is_trained = self._has_backward and program.has_backward
        if unit.tile is None:
            (barrier,) = unit.outputs
            results = {barrier: combine(program, barrier, self._partials(unit))}
        else:
            keeps = is_trained and self._store.reserve(unit, cost.kept_bytes(program, unit.tile))
            run, results = self._run_tile(unit, grad=keeps)
            if keeps:
                self._kept[unit] = run
        if unit in self._kept or not is_trained:
            self._release(unit)
        for value, piece in unit.outputs.items():
            self._place(piece, results[value])

    def _partials(self, total: Unit) -> dict[tuple[int, ...], torch.Tensor]:
        return {piece.id[1]: self._stored(piece).to(self._store.device) for piece in total.sources}

    def _run_tile(self, unit: Unit, *, grad: bool) -> tuple[TileRun, Tensors]:
        assert unit.tile is not None
        program, origins, _ = self._routes.stages[unit.stage]
        held = program.layout(unit.tile).held
        given = {value: self._joined(reads, held[value]) for value, reads in unit.inputs.items()}
        shortcuts = {v: self._shortcuts[o] for v, o in enumerate(origins) if o in self._shortcuts}
        run = TileRun(program, unit.tile, grad, shortcuts)
        return run, run.forward(0, given, {v: self._weights[origins[v]] for v in program.weights})

    def _joined(self, reads: list[Read], region: Region) -> torch.Tensor:
        """Puts a tile's input together from the pieces that it lies in."""
        parts = {r: self._part(r.piece, self._stored(r.piece)).window(r.region) for r in reads}
        parts = {read: tensor.to(self._store.device) for read, tensor in parts.items()}
        largest = parts[max(reads, key=lambda read: volume(read.region))]
        if len(parts) == 1:
            return largest
        joined = Part(empty_like(largest, region), region, ())
        for read, tensor in parts.items():
            joined.window(read.place).copy_(tensor)
        return joined.tensor

    def _backward(self, unit: Unit) -> None:
        gradients = {}
        for value, piece in unit.outputs.items():
            if (gradient := self._store.get((piece.id, True))) is not None:
                gradients[value] = gradient.to(self._store.device)
                self._store.drop((piece.id, True))
        run = self._kept.pop(unit, None)
        if gradients and unit.tile is None:
            ((barrier, gradient),) = gradients.items()
            program = self._routes.stages[unit.stage].program
            shares = uncombine(program, barrier, self._partials(unit), gradient)
            for piece in unit.sources:
                self._add_gradient(piece, None, shares[piece.id[1]])
        elif gradients:
            self._spread(unit, (run or self._run_tile(unit, grad=True)[0]).backward(0, gradients))
        if run:
            self._store.drop(unit)
        elif self._routes.stages[unit.stage].program.has_backward:
            self._release(unit)
        for piece in _trained(unit.sources):
            self._note_term(piece)

    def _spread(self, unit: Unit, shares: Tensors) -> None:
        """Adds a tile's gradients to those of the weights and of the pieces that it read."""
        assert unit.tile is not None
        program, origins, _ = self._routes.stages[unit.stage]
        weights = {origins[v]: g for v, g in shares.items() if program.graph[v].op == WEIGHT}
        add_gradients(self.weight_gradients, weights, {origins[v] for v in program.filters})
        for value in shares.keys() & unit.inputs.keys():
            share = Part(shares[value], program.layout(unit.tile).held[value], ())
            for read in unit.inputs[value]:
                self._add_gradient(read.piece, read.region, share.window(read.place))

    def _add_gradient(self, piece: Piece, region: Region | None, term: torch.Tensor | None) -> None:
        if term is None:
            return
        held, total = piece.region_in(self._band), self._store.get((piece.id, True))
        if total is None and region == held:
            total = term.clone()  # Autograd may hand out one tensor as several gradients.
        else:
            total = empty_like(term, held or ()).zero_() if total is None else total.to(term.device)
            (self._part(piece, total).window(region) if region else total).add_(term)
        self._store.put((piece.id, True), total)

    def _note_term(self, piece: Piece) -> None:
        self._terms[piece] -= 1
        if not self._terms[piece]:
            self._finish_gradient(piece)

    def _finish_gradient(self, piece: Piece) -> None:
        """Hands a piece's whole gradient to its maker: a unit here, another band or the master."""
        del self._terms[piece]
        maker = piece.maker
        if maker.band == self._band and maker.stage:
            self._note_gradient(maker)
            return
        parcel = Parcel(piece.id, True, self._store.get((piece.id, True)))
        self.outbox.append((MASTER if maker.band == self._band else maker.band, parcel))
        self._store.drop((piece.id, True))

    def _note_gradient(self, unit: Unit) -> None:
        self._lacking_gradients[unit] -= 1
        if not self._lacking_gradients[unit]:
            self._make_ready(unit, is_backward=True)


def _trained(pieces: Iterable[Piece]) -> list[Piece]:
    return [piece for piece in pieces if piece.node.grad]
