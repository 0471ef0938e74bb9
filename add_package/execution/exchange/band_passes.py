"""The forward and backward pass of a run in bands: it cuts pieces, and joins those that return.

Only the run's inputs and outputs, or their gradients, pass through here. Each element does so once.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch

from add_package.execution.context import Context
from add_package.execution.exchange.band_runner import BandRunner, Feed
from add_package.execution.outputs import Devices, Outputs, allocate
from add_package.execution.passes import Passes
from add_package.interrupts import interruptible
from add_package.planning.plan import Placement, Plan
from add_package.recording.snapshots import Snapshot
from add_package.reporting.last_run import TileDone
from add_package.tiling.exchange.band import Parcel
from add_package.tiling.exchange.routes import Piece, routes_of
from add_package.tiling.execute import Tensors, add_gradients
from add_package.tiling.graph import Shape
from add_package.tiling.regions import slices
from add_package.wire.blob import Blob
from add_package.wire.compression import Compression
from add_package.wire.tensors import encode, narrowed

# Small pieces travel together, in jobs of about this size.
_FEED_BYTES = 2 << 20


class _Form(NamedTuple):
    """How pieces travel."""

    wire: torch.dtype | None
    compression: Compression


class BandPasses:
    """Computes one run on the workers, as `Passes` does for tiles that exchange nothing."""

    def __init__(
        self,
        context: Context,
        placement: Placement,
        weights: dict[int, Snapshot],
        plan: Plan | None = None,
    ) -> None:
        exchange = placement.segment.exchange
        assert exchange and placement.forecast
        self._form = _Form(context.options.wire, placement.forecast.compression)
        self.report, self.program = context.report, placement.segment.program
        self._routes = routes_of(exchange)
        self._runner = BandRunner(context, placement, weights, plan)
        self._inputs = [self._routes.inputs_of(band) for band in range(exchange.bands)]
        self._outputs = [self._routes.outputs_of(band) for band in range(exchange.bands)]

    def forward(
        self,
        inputs: Tensors,
        strides: dict[int, Shape],
        into: Tensors | None = None,
        devices: Devices | None = None,
    ) -> Tensors:
        """Returns the outputs, as `Passes.forward` does."""
        return interruptible(self._forward, inputs, Outputs(strides, into or {}, devices or {}))

    def backward(self, output_gradients: Tensors) -> Tensors:
        """Returns the gradients of the inputs and weights that have one."""
        return interruptible(self._backward, output_gradients)

    def _forward(self, inputs: Tensors, outputs: Outputs) -> Tensors:
        feeds = [list(_feeds(own, inputs, False, self._form)) for own in self._inputs]
        wanted = [{piece.id for piece in own} for own in self._outputs]
        with closing(self._runner.run(False, feeds, wanted)) as results:
            for worker, parcels, _ in results:
                for (value, tile), _, part in parcels:
                    piece = self._routes.pieces[value, tile]
                    assert part is not None and piece.region is not None
                    outputs.put(value, piece.node, piece.region, part)
                    if not piece.is_statistic:
                        self.report._tiles.append(TileDone(worker, piece.region, piece.node.shape))
        return outputs.tensors

    def _backward(self, output_gradients: Tensors) -> Tensors:
        trained = ([piece for piece in own if piece.node.grad] for own in self._outputs)
        feeds = [list(_feeds(own, output_gradients, True, self._form)) for own in trained]
        wanted = [{piece.id for piece in own if piece.node.grad} for own in self._inputs]
        of_inputs, of_weights = Tensors(), Tensors()
        with closing(self._runner.run(True, feeds, wanted)) as results:
            for _, parcels, sums in results:
                add_gradients(of_weights, sums, set(sums))
                for (value, tile), _, part in parcels:
                    piece = self._routes.pieces[value, tile]
                    if part is not None and piece.region is not None:
                        if value not in of_inputs:
                            of_inputs[value] = allocate(piece.node, part).zero_()
                        of_inputs[value][slices(piece.region)] = part
        graph = self.program.graph
        return of_inputs | {
            value: total.to(graph[value].dtype) for value, total in of_weights.items()
        }


def passes_for(
    context: Context,
    placement: Placement,
    weights: dict[int, Snapshot],
    plan: Plan | None = None,
) -> Passes | BandPasses:
    """Returns what computes a placed run: in bands if its tiles exchange, or else tile by tile."""
    kind = BandPasses if placement.segment.exchange else Passes
    return kind(context, placement, weights, plan)


def _feeds(
    pieces: Iterable[Piece], values: Tensors, are_gradients: bool, form: _Form
) -> Iterator[Feed]:
    """Groups pieces into jobs. They are cut out only when their job is sent."""
    group, size = list[Piece](), 0
    for piece in pieces:
        if group and size + piece.nbytes_in(piece.maker.band) > _FEED_BYTES:
            yield partial(_cut, group, values, are_gradients, form)
            group, size = [], 0
        group.append(piece)
        size += piece.nbytes_in(piece.maker.band)
    if group:
        yield partial(_cut, group, values, are_gradients, form)


def _cut(pieces: list[Piece], values: Tensors, are_gradients: bool, form: _Form) -> Blob:
    parcels = []
    for piece in pieces:
        assert piece.region is not None
        if (part := values.get(piece.id[0])) is not None:  # An output may have no gradient.
            part = narrowed(part[slices(piece.region)], None if piece.is_statistic else form.wire)
        parcels.append(Parcel(piece.id, are_gradients, part))
    return encode(parcels, form.compression)
