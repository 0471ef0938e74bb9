"""`explain`: the plan for a call and its forecast, in words."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from add_package.api.model_state import state_restored, with_fresh_tensors
from add_package.api.wrapper import Distributed
from add_package.errors import BadType
from add_package.execution.context import Context
from add_package.execution.evaluation import device_of, note_where, request_for
from add_package.planning.forecast import TRY_TRAIN_EPOCH, Forecast, limit_of
from add_package.planning.plan import Placement, Plan, total_seconds
from add_package.recording.pending_graph import PendingGraph
from add_package.reporting.last_run import readable_size
from add_package.tiling.execute import Tensors

_GIGABIT = 125e6
_LISTED_RUNS = 8


class Explanation(str):
    """Text, with the forecast also as numbers."""

    # For the call with its backward pass, if it has one; and for the plain model on this computer.
    seconds: float
    local_seconds: float

    def __repr__(self) -> str:
        return str(self)


def explain(fast: Distributed, /, *args: Any, **kwargs: Any) -> Explanation:
    """What `fast(*args, **kwargs)` would do, how long it would take, and what limits it.

    No tile is computed, and the model is left as it was. The workers and links are timed, once
    per cluster. Where `forward` branches on a computed value, it sees zeros.
    """
    if not isinstance(fast, Distributed):
        raise BadType("explain takes the result of ap.distribute, then the model's arguments.")
    own = fast._add_package
    if reason := own.reason_to_stay():
        return _explanation([f"Everything runs on the master, because {reason}."], [])
    with state_restored(own.model):
        args, kwargs = with_fresh_tensors((args, kwargs), [])
        own.record(context := own.new_context(_DryRun), own.model, args, kwargs)
    return _explanation(list(_lines(context)), context.plans)


class _DryRun(Context):
    """Plans each graph, and gives the model zeros in place of its values."""

    def evaluate(self, pending: PendingGraph, held: set[int]) -> Tensors:
        request = request_for(self, pending, held)
        self.plans.append(self.planner.choose(request, device_of(pending), measure=True))
        note_where(self, pending, self.plans[-1].placements)

        def zeros(value: int) -> torch.Tensor:
            node, device = pending.graph[value], pending.devices[value]
            zero = torch.zeros((), dtype=node.dtype, device=device, requires_grad=node.grad)
            with torch.set_grad_enabled(node.grad):
                return zero.expand(node.shape).clone()

        return {value: zeros(value) for value in held}


def _explanation(lines: list[str], plans: Sequence[Plan]) -> Explanation:
    text = Explanation("\n".join(lines))
    text.seconds = sum(plan.seconds for plan in plans)
    text.local_seconds = sum(plan.local_seconds for plan in plans)
    return text


def _lines(context: Context) -> Iterator[str]:
    plans = context.plans
    seconds, local = (sum(getattr(c, name) for c in plans) for name in ("seconds", "local_seconds"))
    remote = [placement for plan in plans for placement in plan.placements if placement.forecast]
    refused = [placement for plan in plans for placement in plan.refused if placement.forecast]
    is_training = any(s.segment.program.has_backward for c in plans for s in c.placements)
    call = "forward and backward" if is_training else "forward"
    if remote:
        yield f"Predicted: {seconds:.3g} s {call}, against {local:.3g} s on this computer alone."
    else:
        yield f"It stays local, on the master. Predicted: {seconds:.3g} s {call}."
    for placement in sorted(remote, key=lambda placement: -placement.seconds)[:_LISTED_RUNS]:
        yield _describe(placement)
    if len(remote) > _LISTED_RUNS:
        yield f"  And {len(remote) - _LISTED_RUNS} shorter runs of layers."
    by_reason: dict[str, list[str]] = {}
    for op, reason in context.report.on_master.items():
        by_reason.setdefault(reason, []).append(op)
    for reason, ops in by_reason.items():
        yield f"  On the master: {', '.join(ops)}, because {reason}."
    if placements := remote or refused:
        forecasts = [placement.forecast for placement in placements if placement.forecast]
        if remote:
            yield f"It is limited by {limit_of(forecasts)}."
        yield from (f"Advice: {advice}" for advice in _advice(context, placements, forecasts))


def _describe(placement: Placement) -> str:
    program, forecast = placement.segment.program, placement.forecast
    assert forecast
    size, ops = forecast.footprint, sum(not node.is_leaf for node in program.graph)
    shares = ", ".join(f"{profile.name} {len(tiles)}" for profile, tiles in forecast.tiles.items())
    return (
        f"  {ops} ops, split by {placement.segment.split} into {len(program.tiles)} tiles "
        f"({shares}), with {len(program.barriers)} barriers and {readable_size(size.weights)} of "
        f"weights. A tile needs {readable_size(size.peak)}.\n"
        f"    {forecast.compute:.3g} s computing, {forecast.activations + forecast.weights:.3g} s "
        f"waiting for the link, {forecast.round_trips:.3g} s of round trips."
    )


def _advice(
    context: Context, placements: Sequence[Placement], forecasts: Sequence[Forecast]
) -> Iterator[str]:
    def matters(*parts: str) -> bool:
        seconds = sum(getattr(forecast, part) for forecast in forecasts for part in parts)
        return seconds > total_seconds(placements) / 5

    profiles = context.planner.profiler.profiles()
    idle = {m.name for m in profiles} - {m.name for f in forecasts for m in f.tiles}
    links = [profile for profile in profiles if profile.is_remote]
    slowest = min(links, key=lambda profile: profile.bytes_per_second, default=None)
    is_link_bound = matters("activations", "weights") or any(m.name in idle for m in links)
    if slowest and is_link_bound and slowest.bytes_per_second < _GIGABIT / 4:
        rate = slowest.bytes_per_second * 8 / 1e6
        yield f"The link to {slowest.host} carries {rate:.0f} Mbit/s. A cable would help most."
    if matters("activations") and not context.options.wire:
        yield "wire=torch.bfloat16 halves the traffic of activations, and rounds them."
    if matters("weights") and any(
        placement.segment.program.has_backward for placement in placements
    ):
        yield "Every step moves all weights and gradients. A larger batch makes that rarer."
    if is_link_bound and any(placement.segment.program.has_backward for placement in placements):
        yield f"{TRY_TRAIN_EPOCH}."
    if any(placement.segment.program.barriers for placement in placements) and matters(
        "replays", "round_trips"
    ):
        yield (
            "Each live normalisation is a round trip, and makes a tile that does not fit in memory "
            "replay from its start. Freeze BatchNorm with .eval(), or use norm='tile'."
        )
    if idle:
        yield f"{', '.join(sorted(idle))} would only delay the others here, and so get no tiles."
