"""Decides what a worker claims next, given how its jobs have gone.

Prefetching hides the link, and batches hide the cost of a round trip. But a task that a worker
holds can be neither cancelled nor run by another that is free. So tasks are prefetched only once
their family has shown that it pays, and are given back when one of them takes unusually long.
"""

import threading
from collections import deque
from typing import NamedTuple

from add_package.broker.submission import TILE_FAMILY
from add_package.broker.worker_queue import Claim, ClaimRequest

# A batch holds this much work, and this many tasks at most. Larger ones would save more round
# trips, but would spread less evenly over the workers, and keep Redis longer in one script.
_BATCH_SECONDS, _MAX_BATCH = 0.02, 384
# On a link that answers slowly, it holds work for this many round trips. The next batch is claimed
# when half is left.
_BATCH_TRIPS = 4
# A batch of tiles is much smaller, since their inputs wait on the device.
_MAX_TILES = 6
# The round trip is the shortest of this many claims, so that a busy moment does not lengthen it.
_TIMED_CLAIMS = 8
# A task that is quicker than this is always prefetched: nobody notices a wait behind it.
_QUICK_SECONDS = 0.05
# A slower one is prefetched if its transfers take this share of its time. Less is not worth having.
_TRANSFER_SHARE = 0.05
# How many families are remembered. Every claim names them, so more would lengthen each.
_MAX_FAMILIES = 16


class _FamilyStats(NamedTuple):
    # Moving averages of its tasks' time, and of that of their values.
    seconds: float
    transfer_seconds: float
    # It is 0 if they are not worth prefetching.
    batch_size: int


class PrefetchPolicy:
    """Learns how long each family of tasks takes, and how much time each master has had."""

    def __init__(self) -> None:
        # The family that ran least recently is first.
        self._families: dict[str, _FamilyStats] = {}
        # The seconds of this worker's time by which each master is ahead of the others.
        self._leads: dict[str, float] = {}
        self._trips = deque[float](maxlen=_TIMED_CLAIMS)
        self.round_trip = 0.0
        # How many jobs that are no tasks make a batch.
        self._tiles = 1
        self._lock = threading.Lock()

    def request(self, *, idle: bool) -> ClaimRequest:
        """Returns what the next claim asks for."""
        with self._lock:
            sizes = {name: s.batch_size for name, s in self._families.items() if s.batch_size}
            overserved = sorted(self._leads, key=self._leads.__getitem__)
        return ClaimRequest(idle, overserved, {TILE_FAMILY: self._tiles, **sizes})

    def note_claim(self, seconds: float) -> None:
        """Learns from the time of a claim by an idle worker, whatever it has brought."""
        self._trips.append(seconds)
        self.round_trip = min(self._trips)

    @property
    def is_far(self) -> bool:
        """Whether waiting for a claim would cost much of a batch's time."""
        return self.round_trip > _BATCH_SECONDS / 10

    def batch_size(self, claim: Claim) -> int:
        """Returns how many such jobs are claimed at once, or 0 if nothing may overlap this one."""
        stats = self._families.get(claim.family)
        return stats.batch_size if stats else self._tiles * (not claim.is_task)

    def late_after(self, claim: Claim) -> float | None:
        """Returns the seconds after which the jobs behind this task should go to other workers."""
        if not claim.is_task:
            return None  # A tile that is late is raced by its master.
        stats = self._families.get(claim.family)
        return _QUICK_SECONDS + (3 * stats.seconds if stats else 0)

    def note(self, claim: Claim, seconds: float, transfer_seconds: float) -> None:
        """Learns from a job that has run, whose own values took `transfer_seconds`.

        A batch grows with each of its tasks, so that one quick task proves little.
        """
        with self._lock:
            self._charge(claim.master, seconds)
            if not claim.is_task:
                return
            before = self._families.pop(claim.family, _FamilyStats(seconds, transfer_seconds, 0))
            # The average jumps up at once after a slow task, and comes down gradually. A few
            # milliseconds prove nothing: the task may only have waited for a core.
            is_slow = seconds > _BATCH_SECONDS / 2
            mean = max(seconds * is_slow, 0.9 * before.seconds + 0.1 * seconds)
            transfer = 0.9 * before.transfer_seconds + 0.1 * transfer_seconds
            transfer = max(transfer_seconds * (transfer_seconds > _BATCH_SECONDS / 2), transfer)
            room = max(_BATCH_SECONDS, _BATCH_TRIPS * self.round_trip)
            fitting = int(room / max(mean, transfer, 1e-6))
            waiting = transfer + 2 * self.round_trip
            pays = mean < max(_QUICK_SECONDS, waiting / _TRANSFER_SHARE)
            grown = before.batch_size + (3 if self.is_far else 1)
            size = max(min(fitting, grown, _MAX_BATCH), 1) if pays else 0
            self._families[claim.family] = _FamilyStats(mean, transfer, size)
            if len(self._families) > _MAX_FAMILIES:
                del self._families[next(iter(self._families))]

    def note_tile(self, seconds: float) -> None:
        """Sizes the batches of tiles by the latest one. On a quick link they come one by one."""
        fitting = _BATCH_TRIPS * self.round_trip / max(seconds, 1e-6) if self.is_far else 1
        self._tiles = max(min(int(fitting), self._tiles + 1, _MAX_TILES), 1)

    def _charge(self, master: str, seconds: float) -> None:
        """Adds a job's time to its master's lead, so that masters get equal time, not equal turns.

        A lead is at most two jobs or one second, so that a newcomer does not shut out a master
        that has had the cluster to itself.
        """
        own = min(self._leads.get(master, 0) + seconds, max(2 * seconds, 1.0))
        if len(self._leads) > (master in self._leads):
            self._leads = {m: lead - seconds for m, lead in self._leads.items() if lead > seconds}
        self._leads[master] = own
