"""How contestants are timed."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def median_seconds(
    contestants: dict[str, Callable[[], _T]],
    rounds: int,
    inspect: Callable[[str, _T], None] = lambda name, result: None,
    warm_ups: int = 1,
) -> tuple[dict[str, float], dict[str, _T]]:
    """Each one's median time, and its last result. `inspect` sees every result, off the clock.

    They take turns, because a machine's speed drifts by more than they may differ.
    """
    results: dict[str, _T] = {}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(warm_ups + rounds):
        for name, run in contestants.items():
            started = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - started)
            inspect(name, results[name])
    return {name: statistics.median(all_[warm_ups:]) for name, all_ in times.items()}, results
