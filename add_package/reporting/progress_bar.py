"""A progress bar for long work, on a terminal or in a notebook. In a pipe it is silent."""

import contextlib
import sys
import threading
import time
from typing import Any

# Work that ends sooner gets no bar, which would only flicker. A longer wait would look like a hang.
_DELAY_SECONDS = 1.0


class ProgressBar:
    """A tqdm bar on stderr, which appears only once the work has lasted for a while."""

    def __init__(self, name: str, unit: str) -> None:
        self._options = {"desc": name, "unit": unit, "unit_scale": unit == "B"}
        self._started: float | None = time.monotonic()
        self._bar: Any = None

    def show(self, done: int, total: int | None, note: str) -> None:
        """Sets how many items are done, and of how many. A bar that cannot be drawn is given up."""
        try:
            self._draw(done, total, note)
        except Exception:  # `sys.stderr` may be closed, or the user's own object with only `write`.
            self._started = None
            self.close()

    def _draw(self, done: int, total: int | None, note: str) -> None:
        if self._bar is None:
            if self._started is None or time.monotonic() - self._started < _DELAY_SECONDS:
                return
            if not _is_interactive():
                self._started = None
                return
            self._bar = _new_bar(initial=done, total=total, **self._options)
        self._bar.total = total
        if note:
            self._bar.set_postfix_str(note, refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        """Removes the bar. If the work goes on for a while, it appears again."""
        if self._bar is not None:
            with contextlib.suppress(Exception):
                self._bar.close()
        self._bar, self._started = None, self._started and time.monotonic()


def _is_interactive() -> bool:
    """Returns whether this is a notebook, or stderr is a terminal."""
    if "IPython" in sys.modules:  # A task may call this on a host that has no rich.
        from rich.console import Console

        if Console().is_jupyter:
            return True
    return bool(sys.stderr and sys.stderr.isatty())


def _new_bar(**options: Any) -> Any:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Bar.set_lock(threading.RLock())  # Its own lock would start a process.
    return Bar(leave=False, miniters=0, dynamic_ncols=True, **options)
