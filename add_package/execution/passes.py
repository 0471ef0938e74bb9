"""A segment's forward and backward pass over the workers, one stage of all its tiles at a time."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from add_package.broker.jobs import Result
from add_package.execution.context import Context
from add_package.execution.grad_reduce import WeightGradients
from add_package.execution.lineage import Lineage
from add_package.execution.stage_runner import StageRunner
from add_package.interrupts import interruptible
from add_package.planning.plan import Calibration, Placement
from add_package.recording.snapshots import Snapshot
from add_package.reporting.last_run import TileDone
from add_package.tiling.execute import Tensors
from add_package.tiling.graph import Node, Shape
from add_package.tiling.program import Program, Tile
from add_package.tiling.regions import slices, volume, whole
from add_package.tiling.rule import RULES, Reduction
from add_package.wire.blob import Blob, Recipe
from add_package.wire.tensors import encode, memory_order, narrowed


class Passes:
    """All results are on the CPU. The inputs must not change while this object lives."""

    def __init__(
        self,
        context: Context,
        step: Placement,
        weights: dict[int, Snapshot],
        calibration: Calibration | None = None,
    ) -> None:
        self.report, self.program = context.report, step.segment.program
        self._wire, self._context = context.options.wire, context
        self._lineage = Lineage(context, step, weights)
        self._stepper = StageRunner(context, step, self._lineage, calibration)
        self._partials: dict[int, dict[Tile, torch.Tensor]] = defaultdict(dict)

    def forward(
        self, inputs: Tensors, strides: dict[int, Shape], into: Tensors | None = None
    ) -> Tensors:
        """An output that is not `into` something, and has no `strides`, gets its tiles' layout."""
        program = self.program
        with self._stepper.one_pass(
            "forward", len(program.stages), is_last=not program.has_backward
        ):
            return interruptible(self._forward, inputs, strides, into or {})

    def backward(self, output_gradients: Tensors) -> Tensors:
        """The gradients of the inputs and weights that have one."""
        steps = len(self.program.schedule) - len(self.program.stages)
        with self._stepper.one_pass("backward", steps, is_last=True):
            return interruptible(self._backward, output_gradients)

    def _forward(self, inputs: Tensors, strides: dict[int, Shape], outputs: Tensors) -> Tensors:
        program, totals = self.program, dict[int, torch.Tensor]()

        def place(value: int, like: torch.Tensor) -> torch.Tensor:
            if value not in outputs:
                outputs[value] = _allocate(program.graph[value], strides.get(value), like)
            return outputs[value]

        def accept(tile: Tile, result: Result, payload: dict[str, Tensors]) -> None:
            for value, tensor in payload["values"].items():
                if value in program.barriers:
                    self._partials[value][tile] = tensor
                else:
                    region = program.layout(tile).owned[value]
                    place(value, tensor)[slices(region)] = tensor.to(program.graph[value].dtype)
                    done = TileDone(result.worker_name, region, program.graph[value].shape)
                    self.report._tiles.append(done)

        for stage, values in enumerate(program.stages):
            if stage == 0:
                given: Callable[[Tile], Blob] = partial(_cut_inputs, program, self._wire, inputs)
            else:
                given = dict.fromkeys(program.tiles, encode(totals)).__getitem__
            self._step(stage, given, self._lineage.job, accept)
            totals = {
                v: self._combine(v, self._partials[v]) for v in values if v in program.barriers
            }
            for value in totals.keys() & program.outputs:
                region = whole(program.graph[value].shape)
                place(value, totals[value])[slices(region)] = totals[value]
        return outputs

    def _backward(self, output_gradients: Tensors) -> Tensors:
        program = self.program
        weights = WeightGradients(self._context, self._lineage)
        # Of the inputs and of the totals, to which every tile adds its share.
        sums = {
            v: g.to("cpu", copy=True) for v, g in output_gradients.items() if v in program.barriers
        }

        def accept(step: int, tile: Tile, result: Result, payload: dict[str, Tensors]) -> None:
            weights.note(tile, step, result, payload["weights"])
            for value, share in payload["values"].items():
                if value not in sums:
                    sums[value] = _allocate(program.graph[value], None, share).zero_()
                sums[value][slices(program.layout(tile).held[value])].add_(share)

        for step in range(len(program.stages), len(program.schedule)):
            values = program.stages[program.schedule[step]]
            of_outputs = {v: output_gradients[v] for v in values if v in output_gradients}
            of_partials = {
                v: self._uncombine(v, sums.pop(v))
                for v in values
                if v in program.barriers and v in sums
            }
            given = partial(self._cut_gradients, of_outputs, of_partials)
            weights.collect_early()
            self._step(step, given, weights.job, partial(accept, step))
        with self.report._trace.span("gather weight gradients"):
            return sums | weights.gather()

    def _step(
        self,
        step: int,
        given: Callable[[Tile], Blob],
        job: Callable[[Tile, int], dict[str, Any]],
        accept: Callable[[Tile, Result, dict[str, Tensors]], None],
    ) -> None:
        def order(tile: Tile) -> dict[str, Any]:
            blob = given(tile)
            # The inputs are the master's already: it need not also keep them cut into tiles.
            self._lineage.record(
                tile, step, Recipe(blob.ref, partial(given, tile)) if step == 0 else blob
            )
            return job(tile, step) | {"inputs": [blob]}

        self._stepper.run(step, order, accept)

    def _cut_gradients(
        self, of_outputs: Tensors, of_partials: dict[int, dict[Tile, torch.Tensor]], tile: Tile
    ) -> Blob:
        owned = self.program.layout(tile).owned
        given = {value: by_tile[tile] for value, by_tile in of_partials.items() if tile in by_tile}
        for value, gradient in of_outputs.items():
            if value in owned and value not in self.program.barriers:
                given[value] = narrowed(gradient[slices(owned[value])], self._wire)
        return encode(given)

    def _combine(self, barrier: int, partials: dict[Tile, torch.Tensor]) -> torch.Tensor:
        program = self.program
        node, tiles = program.graph[barrier], sorted(partials)
        rule, elements = RULES[node.op], math.prod(program.graph[node.args[0]].shape)
        assert isinstance(rule, Reduction)
        stacked = torch.stack([partials[tile] for tile in tiles])
        shares = [volume(program.layout(tile).owned[barrier]) / elements for tile in tiles]
        weights = torch.tensor(shares, dtype=torch.float64, device="cpu")
        return rule.combine(node, stacked, weights.view(-1, *[1] * len(node.shape)))

    def _uncombine(self, barrier: int, gradient: torch.Tensor) -> dict[Tile, torch.Tensor]:
        """From the gradient of a total, that of each tile's partial."""
        leaves = {tile: p.detach().requires_grad_() for tile, p in self._partials[barrier].items()}
        with torch.enable_grad():
            total = self._combine(barrier, leaves)
        return dict(
            zip(leaves, torch.autograd.grad(total, list(leaves.values()), gradient), strict=True)
        )


def _cut_inputs(program: Program, wire: torch.dtype | None, inputs: Tensors, tile: Tile) -> Blob:
    held = program.layout(tile).held
    return encode({v: narrowed(x[slices(held[v])], wire) for v, x in inputs.items() if v in held})


def _allocate(node: Node, strides: Shape | None, like: torch.Tensor) -> torch.Tensor:
    if strides is None:
        return torch.empty_permuted(node.shape, memory_order(like), dtype=node.dtype, device="cpu")
    return torch.empty_strided(node.shape, strides, dtype=node.dtype, device="cpu")
