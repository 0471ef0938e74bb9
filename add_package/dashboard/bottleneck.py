"""Says in one sentence what limits the run, from the workers' timelines.

Ticks are counted back from the end of a timeline here, so -1 is the latest.
"""

from collections.abc import Iterable
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from add_package.broker.telemetry import TICK_SECONDS
from add_package.dashboard.timeline import HOLDING, LOST, PRESENT

# How far back the sentence looks. With less it would change within one training step, and with more
# it would be slow to follow a change in the work.
_JUDGED_TICKS = round(15 / TICK_SECONDS)
# The work has ended once the workers have been quiet for this long. A shorter pause counts as
# waiting for the master.
_QUIET_TICKS = round(4 / TICK_SECONDS)
# This is longer than the pause between two reports of a master that has jobs out.
_MEASURING_SECONDS = 1.5
# A worker is busy if it waits for less than the first share of its time, and idle if for more than
# the second. The gap keeps workers that are nearly alike from being told apart.
_BUSY, _IDLE = 0.25, 0.5


class _Shares(NamedTuple):
    """How a worker spent its time, in shares from 0 to 1."""

    computing: float
    transferring: float
    # It held a job that has not ended, and so may have been doing either.
    holding: float

    @property
    def waiting(self) -> float:
        return max(1 - sum(self), 0)


def describe_bottleneck(
    workers: list[dict[str, Any]], queue: list[dict[str, Any]], seconds_since_probes: float
) -> str:
    """Returns the sentence. Its inputs come from `HostTracker` and `MasterTracker`."""
    lost = [worker["name"] for worker in workers if _was_just_lost(worker)]
    ready = [worker for worker in workers if worker["state"] == "ready"]
    if queue and (ticks := _busy_ticks(ready, seconds_since_probes)):
        waiting = sum(program["waiting"] for program in queue)
        sentence = _limit(ready, ticks, waiting, after_loss=bool(lost))
    else:
        sentence = _why_quiet(ready, queue, seconds_since_probes)
    return f"Lost just now: {', '.join(lost)}. {sentence}" if lost else sentence


def _busy_ticks(ready: list[dict[str, Any]], seconds_since_probes: float) -> range:
    """Returns the ticks since the last lull and the last probe, or none if the work has ended."""
    first = -int(min(_JUDGED_TICKS, seconds_since_probes / TICK_SECONDS))
    active = [tick for tick in range(first, 0) if any(_was_working(w, tick) for w in ready)]
    if not active or active[-1] < -_QUIET_TICKS:
        return range(0)
    starts = (after for before, after in pairwise(active) if after - before > _QUIET_TICKS)
    return range(max(starts, default=active[0]), active[-1] + 1)


def _why_quiet(
    ready: list[dict[str, Any]], queue: list[dict[str, Any]], seconds_since_probes: float
) -> str:
    """Says why no worker has worked lately."""
    if not ready:
        return "No worker is ready, so nothing can run."
    if seconds_since_probes < _MEASURING_SECONDS:
        return "The workers and their links are being measured."
    if any(program["waiting"] or program["running"] for program in queue):
        return "Jobs are under way. What limits them shows once a few have ended."
    if not queue:
        return "Nothing is running: the workers wait for jobs."
    who = f"{len(queue)} programs are connected and send"
    if len(queue) == 1:
        who = f"{queue[0]['program']} is connected and sends"
    return f"{who} no jobs. If a model is computed on the master, ap.explain says why."


def _was_just_lost(worker: dict[str, Any]) -> bool:
    marks = worker["marks"][-_JUDGED_TICKS:]
    return PRESENT + LOST in marks or HOLDING + LOST in marks


def _was_working(worker: dict[str, Any], tick: int) -> bool:
    is_reported = worker["computing"][tick] or worker["transferring"][tick]
    return bool(is_reported or worker["marks"][tick] == HOLDING)


