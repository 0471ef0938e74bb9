"""Computes a pending graph: plans it, and runs its segments in order."""

import contextlib
from collections import Counter
from typing import Any, cast

import torch

from add_package.master import internals
from add_package.master.context import Context
from add_package.master.functions import RemoteSegment, run_here
from add_package.master.pending import Leaf, Pending
from add_package.tiling.axes import Split
from add_package.tiling.capture import memory
from add_package.tiling.execute import Tensors
from add_package.tiling.graph import Shape
from add_package.tiling.plan import Request, Segment, flops, plan
from add_package.tiling.rules.convolution import CONVOLUTIONS
from add_package.tiling.rules.normalization import update_running_stats


def evaluate(context: Context, pending: Pending, held: set[int]) -> Tensors:
    """The values that user code holds, as plain PyTorch would have made them."""
    views = _views(pending, held)
    exposed = held | views | {pending.bases[value] for value in held if value in pending.bases}
    options = context.options
    request = Request(
        graph=tuple(pending.graph),
        wanted=frozenset({*held, *pending.updates}),
        kept=frozenset(held),
        views=frozenset(views),
        split=None if options.split == "auto" else cast(Split, options.split),
        tile=options.tile,
        norm_group=options.norm_group,
        crew=context.crew(),
    )
    segments = plan(request)
    uses = Counter(s.origins[value] for s in segments for value in s.program.inputs)
    known = dict(pending.leaves)
    with _own_autograd(any(node.grad for node in pending.graph)):
        for segment in segments:
            outputs = _run(context, pending, segment, known, exposed, views)
            known.update({value: Leaf(tensor) for value, tensor in outputs.items()})
            for value in (segment.origins[index] for index in segment.program.inputs):
                uses[value] -= 1
                if not uses[value] and value not in request.wanted:
                    del known[value]
    with torch.no_grad():
        for value, update in pending.updates.items():
            update_running_stats(update.stats, known[value].tensor, update.mean, update.var)
    return {value: known[value].tensor for value in held}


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
        if needs_grad and internals.saved_tensor_hooks():
            # Inside a checkpoint, whose recomputation will not repeat what is saved here.
            modes.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x))
        yield


def _run(
    context: Context,
    pending: Pending,
    segment: Segment,
    known: dict[int, Leaf],
    exposed: set[int],
    views: set[int],
) -> Tensors:
    program, origins = segment.program, segment.origins
    leaves = {value: known[origins[value]] for value in (*program.inputs, *program.weights)}
    strides = {
        v: pending.strides[origins[v]] for v in program.outputs if origins[v] in exposed - views
    }
    are_views = origins[program.outputs[0]] in views
    if program.has_backward and not are_views:
        # The user may change these in place before the backward pass.
        leaves |= {
            v: Leaf(leaf.tensor.clone()) for v, leaf in leaves.items() if origins[v] in exposed
        }

    if segment.split is None:
        outputs = run_here(program, leaves)
        if not are_views:
            outputs = _in_own_memory(outputs, strides, leaves)
    else:
        guards = {value: pending.guards.get(origin, []) for value, origin in enumerate(origins)}
        devices = {value: pending.devices[origins[value]] for value in program.outputs}
        outputs = RemoteSegment(context, segment, leaves, guards).run(strides, devices)

    for value, node in enumerate(program.graph):
        if node.op in CONVOLUTIONS:
            context.report._flops[segment.split is not None] += flops(program.graph, value)
        if segment.reason and not node.is_leaf:
            context.report.on_master.setdefault(pending.names[origins[value]], segment.reason)
    return {origins[value]: tensor for value, tensor in outputs.items()}


def _in_own_memory(outputs: Tensors, strides: dict[int, Shape], leaves: dict[int, Leaf]) -> Tensors:
    """Rules are free to return an operand, or another layout. The user must not notice."""
    operands = [leaf.snapshot.tensor if leaf.snapshot else leaf.tensor for leaf in leaves.values()]
    for value, wanted in strides.items():
        tensor = outputs[value]
        others = [*operands, *(other for key, other in outputs.items() if key != value)]
        shared = tensor._is_view() or memory(tensor) in map(memory, others)
        if shared or tensor.stride() != wanted:
            fresh = torch.empty_strided(
                tensor.shape, wanted, dtype=tensor.dtype, device=tensor.device
            )
            outputs[value] = fresh.copy_(tensor)
    return outputs
