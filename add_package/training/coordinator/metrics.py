"""What an epoch has done so far, for its caller, its progress bar and the dashboard."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from add_package import torch_compat
from add_package.reporting.loss_curve import LossCurve
from add_package.reporting.progress import MASTER, Progress

# At the level DEBUG, it gets one record for each merged round. docs/training.md describes that.
round_log = logging.getLogger("add_package.training.rounds")

# Returns the loss in a step's result, and for how many of some unit it counts.
LossOf = Callable[[Any], tuple[float, int]]

# Showing the loss waits for the device, so it happens only as often as a person can read it.
_SHOW_SECONDS = 0.2


def first_number(result: Any) -> tuple[float, int]:
    """Takes the first real number in a result for the loss of one batch."""
    for leaf in torch_compat.tree_leaves((result,)):
        is_tensor = torch.is_tensor(leaf) and leaf.numel() == 1 and leaf.is_floating_point()
        if is_tensor or isinstance(leaf, float):
            return float(leaf), 1
    return math.nan, 1


class EpochMetrics:
    """Collects the results, and each worker's share. Its `str` is the progress bar's note."""

    def __init__(self, progress: Progress, curve: LossCurve, loss_of: LossOf, unit: str) -> None:
        self.progress, self._curve = progress, curve
        self._loss_of, self._unit = loss_of, unit
        self._results: dict[int, Any] = {}
        self._counts: Counter[str] = Counter()
        self._loss_sum = 0.0
        # The master's own results, whose losses stay on the device until they are needed.
        self._unread: list[Any] = []
        self._started = self._shown = time.monotonic()

    @property
    def batches(self) -> int:
        return len(self._results)

    def results(self) -> list[Any]:
        """Returns the results in the order of their batches."""
        return [self._results[position] for position in sorted(self._results)]

    def add_step(self, result: Any, position: int | None = None) -> None:
        """Takes a batch that the master has trained. By default it is the next one."""
        self._results[self.batches if position is None else position] = result
        self._unread.append(result)
        self.progress.add(worker=MASTER)
        self._show()

    def add_round(self, worker: str, positions: Sequence[int], results: Sequence[Any]) -> None:
        """Takes a round that has been merged."""
        self._results.update(zip(positions, results, strict=False))
        loss = self._count(worker, results)
        self.progress.add(len(results), worker)
        self._show()
        round_log.debug("%s trained %d batches, with a loss of %.4g.", worker, len(results), loss)

    def _count(self, worker: str, results: Sequence[Any]) -> float:
        """Adds results to the totals, and returns their own mean loss."""
        losses = list(map(self._loss_of, results))
        total, count = sum(loss * count for loss, count in losses), sum(n for _, n in losses)
        self._loss_sum += total
        self._counts[worker] += count
        self._curve.add(total, count)
        return total / max(count, 1)

    def _show(self) -> None:
        if (now := time.monotonic()) - self._shown > _SHOW_SECONDS:
            self._shown = now
            self.progress.show(str(self))

    def mean_loss(self) -> float:
        """Returns the mean loss so far. It waits for the device."""
        self._count(MASTER, self._unread)
        self._unread.clear()
        return self._loss_sum / max(self._counts.total(), 1)

    def __str__(self) -> str:
        loss, total = self.mean_loss(), max(self._counts.total(), 1)
        rate = total / max(time.monotonic() - self._started, 1e-6)
        workers = sorted((name, n) for name, n in self._counts.items() if name != MASTER and n)
        shares = ", ".join(f"{name} {count / total:.0%}" for name, count in workers)
        how = f"averaged, not exact: {shares}" if shares else "on this computer"
        shown = "" if math.isnan(loss) else f"loss {loss:.4f}, "
        return f"{shown}{rate:,.{int(rate < 100)}f} {self._unit}/s, {how}"
