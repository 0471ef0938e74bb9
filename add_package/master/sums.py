"""Weight gradients, which add up on the workers before they travel.

A worker's sum names its terms: the steps of tiles that went into it. A sum that overlaps an
accepted one is rejected whole, and terms that are missing in the end are computed again. So each
counts exactly once, whichever workers die or wake up late.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from add_package.broker.jobs import Hold, Result
from add_package.errors import OutOfMemory
from add_package.master.context import Context
from add_package.master.dispatch import Dispatch
from add_package.master.lineage import Lineage
from add_package.tiling.execute import Tensors
from add_package.tiling.program import Tile
from add_package.tiling.regions import slices
from add_package.wire.tensors import decode


class WeightGradients:
    def __init__(self, context: Context, lineage: Lineage) -> None:
        self._context, self._lineage = context, lineage
        program = lineage.program
        self._wanted = any(program.graph[value].grad for value in program.weights)
        self._name = Hold()
        # The terms that no accepted sum has yet, each with the worker that computed it.
        self._missing: dict[tuple[int, Tile], str] = {}
        self._accepted: set[tuple[int, Tile]] = set()
        self._gradients: Tensors = {}

    def job(self, tile: Tile, step: int) -> dict[str, Any]:
        lineage = self._lineage
        if not self._wanted:
            return lineage.job(tile, step)
        if not self._context.planner.speeds.is_own_cluster:
            return lineage.job(tile, step, Hold(), [step], send_sum=True)
        # Where a sum would have only this tile in it, it leaves at once and saves a round trip.
        alone = lineage.is_one_each or not lineage.shares_weights
        is_last = step == len(lineage.program.steps) - 1
        return lineage.job(tile, step, self._name, [step], send_sum=alone and is_last)

    def note(self, tile: Tile, step: int, result: Result, gradients: Tensors) -> None:
        if self._wanted and (step, tile) not in self._accepted:
            self._missing[step, tile] = result.worker_id
        self._accept(result, gradients)

    def gather(self) -> Tensors:
        bundles = self._lineage.bundles
        sums = {(worker, bundles[tile].manifest.ref) for (_, tile), worker in self._missing.items()}
        self._run(
            {"kind": "collect", "body": {"sum": self._name.digest, "weights": ref}, "pin": worker}
            for worker, ref in sums
        )
        while self._missing:
            steps = defaultdict(list)
            for step, tile in self._missing:
                steps[tile].append(step)
            self._context.report.retries += len(steps)
            self._run(
                self._lineage.job(t, max(s), Hold(), s, send_sum=True) for t, s in steps.items()
            )
        graph = self._lineage.program.graph
        return {value: total.to(graph[value].dtype) for value, total in self._gradients.items()}

    def _run(self, jobs: Iterable[dict[str, Any]]) -> None:
        def accept(_: None, result: Result) -> None:
            assert result.payload
            if "free_memory" in result.body:
                raise OutOfMemory(f"{result.worker_name} has no memory to redo a tile. Try again.")
            self._accept(result, decode(result.payload)["weights"])

        dispatch = Dispatch(self._context.transport, self._context.report, accept)
        dispatch.run((None, job) for job in jobs)

    def _accept(self, result: Result, gradients: Tensors) -> None:
        terms = result.body["terms"]
        if not terms or not self._accepted.isdisjoint(terms):
            return
        self._accepted.update(terms)
        for term in terms:
            self._missing.pop(term, None)
        regions = self._lineage.bundles[terms[0][1]].regions
        for value, gradient in gradients.items():
            shape = self._lineage.program.graph[value].shape
            if value not in self._gradients and gradient.shape == shape:
                self._gradients[value] = gradient
                continue
            if value not in self._gradients:
                self._gradients[value] = gradient.new_zeros(shape)
            self._gradients[value][slices(regions[value])].add_(gradient)
