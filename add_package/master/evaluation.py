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
from add_package.master.checkpointing import hidden_from_hooks
from add_package.master.choice import Choice, Step
from add_package.master.context import Context
from add_package.master.functions import RemoteSegment, run_here, run_here_leanly
from add_package.master.passes import Passes
from add_package.master.pending import Leaf, Pending
from add_package.master.speeds import masters_flops
from add_package.master.stepping import TooLarge
from add_package.tiling import cost
from add_package.tiling.axes import Split
from add_package.tiling.execute import Tensors
from add_package.tiling.graph import Shape
from add_package.tiling.plan import Request, Segment
from add_package.tiling.rules.convolution import CONVOLUTIONS
from add_package.tiling.rules.normalization import update_running_stats
from add_package.torch_compat import memory


def request_for(context: Context, pending: Pending, held: set[int]) -> Request:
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


def device_of(pending: Pending) -> torch.device:
    return pending.devices[len(pending.graph) - 1]


def evaluate(context: Context, pending: Pending, held: set[int]) -> Tensors:
    """The values that user code holds, as plain PyTorch would have made them."""
    request = request_for(context, pending, held)
    bases = {pending.bases[value] for value in held if value in pending.bases}
    context.report._trace.name_gap("record")
    with context.report._trace.span("plan"):
        choice = context.planner.choose(request, device := device_of(pending))
    context.choices.append(choice)
    choice.lessons.calls += 1
    started = time.perf_counter()
    # Without its tensors: this lives as long as autograd's graph does.
    facts = Pending(
        lambda: None, lambda _: None, [], {}, pending.devices, pending.names, pending.strides
    )
    facts.guards = pending.guards
    runner = _Runner(context, facts, request, choice, held | request.views | bases)
    with _own_autograd(any(node.grad for node in pending.graph)):
        known = runner.run(choice.steps, dict(pending.leaves), request.wanted, pending.on_value)
    if choice.refused and device.type == "cpu":
        effort = sum(cost.effort(s.segment.program, cost.CPU_PLAIN).forward for s in choice.steps)
        expected = effort / masters_flops(device, torch.get_num_threads())
        choice.lessons.local.append((time.perf_counter() - started) / expected)
    note_where(context, pending, choice.steps)
    with torch.no_grad():
        for value, update in pending.updates.items():
            update_running_stats(update.stats, known[value], update.mean, update.var)
    return {value: known[value] for value in held}


def note_where(context: Context, pending: Pending, steps: Sequence[Step]) -> None:
    for segment in (step.segment for step in steps):
        graph = segment.program.graph
        for value, node in enumerate(graph):
            if node.op in CONVOLUTIONS:
                context.report._flops[segment.split is not None] += cost.flops(graph, value)
            if segment.reason and not node.is_leaf:
                name = pending.names[segment.origins[value]]
                context.report.on_master.setdefault(name, segment.reason)


def smaller_steps(
    context: Context, request: Request, segment: Segment, device: torch.device
) -> list[Step]:
    """A segment's own graph planned again, after its workers have shown to have less memory."""
    program = segment.program
    outputs, nothing = frozenset(program.outputs), frozenset[int]()
    own = request._replace(
        graph=program.graph, wanted=outputs, kept=nothing, views=nothing, all_remote=True
    )
    return [
        step._replace(
            segment=replace(
                step.segment, origins=[segment.origins[v] for v in step.segment.origins]
            )
        )
        for step in context.planner.choose(own, device).steps
    ]


def _views(pending: Pending, held: set[int]) -> set[int]:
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
    pending: Pending
    request: Request
    choice: Choice
    # The values whose memory user code can reach.
    exposed: set[int]

    def run(
        self,
        steps: Sequence[Step],
        known: dict[int, Leaf],
        wanted: frozenset[int],
        on_value: Callable[[int, torch.Tensor], torch.Tensor] = lambda _, x: x,
    ) -> Tensors:
        uses = Counter(s.segment.origins[v] for s in steps for v in s.segment.program.inputs)
        for step in steps:
            program, origins = step.segment.program, step.segment.origins
            leaves = {value: known[origins[value]] for value in (*program.inputs, *program.weights)}
            found = self._run(step, leaves)
            known |= {origins[v]: Leaf(on_value(origins[v], found.pop(v))) for v in list(found)}
            for value in (origins[index] for index in program.inputs):
                uses[value] -= 1
                if not uses[value] and value not in wanted:
                    del known[value]
        return {value: known[value].tensor for value in wanted}

    def _run(self, step: Step, leaves: dict[int, Leaf]) -> Tensors:
        pending, views = self.pending, self.request.views
        program, origins = step.segment.program, step.segment.origins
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
        if not step.forecast:
            is_lean = self.context.is_checkpointed and program.has_backward and not are_views
            with self.context.report._trace.span("on the master"):
                outputs = (run_here_leanly if is_lean else run_here)(program, leaves)
            return outputs if are_views else _in_own_memory(outputs, strides, leaves)

        guards = {v: pending.guards.get(origin, []) for v, origin in enumerate(origins)}
        devices = {value: pending.devices[origins[value]] for value in program.outputs}
        is_main = step is max(self.choice.steps, key=lambda other: other.seconds)
        snapshots = {value: leaf.snapshot for value, leaf in leaves.items() if leaf.snapshot}
        passes = Passes(self.context, step, snapshots, self.choice.lessons if is_main else None)
        in_smaller_tiles = partial(self._in_smaller_tiles, step.segment)
        with contextlib.suppress(TooLarge):
            return RemoteSegment(passes, leaves, guards, in_smaller_tiles).run(strides, devices)
        return in_smaller_tiles(leaves)

    def _in_smaller_tiles(self, segment: Segment, leaves: dict[int, Leaf]) -> Tensors:
        origins, outputs = segment.origins, segment.program.outputs
        steps = smaller_steps(self.context, self.request, segment, torch.device("cpu"))
        known = {origins[value]: leaf for value, leaf in leaves.items()}
        found = self.run(steps, known, frozenset(origins[value] for value in outputs))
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
