"""One sentence on what limits the run, from the workers' timelines."""

from statistics import fmean
from typing import Any, NamedTuple

from add_package.broker.bulletin import TICK_SECONDS
from add_package.dashboard.timeline import HOLDING, LOST, PRESENT

_JUDGED_TICKS = round(15 / TICK_SECONDS)
# With an empty queue, a run has ended once the workers have been quiet for this long.
_QUIET_TICKS = round(4 / TICK_SECONDS)


class _Shares(NamedTuple):
    """Of one worker's time."""

    computing: float
    transferring: float

    @property
    def waiting(self) -> float:
        return max(1 - self.computing - self.transferring, 0)


def what_limits(workers: list[dict[str, Any]], unanswered: int) -> str:
    """`workers` are as `Fleet` describes them."""
    ready = [worker for worker in workers if worker["state"] == "ready"]
    if not ready:
        return "No worker is ready, so nothing can run."
    active = [tick for tick in range(-_JUDGED_TICKS, 0) if any(_works(w, tick) for w in ready)]
    if not unanswered and not (active and active[-1] >= -_QUIET_TICKS):
        return "Nothing is running: the workers wait for jobs."
    if not active:
        return "Jobs are in the queue, and no worker has reported on one yet."
    ticks = range(active[0], active[-1] + 1)
    shares = {w["name"]: found for w in ready if (found := _shares(w, ticks))}
    return _blame(shares, [worker["name"] for worker in workers if _was_just_lost(worker)])


def _was_just_lost(worker: dict[str, Any]) -> bool:
    marks = worker["marks"][-_JUDGED_TICKS:]
    return PRESENT + LOST in marks or HOLDING + LOST in marks


def _works(worker: dict[str, Any], tick: int) -> bool:
    is_reported = worker["computing"][tick] or worker["transferring"][tick]
    return bool(is_reported or worker["marks"][tick] == HOLDING)


def _shares(worker: dict[str, Any], ticks: range) -> _Shares | None:
    """Of the ticks in which it was there. A job that has not ended counts as computing."""
    marks = worker["marks"]
    seen = [tick for tick in ticks if marks[tick] == PRESENT or _works(worker, tick)]
    if not seen:
        return None
    computing, transferring = worker["computing"], worker["transferring"]
    return _Shares(
        fmean(100 - transferring[t] if marks[t] == HOLDING else computing[t] for t in seen) / 100,
        fmean(transferring[t] for t in seen) / 100,
    )


def _blame(shares: dict[str, _Shares], just_lost: list[str]) -> str:
    name, busiest = min(shares.items(), key=lambda item: item[1].waiting)
    others = [share.waiting for other, share in shares.items() if other != name]
    if others and busiest.waiting < 0.25 and fmean(others) > 0.5:
        culprit = f"The link to {name}" if busiest.transferring > busiest.computing else name
        return (
            f"{culprit} limits the run: it is busy {1 - busiest.waiting:.0%} of the time, "
            f"while the other workers wait for {fmean(others):.0%} of theirs."
        )
    mean = _Shares(*map(fmean, zip(*shares.values(), strict=True)))
    if mean.computing >= max(mean.transferring, mean.waiting):
        return (
            f"Computing limits the run: the workers compute {mean.computing:.0%} of the time, "
            "so more or faster workers would help."
        )
    if mean.transferring >= mean.waiting:
        return (
            f"The link limits the run: transfers hold the workers up {mean.transferring:.0%} of "
            "the time, so a faster network or more work for each byte would help."
        )
    if just_lost:
        return (
            f"The loss of {', '.join(just_lost)} limits the run: the workers waited "
            f"{mean.waiting:.0%} of the time, and lost jobs run again."
        )
    return (
        f"The master limits the run: the workers wait for jobs {mean.waiting:.0%} of the time, "
        "so larger batches or less work between the calls would help."
    )
