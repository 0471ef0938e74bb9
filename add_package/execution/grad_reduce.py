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
from add_package.execution.context import Context
from add_package.execution.dispatch import Dispatch
from add_package.execution.lineage import WORTH_A_JOB_BYTES, Lineage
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
        self._asked: set[tuple[int, Tile]] = set()
        self._gradients: Tensors = {}
        self._dispatch = Dispatch(context.transport, context.report, self._receive)

    def job(self, tile: Tile, step: int) -> dict[str, Any]:
        lineage = self._lineage
        if not self._wanted:
            return lineage.job(tile, step)
        if not self._context.planner.profiler.workers_keep_state:
            return lineage.job(tile, step, Hold(), [step], send_sum=True)
        # Where a sum would have only this tile in it, it leaves at once and saves a round trip.
        alone = lineage.is_one_each or not lineage.shares_weights
        is_last = step == len(lineage.program.schedule) - 1
        return lineage.job(tile, step, self._name, [step], send_sum=alone and is_last)

    def note(self, tile: Tile, step: int, result: Result, gradients: Tensors) -> None:
        if self._wanted and (step, tile) not in self._accepted:
            self._missing[step, tile] = result.worker_id
        self._accept(result, gradients)

    def collect_early(self) -> None:
        """Has the sums so far travel while the next step computes, if they are large."""
        program = self._lineage.program
        stages = {program.schedule[step] for step, _ in self._missing.keys() - self._asked}
        nodes = (program.graph[value] for stage in stages for value in program.stage_weights[stage])
        if sum(node.nbytes for node in nodes if node.grad) >= WORTH_A_JOB_BYTES:
            self._collect()

    def _collect(self) -> None:
        bundles, host_cache = self._lineage.bundles, self._context.transport.host_cache
        terms = self._missing.keys() - self._asked
        self._asked |= terms
        for worker, ref in {(self._missing[term], bundles[term[1]].manifest.ref) for term in terms}:
            body = {"sum": self._name.digest, "weights": ref, "host_cache": host_cache}
            self._dispatch.start(None, {"kind": "collect", "body": body, "pin": worker})

    def gather(self) -> Tensors:
        self._collect()
        self._run([])
        while self._missing:
            steps = defaultdict(list)
            for step, tile in self._missing:
                steps[tile].append(step)
            self._context.report.retries += len(steps)
            self._run(
                self._lineage.job(t, max(s), Hold(), s, send_sum=True) for t, s in steps.items()
            )
        del self._dispatch  # It refers back to us, and would keep the gradients until a collection.
        graph = self._lineage.program.graph
        return {value: total.to(graph[value].dtype) for value, total in self._gradients.items()}

    def _run(self, jobs: Iterable[dict[str, Any]]) -> None:
        self._dispatch.run((None, job) for job in jobs)

    def _receive(self, _: None, result: Result) -> None:
        assert result.payload
        if "free_memory" in result.body:
            raise OutOfMemory(f"{result.worker_name} has no memory to redo a tile. Try again.")
        self._accept(result, decode(result.payload)["weights"])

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
