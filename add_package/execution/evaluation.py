"""Evaluates a pending graph: has it planned and computed, and reports where each op ran."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import cast

import torch

from add_package.execution.context import Context
from add_package.execution.graph_runner import GraphRunner
from add_package.planning.plan import Placement
from add_package.recording.checkpointing import hidden_from_hooks
from add_package.recording.pending_graph import PendingGraph
from add_package.tiling import cost
from add_package.tiling.axes import Split
from add_package.tiling.execute import Tensors
from add_package.tiling.partition import Request
from add_package.tiling.rules.convolution import CONVOLUTIONS
from add_package.tiling.rules.normalization import update_running_stats


class Evaluation(Context):
    """A distributed call whose graphs are computed, as those of `distribute` are."""

    def evaluate(self, pending: PendingGraph, held: set[int]) -> Tensors:
        """Returns the values that the user's code holds, as plain PyTorch would have made them."""
        request, device = request_for(self, pending, held), device_of(pending)
        self.report._trace.span_since_last("record")
        with self.report._trace.span("plan"):
            plan = self.planner.choose(request, device, inputs_of(pending))
        self.plans.append(plan)
        plan.calibration.calls += 1
        with _own_autograd(any(node.grad for node in pending.graph)):
            runner = GraphRunner(self, pending, request, plan)
            known = runner.run(plan.placements, dict(pending.leaves), request.wanted, pending)
        note_where(self, pending, plan.placements)
        with torch.no_grad():
            for value, update in pending.updates.items():
                update_running_stats(update.stats, known[value], update.mean, update.var)
        return {value: known[value] for value in held}


def request_for(context: Context, pending: PendingGraph, held: set[int]) -> Request:
    """Returns what the planner needs to know of a graph and of the user's options."""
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


def inputs_of(pending: PendingGraph) -> list[torch.Tensor]:
    """Returns the tensors of a graph's leaves that are no weights."""
    return [leaf.tensor for leaf in pending.leaves.values() if not leaf.snapshot]


def device_of(pending: PendingGraph) -> torch.device:
    """Returns the device on which the master would compute a graph: that of its last op."""
    return pending.devices[len(pending.graph) - 1]


def note_where(context: Context, pending: PendingGraph, placements: Sequence[Placement]) -> None:
    """Enters in the report the convolutions' FLOPs, and why each op on the master stayed there."""
    for segment in (placement.segment for placement in placements):
        graph = segment.program.graph
        for value, node in enumerate(graph):
            if node.op in CONVOLUTIONS:
                context.report._flops[segment.split is not None] += cost.flops(graph, value)
            if segment.reason and not node.is_leaf:
                name = pending.names[segment.origins[value]]
                context.report.on_master.setdefault(name, segment.reason)


def _views(pending: PendingGraph, held: set[int]) -> set[int]:
    """Returns the held views, and the nodes between each and the value whose memory it shares."""
    views = set()
    for value in held & pending.bases.keys():
        base = pending.bases[value]
        while value != base:
            views.add(value)
            value = pending.graph[value].args[0]
    return views


@contextlib.contextmanager
def _own_autograd(needs_grad: bool) -> Iterator[None]:
    """Sets the grad mode that the ops were recorded in, whichever their value is needed in."""
    with contextlib.ExitStack() as modes:
        if needs_grad:
            modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.set_grad_enabled(needs_grad))
        modes.enter_context(hidden_from_hooks())
        yield
