"""`explain`, which describes the plan for a call and its forecast in words."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from add_package.api.explain_traffic import traffic_lines
from add_package.api.model_state import state_restored, with_fresh_tensors
from add_package.api.wrapper import Distributed, takes_in_place_models
from add_package.errors import BadType
from add_package.execution.context import Context
from add_package.execution.evaluation import device_of, inputs_of, note_where, request_for
from add_package.planning.forecast import TRY_TRAIN_EPOCH, limit_of, seconds_in
from add_package.planning.plan import Placement, Plan, forecasts_of, total_seconds
from add_package.recording.pending_graph import PendingGraph
from add_package.reporting.sizes import readable_size
from add_package.tiling.execute import Tensors

# A link below a quarter of a gigabit per second is likely wireless, so a cable is advised.
_SLOW_BYTES_PER_SECOND = 125e6 / 4
# Advice is given on what takes more than this share of the time. Less could gain little.
_NOTABLE_SHARE = 0.2
# The longest runs are described, as many as fit a screen with two lines each.
_LISTED_RUNS = 8


class Explanation(str):
    """The text that `explain` returns, with the forecast also as numbers."""

    # The seconds of the call with its backward pass, if it has one; and those of the plain model
    # on this computer.
    seconds: float
    local_seconds: float

    def __repr__(self) -> str:
        return str(self)


@takes_in_place_models
def explain(fast: Distributed, /, *args: Any, **kwargs: Any) -> Explanation:
    """Says what `fast(*args, **kwargs)` would do, how long it would take, and what limits it.

    No tile is computed, and the model is left as it was. The workers and links are timed, once
    per cluster. Where `forward` branches on a computed value, it sees zeros.
    """
    if not isinstance(fast, Distributed):
        raise BadType("explain takes the result of ap.distribute, then the model's arguments.")
    distribution = fast._add_package
    if reason := distribution.reason_to_stay():
        return _explanation([f"Everything runs on the master, because {reason}."], [])
    with state_restored(distribution.model):
        args, kwargs = with_fresh_tensors((args, kwargs), [])
        context = distribution.new_context(_DryRun)
        distribution.record(context, distribution.model, args, kwargs)
    return _explanation(list(_lines(context)), context.plans)


class _DryRun(Context):
    """Plans each graph, and gives the model zeros in place of its values."""

    has_live_batch_norm = False

    def evaluate(self, pending: PendingGraph, held: set[int]) -> Tensors:
        request = request_for(self, pending, held)
        device, inputs = device_of(pending), inputs_of(pending)
        self.plans.append(self.planner.choose(request, device, inputs, measure=True))
        note_where(self, pending, self.plans[-1].placements)
        self.has_live_batch_norm |= bool(pending.updates)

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


def _lines(context: _DryRun) -> Iterator[str]:
    plans = context.plans
    seconds, local = sum(p.seconds for p in plans), sum(p.local_seconds for p in plans)
    placements = [placement for plan in plans for placement in plan.placements]
    remote = [placement for placement in placements if placement.forecast]
    refused = [placement for plan in plans for placement in plan.refused if placement.forecast]
    is_training = any(placement.segment.program.has_backward for placement in placements)
    call = "forward and backward" if is_training else "forward"
    if remote:
        yield f"Predicted: {seconds:.3g} s {call}, against {local:.3g} s on this computer alone."
    else:
        yield f"It stays local, on the master. Predicted: {seconds:.3g} s {call}."
    for placement in sorted(remote, key=lambda placement: -placement.seconds)[:_LISTED_RUNS]:
        yield _describe(placement)
    if len(remote) > _LISTED_RUNS:
        yield f"  And {len(remote) - _LISTED_RUNS} shorter runs of layers."
    yield from traffic_lines(remote)
    on_master = context.report.on_master
    for reason in dict.fromkeys(on_master.values()):
        ops = (op for op in on_master if on_master[op] == reason)
        yield f"  On the master: {', '.join(ops)}, because {reason}."
    if remote:
        yield f"It is limited by {limit_of(forecasts_of(remote))}."
    if remote or refused:
        yield from (f"Advice: {advice}" for advice in _advice(context, remote or refused))


def _describe(placement: Placement) -> str:
    segment, forecast = placement.segment, placement.forecast
    assert forecast
    program, size = segment.program, forecast.footprint
    if exchange := segment.exchange:
        stages, barriers = exchange.stages[1:], exchange.barriers
        names = ", ".join(profile.name for profile in forecast.tiles)
        most = -(-max(len(stage.program.tiles) for stage in stages) // exchange.bands)
        cut = f"{_counted(exchange.bands, 'band')} ({names}) of up to {_counted(most, 'tile')} "
        cut += f"each, which exchange borders {_counted(len(stages) - 1, 'time')}"
    else:
        shares = ", ".join(f"{p.name} {len(tiles)}" for p, tiles in forecast.tiles.items())
        cut, barriers = f"{_counted(len(program.tiles), 'tile')} ({shares})", len(program.barriers)
    correction = ""
    if abs(forecast.excess) > _NOTABLE_SHARE * forecast.seconds:
        correction = f" Earlier calls correct that by {forecast.excess:+.3g} s."
    return (
        f"  {sum(not node.is_leaf for node in program.graph)} ops, split by {segment.split} into "
        f"{cut}, with {_counted(barriers, 'barrier')} and {readable_size(size.weights)} of "
        f"weights. A tile needs {readable_size(size.peak)}.\n"
        f"    {forecast.compute:.3g} s computing, {forecast.activations + forecast.weights:.3g} s "
        f"waiting for the link, {forecast.round_trips:.3g} s of round trips.{correction}"
    )


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _advice(context: _DryRun, placements: Sequence[Placement]) -> Iterator[str]:
    """Yields what the user could change to make these remote placements faster."""
    forecasts, programs = forecasts_of(placements), [p.segment.program for p in placements]
    is_training = any(program.has_backward for program in programs)

    def matters(*parts: str) -> bool:
        return seconds_in(forecasts, *parts) > _NOTABLE_SHARE * total_seconds(placements)

    profiles = context.planner.profiler.profiles()
    idle = {p.name for p in profiles} - {p.name for f in forecasts for p in f.tiles}
    links = [profile for profile in profiles if profile.is_remote]
    slowest = min(links, key=lambda profile: profile.bytes_per_second, default=None)
    is_link_bound = matters("activations", "weights") or any(p.name in idle for p in links)
    if slowest and is_link_bound and slowest.bytes_per_second < _SLOW_BYTES_PER_SECOND:
        rate = slowest.bytes_per_second * 8 / 1e6
        yield f"The link to {slowest.host} carries {rate:.0f} Mbit/s. A cable would help."
    # Rounding gains nothing on a photograph that travels with a palette.
    is_compressed = all(forecast.input_share < 0.5 for forecast in forecasts)
    if matters("activations") and not (context.options.wire or is_compressed):
        yield "wire=torch.bfloat16 halves the traffic of activations, and rounds them."
    if matters("weights") and is_training:
        yield "Every step moves all weights and gradients. A larger batch makes that rarer."
    if is_link_bound and is_training:
        yield f"{TRY_TRAIN_EPOCH}."
    if context.has_live_batch_norm and matters("replays", "round_trips"):
        yield (
            "Each live normalisation is a round trip, and makes a tile that does not fit in memory "
            "replay from its start. Freeze BatchNorm with .eval(), or use norm='tile'."
        )
    if idle:
        yield f"{', '.join(sorted(idle))} would only delay the others here, and so get no tiles."
