"""Finds the jobs that Redis has lost. This is the queue's only mechanism of recovery.

Each heartbeat counts the jobs that Redis holds and, in the same script, pushes a mark through the
master's inbox, like the marker of a Chandy-Lamport snapshot. When the mark arrives, every job that
was sent before it must have been answered, leased or queued. If some were not, the queued jobs are
recalled, and all are sent again. That covers broken connections, evicted keys, a restarted server
and a master that slept past its keys' expiry.
"""

from collections import deque
from typing import NamedTuple

from add_package.broker.open_jobs import OpenJobs

# Marks that are lost never arrive. This many heartbeats are 16 seconds of a busy master's.
_PENDING_AUDITS = 64


class Audit(NamedTuple):
    """What one heartbeat found in Redis."""

    mark: bytes
    # The jobs that had been sent and were not leased, each with the number of that sending.
    unleased: dict[str, int]
    # How many jobs lay in the master's lists.
    queued: int
    # The jobs that this heartbeat took out of the lists, and that therefore have not run.
    recalled: set[str]


class Auditor:
    """Keeps each heartbeat's audit until its mark arrives."""

    def __init__(self, jobs: OpenJobs) -> None:
        self._jobs = jobs
        self._audits: deque[Audit] = deque(maxlen=_PENDING_AUDITS)

    def begin(self, mark: bytes, leased: set[str], queued: int, recalled: set[str]) -> None:
        """Notes what a heartbeat found, when it pushed this mark."""
        unleased = {key: number for key, number in self._jobs.sent.items() if key not in leased}
        self._audits.append(Audit(mark, unleased, queued, recalled))

    def finish(self, mark: bytes) -> None:
        """Sends the missing jobs again, or asks for a recall if it cannot tell which they are."""
        jobs, audit = self._jobs, next((a for a in self._audits if a.mark == mark), None)
        if audit is None:
            return
        self._audits.remove(audit)
        unanswered = [key for key, number in audit.unleased.items() if jobs.sent.get(key) == number]
        if audit.queued == 0:
            for job_id in unanswered:
                jobs.by_id[job_id].may_have_run |= job_id not in audit.recalled
                jobs.send(jobs.by_id[job_id])
        elif len(unanswered) > audit.queued:
            jobs.needs_recall = True
