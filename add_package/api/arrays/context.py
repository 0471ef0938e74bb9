"""Computes the graphs of an `infer_into` call, and keeps large values out of the master's memory.

The model is called on a deferred tensor that stands for the source. Each tile is then read from
the source only when its job is sent, and written to its place as soon as its result arrives.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from add_package import torch_compat
from add_package.api.arrays.rehearsal import Rehearsal, as_recorded
from add_package.api.arrays.views import Intermediate, OutView, Tee, is_small
from add_package.errors import BadOption, Error
from add_package.execution.context import Context
from add_package.execution.evaluation import device_of, note_where, request_for
from add_package.execution.exchange.band_passes import passes_for
from add_package.execution.feedback import TileTooLarge
from add_package.execution.graph_runner import smaller_placements
from add_package.planning.plan import Placement, Plan
from add_package.recording.deferred import is_pending, promise_of
from add_package.recording.pending_graph import PendingGraph
from add_package.recording.scope import active_recorder
from add_package.tiling.graph import INPUT, Node
from add_package.tiling.partition import Request
from add_package.tiling.regions import slices, whole


class OutOfCoreContext(Context):
    """A call whose large values stay in arrays outside the master's memory."""

    def __init__(self, rehearsal: Rehearsal | None, **context: Any) -> None:
        """With a `rehearsal`, nothing is computed until the model has returned."""
        super().__init__(**context)
        self._rehearsal = rehearsal
        # The copies that stand for views of one another, each with its version when it was made.
        self._aliases: list[tuple[torch.Tensor, int]] = []
        # Where the model's results go: those that are pending, by value, and the others.
        self._outs: dict[int, list[OutView]] = defaultdict(list)
        self._computed: list[tuple[torch.Tensor, OutView]] = []
        self._device = torch.device("cpu")
        self._has_returned = False

    def send(self, result: torch.Tensor, out: OutView) -> None:
        """Notes that a result of the model goes to `out`, once `finish` is called."""
        if not is_pending(result):
            self._computed.append((result, out))
            return
        if promise_of(result).graph[promise_of(result).value].is_leaf:
            result = result.clone()  # Only the result of an op is written.
        self._outs[promise_of(result).value].append(out)
        self._device = result.device

    def finish(self) -> None:
        """Computes and writes the results. The caller must no longer refer to the model's.

        Any small value that somebody still refers to is computed too, and kept in memory.
        """
        recorder, self._has_returned = active_recorder(), True
        with recorder.standing_by():
            self._check_aliases()
        if self._outs:
            # The recorder drops a graph of which nothing is held.
            _held = recorder.placeholder(
                Node(INPUT, (), (), (), torch.bool, False), self._device, None
            )
            recorder.flush()
        with recorder.standing_by():
            for result, out in self._computed:
                out[slices(whole(result.shape))] = result.cpu()

    def evaluate(self, pending: PendingGraph, held: set[int]) -> dict[int, Any]:
        """Returns the small values as tensors, and the large ones as arrays for later runs."""
        graph = pending.graph
        if pending.updates:
            raise BadOption("The model's BatchNorm is in training mode. Call model.eval() first.")
        if self._rehearsal and not self._has_returned:
            return self._rehearsal.values(pending, held)
        bases = Counter(pending.bases.get(value, value) for value in held)
        aliases = {v for v in held if bases[pending.bases.get(v, v)] > 1 and not self._has_returned}
        if not all(is_small(graph[value]) for value in aliases):
            raise Error("The op above has no rule, and large views are held across it.")
        self._check_aliases()
        small = {value for value in held if is_small(graph[value])}
        known: dict[int, Any] = {value: leaf.tensor for value, leaf in pending.leaves.items()}
        known |= pending.placeholders
        # Once the model has returned, no later op can read a large value.
        kept = small if self._has_returned else held
        self._compute(pending, kept, known)
        self._outs.clear()

        values: dict[int, Any] = {value: known.get(value) for value in held}
        for value in (value for value in small if values[value] is not None):
            everything = slices(whole(graph[value].shape))
            values[value] = as_recorded(pending, value, known[value][everything])
        # These are detached, because the tensors are about to trade places with deferred ones.
        self._aliases += [(x := values[v].detach(), torch_compat.version(x)) for v in aliases]
        return values

    def _check_aliases(self) -> None:
        """Raises if one of the copies that stand for views has changed, and the others have not."""
        if any(torch_compat.version(tensor) != version for tensor, version in self._aliases):
            raise Error(
                "The model changes a view in place after an op that has no rule. Avoid that."
            )

    def _compute(self, pending: PendingGraph, kept: set[int], known: dict[int, Any]) -> None:
        """Writes the model's results, if it has returned, and adds the `kept` values to `known`."""
        wanted = {value for value in (*kept, *self._outs) if not pending.graph[value].is_leaf}
        if not wanted:
            return
        request = request_for(self, pending, wanted)._replace(views=frozenset(), all_remote=True)
        self.report._trace.span_since_last("record")
        with self.report._trace.span("plan"):
            plan = self.planner.choose(request, device_of(pending))
        self.plans.append(plan)
        plan.calibration.calls += 1
        self._run_segments(pending, request, plan.placements, kept, known, plan)
        note_where(self, pending, plan.placements)

    def _run_segments(
        self,
        pending: PendingGraph,
        request: Request,
        placements: Sequence[Placement],
        kept: set[int],
        known: dict[int, Any],
        plan: Plan | None = None,
    ) -> None:
        """Runs the segments in order. `known` holds each value until its last use, or if `kept`."""
        uses = Counter(p.segment.origins[v] for p in placements for v in p.segment.program.inputs)
        longest = max(placements, key=lambda placement: placement.seconds)
        for placement in placements:
            program, origins = placement.segment.program, placement.segment.origins
            inputs = {value: known[origins[value]] for value in program.inputs}
            uses.subtract(origins[value] for value in program.inputs)
            needed = kept | set(+uses)
            outputs: dict[int, Any] = {
                value: self._destination(pending, origins[value], needed, known)
                for value in program.outputs
            }
            leaves = {value: pending.leaves[origins[value]] for value in program.weights}
            weights = {value: leaf.snapshot for value, leaf in leaves.items() if leaf.snapshot}
            corrected = plan if placement is longest else None
            try:
                passes_for(self, placement, weights, corrected).forward(inputs, {}, outputs)
            except TileTooLarge:
                smaller = smaller_placements(self, request, placement.segment, torch.device("cpu"))
                self._run_segments(pending, request, smaller, needed, known)
            for value in {origins[value] for value in program.inputs} - needed:
                known.pop(value, None)

    def _destination(
        self, pending: PendingGraph, value: int, needed: set[int], known: dict[int, Any]
    ) -> Tee:
        """Returns where a run's output goes. Later runs never read `out`, which may round it."""
        if value in needed and value not in known:
            known[value] = Intermediate(pending.graph[value])
        return Tee([*self._outs.get(value, ()), *([known[value]] if value in needed else [])])
