"""Computes a pending graph: has it planned, and runs its segments in order."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch

from add_package import torch_compat
from add_package.execution.autograd import RemoteSegment, run_here, run_here_leanly
from add_package.execution.context import Context
from add_package.execution.passes import Passes
from add_package.execution.stage_runner import TileTooLarge
from add_package.planning.plan import Placement, Plan
from add_package.recording.checkpointing import hidden_from_hooks
from add_package.recording.pending_graph import Leaf, PendingGraph
from add_package.tiling import cost
from add_package.tiling.axes import Split
from add_package.tiling.execute import Tensors
from add_package.tiling.graph import Shape
from add_package.tiling.partition import Request, Segment
from add_package.tiling.rules.convolution import CONVOLUTIONS
from add_package.tiling.rules.normalization import update_running_stats
from add_package.torch_compat import memory


def request_for(context: Context, pending: PendingGraph, held: set[int]) -> Request:
    options = context.options
    return Request(
        graph=tuple(pending.graph),
        wanted=frozenset({*held, *pending.updates}),
        kept=frozenset(held),
        views=frozenset(_views(pending, held)),
        split=None if options.split == "auto" else cast(Split, options.split),
        tile=options.tile,
        norm_group=options.norm_group,
    )


def device_of(pending: PendingGraph) -> torch.device:
    return pending.devices[len(pending.graph) - 1]


class Evaluation(Context):
    def evaluate(self, pending: PendingGraph, held: set[int]) -> Tensors:
        return _evaluate(self, pending, held)


def _evaluate(context: Context, pending: PendingGraph, held: set[int]) -> Tensors:
    """The values that user code holds, as plain PyTorch would have made them."""
    request = request_for(context, pending, held)
    bases = {pending.bases[value] for value in held if value in pending.bases}
    context.report._trace.name_gap("record")
    with context.report._trace.span("plan"):
        plan = context.planner.choose(request, device := device_of(pending))
    context.plans.append(plan)
    plan.calibration.calls += 1
    started = time.perf_counter()
    # Without its tensors: this lives as long as autograd's graph does.
    facts = PendingGraph(cast(Any, None), [], {}, pending.devices, pending.names, pending.strides)
    facts.guards = pending.guards
    runner = _Runner(context, facts, request, plan, held | request.views | bases)
    with _own_autograd(any(node.grad for node in pending.graph)):
        known = runner.run(plan.placements, dict(pending.leaves), request.wanted, pending.on_value)
    if plan.refused and device.type == "cpu":
        effort = sum(
            cost.effort(s.segment.program, cost.CPU_PLAIN).forward for s in plan.placements
        )
        expected = effort / context.planner.profiler.master_flops(device, torch.get_num_threads())
        plan.calibration.local.append((time.perf_counter() - started) / expected)
    note_where(context, pending, plan.placements)
    with torch.no_grad():
        for value, update in pending.updates.items():
            update_running_stats(update.stats, known[value], update.mean, update.var)
    return {value: known[value] for value in held}


def note_where(context: Context, pending: PendingGraph, placements: Sequence[Placement]) -> None:
    for segment in (placement.segment for placement in placements):
        graph = segment.program.graph
        for value, node in enumerate(graph):
            if node.op in CONVOLUTIONS:
                context.report._flops[segment.split is not None] += cost.flops(graph, value)
            if segment.reason and not node.is_leaf:
                name = pending.names[segment.origins[value]]
                context.report.on_master.setdefault(name, segment.reason)


def smaller_placements(
    context: Context, request: Request, segment: Segment, device: torch.device
) -> list[Placement]:
    """A segment's own graph planned again, after its workers have shown to have less memory."""
    program = segment.program
    outputs, nothing = frozenset(program.outputs), frozenset[int]()
    own = request._replace(
        graph=program.graph, wanted=outputs, kept=nothing, views=nothing, all_remote=True
    )
    return [
        placement._replace(
            segment=replace(
                placement.segment, origins=[segment.origins[v] for v in placement.segment.origins]
            )
        )
        for placement in context.planner.choose(own, device).placements
    ]


def _views(pending: PendingGraph, held: set[int]) -> set[int]:
    """The held views, and the nodes between each and the value whose memory it shares."""
    views = set()
    for value in held & pending.bases.keys():
        base = pending.bases[value]
        while value != base:
            views.add(value)
            value = pending.graph[value].args[0]
    return views