def _shares(worker: dict[str, Any], ticks: range) -> _Shares | None:
    """Returns a worker's shares of those ticks in which it was there, if it was in any."""
    marks = worker["marks"]
    seen = [tick for tick in ticks if marks[tick] == PRESENT or _was_working(worker, tick)]
    if not seen:
        return None
    computing, transferring = worker["computing"], worker["transferring"]
    unknown = (100 - computing[t] - transferring[t] if marks[t] == HOLDING else 0 for t in seen)
    return _Shares(
        fmean(computing[t] for t in seen) / 100,
        fmean(transferring[t] for t in seen) / 100,
        fmean(unknown) / 100,
    )


def _mean(shares: Iterable[_Shares]) -> _Shares:
    return _Shares(*map(fmean, zip(*shares, strict=True)))


def _limit(ready: list[dict[str, Any]], ticks: range, waiting: int, *, after_loss: bool) -> str:
    """Names the limit during `ticks`. `waiting` is the number of jobs that no worker has yet."""
    shares = {w["name"]: found for w in ready if (found := _shares(w, ticks))}
    used = {name: share for name, share in shares.items() if any(share)}
    remote = {w["name"]: used[w["name"]] for w in ready if w["is_remote"] and w["name"] in used}
    if sentence := _straggler(used, remote, waiting) or _slow_link(remote):
        return sentence
    mean = _mean(used.values())
    if len(used) < len(shares) and mean.waiting < _BUSY:
        only = f"{', '.join(used)} {'is' if len(used) == 1 else 'are'}"
        if not waiting and mean.holding > _IDLE:
            return f"There are fewer jobs than workers: only {only} busy."
        return f"Only {only} used: the other workers are given no jobs."
    return _largest_share(_mean(shares.values()), after_loss=after_loss)


def _straggler(used: dict[str, _Shares], remote: dict[str, _Shares], waiting: int) -> str | None:
    """Names the one busy worker, if the others are idle."""
    name, busiest = min(used.items(), key=lambda item: item[1].waiting)
    others = [share.waiting for other, share in used.items() if other != name]
    if not (others and busiest.waiting < _BUSY and fmean(others) > _IDLE):
        return None
    figures = (
        f"it is busy {1 - busiest.waiting:.0%} of the time, "
        f"while the other workers wait for {fmean(others):.0%} of theirs."
    )
    if waiting:  # The others would take these jobs, if they were meant for them.
        return f"Mostly {name} is used: {figures}"
    is_link = name in remote and busiest.transferring > busiest.computing + busiest.holding
    return f"{'The link to ' if is_link else ''}{name} limits the run: {figures}"


def _slow_link(remote: dict[str, _Shares]) -> str | None:
    """Blames the link, if the remote workers mostly transfer. The center's would hide that."""
    if not remote:
        return None
    mean = _mean(remote.values())
    if mean.transferring < max(mean.computing, mean.waiting, _BUSY):
        return None
    return (
        f"The link limits the run: transfers hold the remote workers up {mean.transferring:.0%} of "
        "the time, so a faster network or more work for each byte would help."
    )


def _largest_share(mean: _Shares, *, after_loss: bool) -> str:
    """Names whatever takes most of the workers' time."""
    largest = max(*mean, mean.waiting)
    if largest == mean.computing:
        return (
            f"Computing limits the run: the workers compute {largest:.0%} of the time, "
            "so more or faster workers would help."
        )
    if largest == mean.holding:
        return (
            f"The workers are on jobs that have not ended, for {largest:.0%} of the time. "
            "Whether these compute or transfer shows when they end."
        )
    if largest == mean.transferring:
        return (
            f"Handing jobs over limits the run: it takes {largest:.0%} of the workers' time, "
            "so more work for each job and each byte would help."
        )
    if after_loss:
        return f"The other workers waited {largest:.0%} of the time, and lost jobs run again."
    return (
        f"The master limits the run: the workers wait for jobs {largest:.0%} of the time, "
        "so larger batches or less work between the calls would help."
    )
