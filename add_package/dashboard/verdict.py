"""One sentence on what limits the run, from the workers' timelines."""

from collections.abc import Iterable
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

from add_package.broker.telemetry import TICK_SECONDS
from add_package.dashboard.timeline import HOLDING, LOST, PRESENT

_JUDGED_TICKS = round(15 / TICK_SECONDS)
# A run has ended once the workers have been quiet for this long.
_QUIET_TICKS = round(4 / TICK_SECONDS)
# Longer than the pause between two bulletins of a master that has jobs out.
_MEASURING_SECONDS = 1.5
# A worker that waits for less of its time than this is busy, and for more than that, idle.
_BUSY, _IDLE = 0.25, 0.5


class _Shares(NamedTuple):
    """Of one worker's time."""

    computing: float
    transferring: float
    # On a job that has not ended, and so may be doing either.
    holding: float

    @property
    def waiting(self) -> float:
        return max(1 - sum(self), 0)


def what_limits(
    workers: list[dict[str, Any]], queue: list[dict[str, Any]], seconds_since_probes: float
) -> str:
    """`workers` are as `Fleet` describes them, and `queue` is as `Programs` does."""
    lost = [worker["name"] for worker in workers if _was_just_lost(worker)]
    ready = [worker for worker in workers if worker["state"] == "ready"]
    if ticks := _latest_run(ready, seconds_since_probes):
        waiting = sum(program["waiting"] for program in queue)
        verdict = _blame(ready, ticks, waiting, after_loss=bool(lost))
    else:
        verdict = _why_quiet(ready, queue, seconds_since_probes)
    return f"Lost just now: {', '.join(lost)}. {verdict}" if lost else verdict


def _latest_run(ready: list[dict[str, Any]], seconds_since_probes: float) -> range:
    """Its ticks, since the last lull and the last probe. Empty if it has ended."""
    first = -int(min(_JUDGED_TICKS, seconds_since_probes / TICK_SECONDS))
    active = [tick for tick in range(first, 0) if any(_works(w, tick) for w in ready)]
    if not active or active[-1] < -_QUIET_TICKS:
        return range(0)
    starts = (after for before, after in pairwise(active) if after - before > _QUIET_TICKS)
    return range(max(starts, default=active[0]), active[-1] + 1)


def _why_quiet(
    ready: list[dict[str, Any]], queue: list[dict[str, Any]], seconds_since_probes: float
) -> str:
    if not ready:
        return "No worker is ready, so nothing can run."
    if seconds_since_probes < _MEASURING_SECONDS:
        return "The workers and their links are being measured."
    if any(program["waiting"] or program["running"] for program in queue):
        return "Jobs are in the queue, and no worker has reported on one yet."
    if not queue:
        return "Nothing is running: the workers wait for jobs."
    who = f"{len(queue)} programs are connected and send"
    if len(queue) == 1:
        who = f"{queue[0]['program']} is connected and sends"
    return f"{who} no jobs. If a model is computed on the master, ap.explain says why."


def _was_just_lost(worker: dict[str, Any]) -> bool:
    marks = worker["marks"][-_JUDGED_TICKS:]
    return PRESENT + LOST in marks or HOLDING + LOST in marks


def _works(worker: dict[str, Any], tick: int) -> bool:
    is_reported = worker["computing"][tick] or worker["transferring"][tick]
    return bool(is_reported or worker["marks"][tick] == HOLDING)


def _shares(worker: dict[str, Any], ticks: range) -> _Shares | None:
    """Of the ticks in which it was there."""
    marks = worker["marks"]
    seen = [tick for tick in ticks if marks[tick] == PRESENT or _works(worker, tick)]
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


def _blame(ready: list[dict[str, Any]], ticks: range, waiting: int, *, after_loss: bool) -> str:
    shares = {w["name"]: found for w in ready if (found := _shares(w, ticks))}
    used = {name: share for name, share in shares.items() if any(share)}
    remote = {w["name"]: used[w["name"]] for w in ready if w["is_remote"] and w["name"] in used}
    if verdict := _straggler(used, remote, waiting) or _slow_link(remote):
        return verdict
    mean = _mean(used.values())
    if len(used) < len(shares) and mean.waiting < _BUSY:
        only = f"{', '.join(used)} {'is' if len(used) == 1 else 'are'}"
        if not waiting and mean.holding > _IDLE:
            return f"There are fewer jobs than workers: only {only} busy."
        return f"Only {only} used: the other workers are given no jobs."
    return _largest_share(_mean(shares.values()), after_loss=after_loss)


def _straggler(used: dict[str, _Shares], remote: dict[str, _Shares], waiting: int) -> str | None:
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
    """The center's workers have no link, and would hide that of the others."""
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
