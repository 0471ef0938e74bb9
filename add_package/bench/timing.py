"""How contestants are timed."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def median_seconds(
    contestants: dict[str, Callable[[], _T]], rounds: int
) -> tuple[dict[str, float], dict[str, _T]]:
    """Each one's median time after one call to warm up, and its last result.

    They take turns, because a machine's speed drifts by more than they may differ.
    """
    results = {name: run() for name, run in contestants.items()}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, run in contestants.items():
            started = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(seconds) for name, seconds in times.items()}, results
