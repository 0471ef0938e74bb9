"""Shares out the last batches so that all workers end together."""

import heapq
from collections.abc import Sequence

# With more batches than this for each worker, the rounding of a share no longer matters.
_FEW = 32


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
