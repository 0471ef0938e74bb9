"""The interface through which jobs reach workers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from add_package.broker.master_status import StatusCollector
from add_package.broker.roster import Worker
from add_package.broker.submission import Completions, Submission


class Transport(ABC):
    """Carries jobs to workers. `MasterQueue` does that through Redis, and `ExecutorTransport`
    through another system's Executor."""

    # The live workers that speak our protocol, as far as is known.
    workers: list[Worker]
    # Whether a job can be pinned to a worker, which keeps a tile's state for the next job.
    keeps_state = True
    # Whether this master runs on the center, so that the center's workers are not across a link.
    is_at_center = True
    # Where runs are listed for a dashboard, if one can see this transport.
    status: StatusCollector | None = None

    @abstractmethod
    def submit(self, submission: Submission, reply_to: Completions) -> None:
        """Sends a job without waiting. It runs at least once, and completes exactly once."""

    @abstractmethod
    def cancel(self, submissions: Iterable[Submission]) -> None:
        """Stops jobs, running or not. Their completions may still arrive for a moment."""
