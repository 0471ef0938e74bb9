"""Doing the same for several hosts at once."""

import threading
from collections.abc import Callable, Iterable


def in_parallel(calls: Iterable[Callable[[], None]]) -> None:
    """Not a thread pool, which would hold up Ctrl-C and the program's exit for a silent host."""
    threads = [threading.Thread(target=call, daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            thread.join(0.2)
