"""Runs the segments of a plan in order, each on the master or on the workers."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from add_package import torch_compat
from add_package.execution.autograd import RemoteSegment, run_checkpointed, run_on_master
from add_package.execution.context import Context
from add_package.execution.exchange.band_passes import passes_for
from add_package.execution.feedback import TileTooLarge
from add_package.execution.master_timer import MasterTimer
from add_package.planning.plan import Placement, Plan
from add_package.recording.pending_graph import Leaf, PendingGraph
from add_package.tiling.execute import Tensors
from add_package.tiling.graph import Shape
from add_package.tiling.partition import Request, Segment
from add_package.torch_compat import memory
from add_package.wire.tensors import private_copy


class GraphRunner:
    """Computes one planned graph. It lives as long as autograd's graph does, because backward may
    have to plan a run again, and so it keeps none of the graph's inputs."""

    def __init__(self, context: Context, pending: PendingGraph, request: Request, plan: Plan):
        self._context, self._request, self._plan = context, request, plan
        self._devices, self._strides = pending.devices, pending.strides
        self._guards = pending.guards
        bases = {pending.bases[value] for value in request.kept if value in pending.bases}
        # The values whose memory the user's code can reach.
        self._exposed = request.kept | request.views | bases

    def run(
        self,
        placements: Sequence[Placement],
        known: dict[int, Leaf],
        wanted: frozenset[int],
        pending: PendingGraph | None = None,
    ) -> Tensors:
        """Computes the `wanted` values from the `known` ones, and frees each after its last use.

        The deferred tensors of `pending` are settled as their values come.
        """
        uses = Counter(p.segment.origins[v] for p in placements for v in p.segment.program.inputs)
        for placement in placements:
            program, origins = placement.segment.program, placement.segment.origins
            leaves = {value: known[origins[value]] for value in (*program.inputs, *program.weights)}
            found = self._run_segment(placement, leaves)
            # Nothing else may refer to a tensor while a deferred one takes its place.
            known |= {
                origins[v]: Leaf(
                    pending.set_value(origins[v], found.pop(v)) if pending else found[v]
                )
                for v in list(found)
            }
            for value in (origins[index] for index in program.inputs):
                uses[value] -= 1
                if not uses[value] and value not in wanted:
                    del known[value]
        return {value: known[value].tensor for value in wanted}

    def _run_segment(self, placement: Placement, leaves: dict[int, Leaf]) -> Tensors:
        """Returns the outputs of one segment. Both tables are keyed by its own program's values."""
        context, views = self._context, self._request.views
        program, origins = placement.segment.program, placement.segment.origins
        own_memory = self._exposed - views
        strides = {
            v: self._strides[origins[v]] for v in program.outputs if origins[v] in own_memory
        }
        are_views = origins[program.outputs[0]] in views
        if needs_inputs_later := program.has_backward and not are_views:
            # The user may change these in place before the backward pass.
            exposed = (value for value in leaves if origins[value] in self._exposed)
            leaves |= {value: Leaf(private_copy(leaves[value].tensor)) for value in exposed}
        is_longest = placement is max(self._plan.placements, key=lambda other: other.seconds)
        if not placement.forecast:
            timer = None
            if is_longest and self._plan.refused:
                timer = MasterTimer(self._plan, placement, self._devices[origins[-1]])
            recomputes = context.is_checkpointed and needs_inputs_later
            with context.report._trace.span("on the master"):
                run = run_checkpointed if recomputes else run_on_master
                outputs = run(program, leaves, timer)
            return outputs if are_views else _in_own_memory(outputs, strides, leaves)

        guards = {v: self._guards.get(origin, []) for v, origin in enumerate(origins)}
        devices = {value: self._devices[origins[value]] for value in program.outputs}
        snapshots = {value: leaf.snapshot for value, leaf in leaves.items() if leaf.snapshot}
        passes = passes_for(context, placement, snapshots, self._plan if is_longest else None)
        in_smaller_tiles = partial(self._in_smaller_tiles, placement.segment)
        with contextlib.suppress(TileTooLarge):
            return RemoteSegment(passes, leaves, guards, in_smaller_tiles).run(strides, devices)
        return in_smaller_tiles(leaves)

    def _in_smaller_tiles(self, segment: Segment, leaves: dict[int, Leaf]) -> Tensors:
        """Computes a run again by a new plan, after one of its tiles did not fit."""
        origins, outputs = segment.origins, segment.program.outputs
        device = self._devices[origins[outputs[0]]]
        placements = smaller_placements(self._context, self._request, segment, device)
        known = {origins[value]: leaf for value, leaf in leaves.items()}
        found = self.run(placements, known, frozenset(origins[value] for value in outputs))
        return {value: found[origins[value]] for value in outputs}


def smaller_placements(
    context: Context, request: Request, segment: Segment, device: torch.device
) -> list[Placement]:
    """Plans a run again by itself, after its workers have turned out to have less memory."""
    program = segment.program
    outputs, nothing = frozenset(program.outputs), frozenset[int]()
    own = request._replace(
        graph=program.graph, wanted=outputs, kept=nothing, views=nothing, all_remote=True
    )
    placements = []
    for placement in context.planner.choose(own, device).placements:
        origins = [segment.origins[value] for value in placement.segment.origins]
        placements.append(placement._replace(segment=replace(placement.segment, origins=origins)))
    return placements


def _in_own_memory(outputs: Tensors, strides: dict[int, Shape], leaves: dict[int, Leaf]) -> Tensors:
    """Copies each output that shares memory or lacks its `strides`. Rules are free to return an
    operand, or another layout, and the user must not notice."""
    operands = [(leaf.snapshot or leaf).tensor for leaf in leaves.values()]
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