@contextlib.contextmanager
def _own_autograd(needs_grad: bool) -> Any:
    """The modes that count are those of each op, not those of the call that needs the value."""
    with contextlib.ExitStack() as modes:
        if needs_grad:
            modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.set_grad_enabled(needs_grad))
        modes.enter_context(hidden_from_hooks())
        yield


@dataclass(frozen=True)
class _Runner:
    context: Context
    pending: PendingGraph
    request: Request
    plan: Plan
    # The values whose memory user code can reach.
    exposed: set[int]

    def run(
        self,
        placements: Sequence[Placement],
        known: dict[int, Leaf],
        wanted: frozenset[int],
        on_value: Callable[[int, torch.Tensor], torch.Tensor] = lambda _, x: x,
    ) -> Tensors:
        uses = Counter(s.segment.origins[v] for s in placements for v in s.segment.program.inputs)
        for placement in placements:
            program, origins = placement.segment.program, placement.segment.origins
            leaves = {value: known[origins[value]] for value in (*program.inputs, *program.weights)}
            found = self._run(placement, leaves)
            known |= {origins[v]: Leaf(on_value(origins[v], found.pop(v))) for v in list(found)}
            for value in (origins[index] for index in program.inputs):
                uses[value] -= 1
                if not uses[value] and value not in wanted:
                    del known[value]
        return {value: known[value].tensor for value in wanted}

    def _run(self, placement: Placement, leaves: dict[int, Leaf]) -> Tensors:
        pending, views = self.pending, self.request.views
        program, origins = placement.segment.program, placement.segment.origins
        own_memory = self.exposed - views
        strides = {
            v: pending.strides[origins[v]] for v in program.outputs if origins[v] in own_memory
        }
        are_views = origins[program.outputs[0]] in views
        if program.has_backward and not are_views:
            # The user may change these in place before the backward pass.
            leaves |= {
                v: Leaf(leaf.tensor.clone())
                for v, leaf in leaves.items()
                if origins[v] in self.exposed
            }
        if not placement.forecast:
            is_lean = self.context.is_checkpointed and program.has_backward and not are_views
            with self.context.report._trace.span("on the master"):
                outputs = (run_here_leanly if is_lean else run_here)(program, leaves)
            return outputs if are_views else _in_own_memory(outputs, strides, leaves)

        guards = {v: pending.guards.get(origin, []) for v, origin in enumerate(origins)}
        devices = {value: pending.devices[origins[value]] for value in program.outputs}
        is_main = placement is max(self.plan.placements, key=lambda other: other.seconds)
        snapshots = {value: leaf.snapshot for value, leaf in leaves.items() if leaf.snapshot}
        passes = Passes(
            self.context, placement, snapshots, self.plan.calibration if is_main else None
        )
        in_smaller_tiles = partial(self._in_smaller_tiles, placement.segment)
        with contextlib.suppress(TileTooLarge):
            return RemoteSegment(passes, leaves, guards, in_smaller_tiles).run(strides, devices)
        return in_smaller_tiles(leaves)

    def _in_smaller_tiles(self, segment: Segment, leaves: dict[int, Leaf]) -> Tensors:
        origins, outputs = segment.origins, segment.program.outputs
        placements = smaller_placements(self.context, self.request, segment, torch.device("cpu"))
        known = {origins[value]: leaf for value, leaf in leaves.items()}
        found = self.run(placements, known, frozenset(origins[value] for value in outputs))
        return {value: found[origins[value]] for value in outputs}


def _in_own_memory(outputs: Tensors, strides: dict[int, Shape], leaves: dict[int, Leaf]) -> Tensors:
    """Rules are free to return an operand, or another layout. The user must not notice."""
    operands = [leaf.snapshot.tensor if leaf.snapshot else leaf.tensor for leaf in leaves.values()]
    for value, wanted in strides.items():
        tensor = outputs[value]
        others = [*operands, *(other for key, other in outputs.items() if key != value)]
        shared = torch_compat.is_view(tensor) or memory(tensor) in map(memory, others)
        if shared or tensor.stride() != wanted:
            fresh = torch.empty_strided(
                tensor.shape, wanted, dtype=tensor.dtype, device=tensor.device
            )
            outputs[value] = fresh.copy_(tensor)
    return outputs
