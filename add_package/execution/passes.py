"""A run's forward and backward pass: it cuts the tiles' inputs, and joins their outputs.

Each stage is one job for every tile. Between two stages the master combines the tiles' partials
of each barrier into a total, which the next stage is given:

    inputs -> stage 0 -> partials -> total -> stage 1 -> ... -> outputs

Backward is the same in reverse, with the gradients of those totals and partials.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch

from add_package.broker.submission import Submission
from add_package.execution.context import Context
from add_package.execution.grad_reduce import GradientReducer
from add_package.execution.lineage import Lineage
from add_package.execution.outputs import Devices, Outputs, allocate
from add_package.execution.stage_runner import StageRunner
from add_package.interrupts import interruptible
from add_package.planning.plan import Placement, Plan
from add_package.recording.snapshots import Snapshot
from add_package.reporting.last_run import TileDone
from add_package.tiling.execute import Tensors, combine, uncombine
from add_package.tiling.graph import Shape
from add_package.tiling.program import Program, Tile
from add_package.tiling.regions import slices, whole
from add_package.wire.blob import Blob, LazyBlob
from add_package.wire.compression import Compression
from add_package.wire.tensors import encode, narrowed


class Passes:
    """Computes one run on the workers. Its inputs must not change while this object lives."""

    def __init__(
        self,
        context: Context,
        placement: Placement,
        weights: dict[int, Snapshot],
        plan: Plan | None = None,
    ) -> None:
        self.report, self.program = context.report, placement.segment.program
        self._wire, self._context = context.options.wire, context
        self._lineage = Lineage(context, placement, weights)
        self._runner = StageRunner(context, placement, self._lineage, plan)
        # Each tile's partial of each barrier, which backward needs again.
        self._partials: dict[int, dict[Tile, torch.Tensor]] = defaultdict(dict)

    def forward(
        self,
        inputs: Tensors,
        strides: dict[int, Shape],
        into: Tensors | None = None,
        devices: Devices | None = None,
    ) -> Tensors:
        """Returns the outputs: written `into` given arrays, or else as `Outputs` makes them."""
        outputs = Outputs(strides, into or {}, devices or {})
        stages, is_last = len(self.program.stages), not self.program.has_backward
        with self._runner.one_pass("forward", stages, is_last=is_last):
            return interruptible(self._forward, inputs, outputs)

    def backward(self, output_gradients: Tensors) -> Tensors:
        """Returns the gradients of the inputs and weights that have one, on the CPU."""
        phases = len(self.program.schedule) - len(self.program.stages)
        with self._runner.one_pass("backward", phases, is_last=True):
            return interruptible(self._backward, output_gradients)

    def _forward(self, inputs: Tensors, outputs: Outputs) -> Tensors:
        program, totals = self.program, dict[int, torch.Tensor]()
        for stage, computed in enumerate(program.stages):
            jobs = self._later_jobs(stage, encode(totals)) if stage else self._first_jobs(inputs)
            for tile, reply, values, _ in self._runner.run(stage, jobs):
                for value, part in values.items():
                    if value in program.barriers:
                        self._partials[value][tile] = part
                        continue
                    node, region = program.graph[value], program.layout(tile).owned[value]
                    outputs.put(value, node, region, part)
                    self.report._tiles.append(TileDone(reply.worker_name, region, node.shape))
            barriers = (value for value in computed if value in program.barriers)
            totals = {value: combine(program, value, self._partials[value]) for value in barriers}
            for value in totals.keys() & program.outputs:
                node = program.graph[value]
                outputs.put(value, node, whole(node.shape), totals[value])
        return outputs.tensors

    def _first_jobs(self, inputs: Tensors) -> Iterator[Submission]:
        """Yields each tile's job for the first stage, with its part of the inputs and its halo."""
        for tile in self.program.tiles:
            cut = partial(
                _cut_inputs, self.program, self._wire, self._lineage.compression, inputs, tile
            )
            # Only the tiles of a channel split are given the same, which Redis then holds once.
            blob = cut().unhashed() if self._lineage.shares_weights else cut()
            self._lineage.record(tile, 0, blob)
            submission = self._lineage.tile_job(tile, 0)
            # The master has the inputs already, and need not also keep them cut into tiles.
            self._lineage.record(tile, 0, LazyBlob(blob.ref, cut))
            yield submission

    def _later_jobs(self, stage: int, totals: Blob) -> Iterator[Submission]:
        """Yields each tile's job for a later stage, with the totals of the stage before."""
        for tile in self.program.tiles:
            self._lineage.record(tile, stage, totals)
            yield self._lineage.tile_job(tile, stage)

    def _backward(self, output_gradients: Tensors) -> Tensors:
        program = self.program
        reducer = GradientReducer(self._context, self._lineage, self._runner.follow_up_seconds)
        # The gradients of the inputs and of the totals. Every tile adds its share to them.
        sums = {
            v: g.to("cpu", copy=True) for v, g in output_gradients.items() if v in program.barriers
        }
        for phase in range(len(program.stages), len(program.schedule)):
            computed = program.stages[program.schedule[phase]]
            of_outputs = {v: output_gradients[v] for v in computed if v in output_gradients}
            barriers = [value for value in computed if value in program.barriers and value in sums]
            of_partials = {
                v: uncombine(program, v, self._partials[v], sums.pop(v)) for v in barriers
            }
            reducer.collect_if_large()
            jobs = self._backward_jobs(phase, of_outputs, of_partials, reducer)
            for tile, reply, shares, weight_gradients in self._runner.run(
                phase, jobs, reducer.take_arrived
            ):
                reducer.note((phase, tile), reply, weight_gradients)
                for value, share in shares.items():
                    if value not in sums:
                        sums[value] = allocate(program.graph[value], share).zero_()
                    sums[value][slices(program.layout(tile).held[value])].add_(share)
        with self.report._trace.span("gather weight gradients"):
            return sums | reducer.gather()

    def _backward_jobs(
        self,
        phase: int,
        of_outputs: Tensors,
        of_partials: dict[int, dict[Tile, torch.Tensor]],
        reducer: GradientReducer,
    ) -> Iterator[Submission]:
        """Yields each tile's job for a backward phase, with the gradients of what it computed."""
        for tile in self.program.tiles:
            owned = self.program.layout(tile).owned
            given = {v: by_tile[tile] for v, by_tile in of_partials.items() if tile in by_tile}
            for value, gradient in of_outputs.items():
                if value in owned and value not in self.program.barriers:
                    given[value] = narrowed(gradient[slices(owned[value])], self._wire)
            self._lineage.record(tile, phase, encode(given, self._lineage.compression).unhashed())
            yield reducer.tile_job(tile, phase)


def _cut_inputs(
    program: Program, wire: torch.dtype | None, level: Compression, inputs: Tensors, tile: Tile
) -> Blob:
    held = program.layout(tile).held
    parts = {v: narrowed(x[slices(held[v])], wire) for v, x in inputs.items() if v in held}
    return encode(parts, level)
