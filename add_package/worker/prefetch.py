"""What a worker asks for next, given how its jobs have gone.

Fetching ahead hides the link, and batches hide the cost of a round trip. But a task that is held
here can be neither cancelled nor run by a worker that is free. So tasks are fetched ahead only
where their family has shown that it pays, and go back when one of them breaks that promise.
"""

import threading
from typing import NamedTuple

from add_package.broker.jobs import TILE_FAMILY
from add_package.broker.worker_queue import Claim, ClaimRequest

_BATCH_SECONDS, _MAX_BATCH = 0.02, 128
_QUICK_SECONDS = 0.05
# A slower task is fetched ahead if its transfers take this share of its time.
_TRANSFER_SHARE = 0.05
_FAMILIES = 16


class _Family(NamedTuple):
    seconds: float
    # 0 if it is not worth fetching ahead.
    batch: int


class PrefetchPolicy:
    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        # The seconds by which each master is ahead of the others.
        self._debts: dict[str, float] = {}
        self._lock = threading.Lock()

    def request(self, *, idle: bool) -> ClaimRequest:
        with self._lock:
            batches = {
                name: family.batch for name, family in self._families.items() if family.batch
            }
            overserved = sorted(self._debts, key=self._debts.__getitem__)
        return ClaimRequest(idle, overserved, {TILE_FAMILY: 1, **batches})

    def batch(self, claim: Claim) -> int:
        """How many such jobs are claimed at once. 0 if no transfer should overlap this one."""
        family = self._families.get(claim.family)
        return family.batch if family else int(not claim.is_task)

    def patience(self, claim: Claim) -> float | None:
        """The seconds after which the jobs behind this task should go to other workers."""
        if not claim.is_task:
            return None  # A tile that is late is raced by its master.
        family = self._families.get(claim.family)
        return _QUICK_SECONDS + (3 * family.seconds if family else 0)

    def note(self, claim: Claim, seconds: float, transfer_seconds: float) -> None:
        with self._lock:
            self._charge(claim.master, seconds)
            if not claim.is_task:
                return
            before = self._families.pop(claim.family, _Family(seconds, 0))
            # Quick to believe bad news, and slow to believe good news.
            mean = max(seconds, 0.8 * before.seconds + 0.2 * seconds)
            fitting = int(_BATCH_SECONDS / max(mean, transfer_seconds, 1e-6))
            pays = mean < max(_QUICK_SECONDS, transfer_seconds / _TRANSFER_SHARE)
            batch = max(min(fitting, before.batch + 1, _MAX_BATCH), 1) if pays else 0
            self._families[claim.family] = _Family(mean, batch)
            if len(self._families) > _FAMILIES:
                del self._families[next(iter(self._families))]

    def _charge(self, master: str, seconds: float) -> None:
        """Masters get equal time, not equal turns. Only the last jobs or second are held
        against one, so a newcomer does not shut out a master that had the cluster to itself."""
        own = min(self._debts.get(master, 0) + seconds, max(2 * seconds, 1.0))
        self._debts = {m: debt - seconds for m, debt in self._debts.items() if debt > seconds}
        self._debts[master] = own
