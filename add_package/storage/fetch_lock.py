"""Lets one worker of a host fetch a blob while the others wait, so that it crosses the link once.

The lock only saves bytes: files are written atomically, so nothing breaks without it.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

# The holder touches a file this often. Six missed beats are more than a busy host explains, and
# still short against the transfer that waiting saves.
_HEARTBEAT_SECONDS, _STALLED_SECONDS = 0.5, 3.0


@contextlib.contextmanager
def fetch_lock(path: Path) -> Iterator[None]:
    """Holds the lock file `path`, or goes on without it if that fails or its holder has stalled.

    A holder stalls when it is suspended, or when its task keeps the GIL.
    """
    import filelock  # It takes a while, and only workers need it.

    lock, done, heartbeat = filelock.FileLock(path), threading.Event(), path.with_suffix(".alive")

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(_HEARTBEAT_SECONDS):
                heartbeat.touch()

    seen, since = None, time.monotonic()
    with contextlib.suppress(OSError):
        while not lock.is_locked and time.monotonic() - since < _STALLED_SECONDS:
            with contextlib.suppress(filelock.Timeout):
                lock.acquire(timeout=_HEARTBEAT_SECONDS, poll_interval=0.01)
                threading.Thread(target=beat, daemon=True).start()
            if (latest := heartbeat.exists() and heartbeat.stat().st_mtime_ns) != seen:
                seen, since = latest, time.monotonic()
    try:
        yield
    finally:
        done.set()
        lock.release()
