"""Reduces the weight gradients of a backward pass. They add up on each worker before they travel.

A worker's sum names its terms: the phases of tiles that went into it. A sum that overlaps an
accepted one is rejected whole, and terms that are missing in the end are computed again. So each
counts exactly once, whichever workers die or wake up late.
"""

from collections import defaultdict
from collections.abc import Iterable

from add_package.broker.submission import KeepAlive, Reply, Submission
from add_package.errors import OutOfMemory
from add_package.execution.context import Context
from add_package.execution.dispatch import Dispatcher
from add_package.execution.lineage import WORTH_A_JOB_BYTES, Lineage
from add_package.execution.messages import CollectJob, NoMemory, Term
from add_package.tiling.execute import Tensors
from add_package.tiling.program import Tile
from add_package.tiling.regions import slices
from add_package.wire.tensors import decode, is_worth_pooling, memory_order, pooled_copy


class GradientReducer:
    """The master's side of the sums of one backward pass."""

    def __init__(self, context: Context, lineage: Lineage, follow_up_seconds: float) -> None:
        self._follow_up_seconds = follow_up_seconds
        self._context, self._lineage, self._program = context, lineage, lineage.program
        self._has_gradients = any(self._program.graph[v].grad for v in self._program.weights)
        self._sum_name = KeepAlive()
        # The terms that no accepted sum has yet, each with the worker that computed it.
        self._missing: dict[Term, str] = {}
        self._accepted: set[Term] = set()
        self._requested: set[Term] = set()
        self._gradients: Tensors = {}
        self._dispatcher = Dispatcher(context.transport, context.report)

    def tile_job(self, tile: Tile, phase: int) -> Submission:
        """Returns the job for a backward phase, which says where its weight gradients go."""
        lineage = self._lineage
        if not self._has_gradients:
            return lineage.tile_job(tile, phase)
        if not self._context.transport.keeps_state:
            return lineage.tile_job(tile, phase, KeepAlive(), [phase], send_sum=True)
        # A sum that has only this tile in it leaves with its last phase, and saves a round trip.
        is_alone = lineage.has_one_tile_per_worker or not lineage.shares_weights
        is_last = phase == len(self._program.schedule) - 1
        return lineage.tile_job(tile, phase, self._sum_name, [phase], is_alone and is_last)

    def note(self, term: Term, reply: Reply, gradients: Tensors) -> None:
        """Notes which worker has computed a term, and takes the sum that came with it, if any."""
        if self._has_gradients and term not in self._accepted:
            self._missing[term] = reply.worker_id
        self._accept(reply.result.terms, gradients)

    def collect_if_large(self) -> None:
        """Has the sums so far travel while the next phase computes, if that is worth a job."""
        program = self._program
        stages = {program.schedule[phase] for phase, _ in self._missing.keys() - self._requested}
        nodes = (program.graph[value] for stage in stages for value in program.stage_weights[stage])
        if sum(node.nbytes for node in nodes if node.grad) >= WORTH_A_JOB_BYTES:
            self._collect()

    def take_arrived(self) -> None:
        """Adds the sums that have come, while the workers compute. In `gather` they would wait."""
        while self._dispatcher.has_answer:
            self._receive()

    def gather(self) -> Tensors:
        """Collects all sums, computes the lost terms again, and returns the gradients."""
        self._collect()
        self._finish([])
        while self._missing:
            phases = defaultdict(list)
            for phase, tile in self._missing:
                phases[tile].append(phase)
            self._context.report.retries += len(phases)
            self._finish(
                self._lineage.tile_job(tile, max(lost), KeepAlive(), lost, send_sum=True)
                for tile, lost in phases.items()
            )
        return {v: total.to(self._program.graph[v].dtype) for v, total in self._gradients.items()}

    def _collect(self) -> None:
        """Asks each worker for the terms that it holds and has not been asked for."""
        terms, weights = self._missing.keys() - self._requested, self._lineage.weights
        self._requested |= terms
        for worker, manifest in {(self._missing[t], weights[t[1]].manifest.ref) for t in terms}:
            job = CollectJob(self._sum_name.digest, manifest)
            self._dispatcher.submit(
                Submission(job, pin=worker, follow_up_seconds=self._follow_up_seconds)
            )

    def _finish(self, more: Iterable[Submission]) -> None:
        """Sends more jobs, and takes the sums of all that are in flight."""
        try:
            for submission in more:
                self._dispatcher.submit(submission)
                while self._dispatcher.is_full:
                    self._receive()
            while self._dispatcher:
                self._receive()
        finally:
            self._dispatcher.cancel()

    def _receive(self) -> None:
        for _, reply, _ in self._dispatcher.receive():
            if isinstance(reply.result, NoMemory):
                raise OutOfMemory(f"{reply.worker_name} has no memory to redo a tile. Try again.")
            assert reply.payload
            self._accept(reply.result.terms, decode(reply.payload)[1])

    def _accept(self, terms: list[Term], gradients: Tensors) -> None:
        """Adds a worker's sum, unless one of its terms has been counted already."""
        if not terms or not self._accepted.isdisjoint(terms):
            return
        self._accepted.update(terms)
        for term in terms:
            self._missing.pop(term, None)
        regions = self._lineage.weights[terms[0][1]].regions
        for value, gradient in gradients.items():
            shape = self._program.graph[value].shape
            if value not in self._gradients and gradient.shape == shape:
                self._gradients[value] = gradient
                continue
            if value not in self._gradients:
                self._gradients[value] = gradient.new_zeros(shape)
            self._gradients[value][slices(regions[value])].add_(gradient)
        self._lay_out({phase for phase, _ in terms})

    def _lay_out(self, phases: set[int]) -> None:
        """Gives the finished gradients of these phases the layouts of their weights.

        Autograd would do that after the last phase, with fresh pages, while all workers wait.
        """
        program = self._program
        for phase in phases:
            if all((phase, tile) in self._accepted for tile in program.tiles):
                for value in (
                    self._gradients.keys() & program.stage_weights[program.schedule[phase]]
                ):
                    total, order = self._gradients[value], self._lineage.weight_order(value)
                    if is_worth_pooling(total) and memory_order(total) != order:
                        self._gradients[value] = pooled_copy(total, order)
