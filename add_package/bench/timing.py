"""Times several ways of doing the same work against each other."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def median_seconds(
    calls: dict[str, Callable[[], _T]],
    rounds: int,
    inspect: Callable[[str, _T], None] = lambda name, result: None,
    warm_ups: int = 1,
) -> tuple[dict[str, float], dict[str, _T]]:
    """Returns each call's median time and its last result, both by name.

    The calls take turns, because a machine's speed drifts by more than they may differ. `inspect`
    sees every result, off the clock.
    """
    results: dict[str, _T] = {}
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(warm_ups + rounds):
        for name, run in calls.items():
            started = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - started)
            inspect(name, results[name])
    return {name: statistics.median(times[name][warm_ups:]) for name in calls}, results
