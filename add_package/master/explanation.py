"""`explain`: the plan for a call and its forecast, in words."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from add_package.errors import BadType
from add_package.master.choice import Choice, Step, total_seconds
from add_package.master.context import Context
from add_package.master.evaluation import device_of, note_where, request_for
from add_package.master.forecast import TRY_TRAIN_EPOCH, Forecast, limit_of
from add_package.master.pending import Pending
from add_package.master.report import readable_size
from add_package.master.trials import state_restored, with_fresh_tensors
from add_package.master.wrapper import Distributed
from add_package.tiling.execute import Tensors

_GIGABIT = 125e6
_LISTED_STEPS = 8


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
        context, _ = own.record(_pretend, own.model, args, kwargs)
    return _explanation(list(_lines(context)), context.choices)


def _pretend(context: Context, pending: Pending, held: set[int]) -> Tensors:
    request = request_for(context, pending, held)
    context.choices.append(context.planner.choose(request, device_of(pending), measure=True))
    note_where(context, pending, context.choices[-1].steps)

    def zeros(value: int) -> torch.Tensor:
        node, device = pending.graph[value], pending.devices[value]
        zero = torch.zeros((), dtype=node.dtype, device=device, requires_grad=node.grad)
        with torch.set_grad_enabled(node.grad):
            return zero.expand(node.shape).clone()

    return {value: zeros(value) for value in held}


def _explanation(lines: list[str], choices: Sequence[Choice]) -> Explanation:
    text = Explanation("\n".join(lines))
    text.seconds = sum(choice.seconds for choice in choices)
    text.local_seconds = sum(choice.local_seconds for choice in choices)
    return text


def _lines(context: Context) -> Iterator[str]:
    choices = context.choices
    seconds, local = (
        sum(getattr(c, name) for c in choices) for name in ("seconds", "local_seconds")
    )
    remote = [step for choice in choices for step in choice.steps if step.forecast]
    refused = [step for choice in choices for step in choice.refused if step.forecast]
    is_training = any(s.segment.program.has_backward for c in choices for s in c.steps)
    call = "forward and backward" if is_training else "forward"
    if remote:
        yield f"Predicted: {seconds:.3g} s {call}, against {local:.3g} s on this computer alone."
    else:
        yield f"It stays local, on the master. Predicted: {seconds:.3g} s {call}."
    for step in sorted(remote, key=lambda step: -step.seconds)[:_LISTED_STEPS]:
        yield _describe(step)
    if len(remote) > _LISTED_STEPS:
        yield f"  And {len(remote) - _LISTED_STEPS} shorter runs of layers."
    by_reason: dict[str, list[str]] = {}
    for op, reason in context.report.on_master.items():
        by_reason.setdefault(reason, []).append(op)
    for reason, ops in by_reason.items():
        yield f"  On the master: {', '.join(ops)}, because {reason}."
    if steps := remote or refused:
        forecasts = [step.forecast for step in steps if step.forecast]
        if remote:
            yield f"It is limited by {limit_of(forecasts)}."
        yield from (f"Advice: {advice}" for advice in _advice(context, steps, forecasts))


def _describe(step: Step) -> str:
    program, forecast = step.segment.program, step.forecast
    assert forecast
    size, ops = forecast.footprint, sum(not node.is_leaf for node in program.graph)
    shares = ", ".join(f"{member.name} {len(tiles)}" for member, tiles in forecast.tiles.items())
    return (
        f"  {ops} ops, split by {step.segment.split} into {len(program.tiles)} tiles ({shares}), "
        f"with {len(program.barriers)} barriers and {readable_size(size.weights)} of weights. "
        f"A tile needs {readable_size(size.peak)}.\n"
        f"    {forecast.compute:.3g} s computing, {forecast.activations + forecast.weights:.3g} s "
        f"waiting for the link, {forecast.round_trips:.3g} s of round trips."
    )


def _advice(
    context: Context, steps: Sequence[Step], forecasts: Sequence[Forecast]
) -> Iterator[str]:
    def matters(*parts: str) -> bool:
        seconds = sum(getattr(forecast, part) for forecast in forecasts for part in parts)
        return seconds > total_seconds(steps) / 5

    members = context.planner.speeds.members()
    idle = {m.name for m in members} - {m.name for f in forecasts for m in f.tiles}
    links = [member for member in members if member.is_remote]
    slowest = min(links, key=lambda member: member.bytes_per_second, default=None)
    is_link_bound = matters("activations", "weights") or any(m.name in idle for m in links)
    if slowest and is_link_bound and slowest.bytes_per_second < _GIGABIT / 4:
        rate = slowest.bytes_per_second * 8 / 1e6
        yield f"The link to {slowest.host} carries {rate:.0f} Mbit/s. A cable would help most."
    if matters("activations") and not context.options.wire:
        yield "wire=torch.bfloat16 halves the traffic of activations, and rounds them."
    if matters("weights") and any(step.segment.program.has_backward for step in steps):
        yield "Every step moves all weights and gradients. A larger batch makes that rarer."
    if is_link_bound and any(step.segment.program.has_backward for step in steps):
        yield f"{TRY_TRAIN_EPOCH}."
    if any(step.segment.program.barriers for step in steps) and matters("replays", "round_trips"):
        yield (
            "Each live normalisation is a round trip, and makes a tile that does not fit in memory "
            "replay from its start. Freeze BatchNorm with .eval(), or use norm='tile'."
        )
    if idle:
        yield f"{', '.join(sorted(idle))} would only delay the others here, and so get no tiles."
