"""Shares out the last batches so that all workers end together."""

import heapq
import time
from collections.abc import Sequence

# With more batches than this for each worker, the rounding of a share no longer matters.
_FEW = 32
# A worker without a share gets one batch once it has idled for this many times what that costs. A
# worker that really is so slow then holds the others up for a tenth of the time, and ever less.
_PATIENCE_RATIO = 10


def fair_share(left: int, pace: float, busy: float, others: Sequence[tuple[float, float]]) -> int:
    """Returns how many of the batches that are `left` a worker takes.

    It and each of the `others` has a pace in seconds per batch, and the seconds for which it is
    still busy. Each batch goes to whoever would finish it first (list scheduling).
    """
    workers = [(pace, busy), *others]
    if left > _FEW * len(workers):
        end = (left + sum(b / p for p, b in workers)) / sum(1 / p for p, _ in workers)
        return max(round((end - busy) / pace), 0)
    ends, share = sorted((b + p, number, p) for number, (p, b) in enumerate(workers)), 0
    for _ in range(left):
        end, number, seconds = ends[0]
        heapq.heapreplace(ends, (end + seconds, number, seconds))
        share += number == 0
    return share


class Retrial:
    """Now and then gives one batch to a worker that seems too slow for any share.

    Its pace may be a bad guess, or that of one stalled batch. Only another batch can correct it.
    """

    def __init__(self) -> None:
        self._idle_since = time.monotonic()
        # How many such batches it has had since its last share.
        self.tries = 0

    def note_work(self) -> None:
        """Records that the worker has just finished some batches."""
        self._idle_since = time.monotonic()

    def revise(self, share: int, seconds: float) -> int:
        """Returns an idle worker's `share`, or 1 if it is due for a batch that costs `seconds`."""
        if share:
            self.tries = 0
        elif time.monotonic() - self._idle_since >= _PATIENCE_RATIO * 2**self.tries * seconds:
            self.tries += 1
            return 1
        return share
