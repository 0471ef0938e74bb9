"""What the job loop expects of the code that handles one kind of job.

A job runs in three parts, each on its own thread, and each returns the next.
"""

from collections.abc import Callable
from typing import Any, Protocol

from add_package.broker.worker_queue import Claim
from add_package.storage.host_cache import Fetch as Fetch
from add_package.wire.blob import Blob

# Gives the result's body and payload.
Finish = Callable[[], tuple[dict[str, Any], Blob | None]]
Compute = Callable[[], Finish]
Prepare = Callable[[Claim, Fetch], Compute]

# The kind of job that runs the user's code, and so may do anything for any time.
TASK = "task"


class Sweepable(Protocol):
    """Something that lasts between jobs, and is tidied every second or two."""

    def sweep(self, live_digests: Callable[[str], set[bytes] | None]) -> None:
        """`live_digests` says what a master wants kept, or None if it is gone."""
