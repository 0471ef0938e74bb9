"""What an epoch has done so far, and its progress bar."""

import logging
import time
from collections import Counter

import torch

from add_package.reporting.progress import Progress
from add_package.training.messages import RoundReport

# At the level DEBUG, it gets one record for each merged round. docs/training.md describes that.
round_log = logging.getLogger("add_package.training.rounds")

_MASTER = "this computer"
# Showing the loss waits for the device, so it happens only as often as a person can read it.
_SHOW_SECONDS = 0.2


class EpochMetrics:
    """Adds up an epoch's loss and each worker's samples. Its `str` is the progress bar's note."""

    def __init__(self, batches: int | None) -> None:
        self.batches = 0
        self._samples: Counter[str] = Counter()
        self._loss_sum = 0.0
        # The master's own losses, which stay on the device until they are needed.
        self._unread: list[tuple[torch.Tensor, int]] = []
        self._started = self._shown = time.monotonic()
        self._progress = Progress("train_epoch", batches, "batch")

    def add_step(self, loss: torch.Tensor, samples: int) -> None:
        """Counts a batch that the master has trained."""
        self._unread.append((loss, samples))
        self._count(_MASTER, 1, samples)

    def add_round(self, worker: str, report: RoundReport) -> None:
        """Counts a round that has been merged."""
        self._loss_sum += report.loss_sum
        self._count(worker, report.batches, report.samples)
        loss = report.loss_sum / max(report.samples, 1)
        round_log.debug("%s trained %d batches, with a loss of %.4g.", worker, report.batches, loss)

    def _count(self, worker: str, batches: int, samples: int) -> None:
        self.batches += batches
        self._samples[worker] += samples
        if (now := time.monotonic()) - self._shown > _SHOW_SECONDS:
            self._shown = now
            self._progress.show(self.batches, str(self))

    def mean_loss(self) -> float:
        """Returns the mean loss per sample so far. It waits for the device."""
        self._loss_sum += sum(loss.item() * samples for loss, samples in self._unread)
        self._unread.clear()
        return self._loss_sum / max(self._samples.total(), 1)

    def close(self) -> None:
        self._progress.close()

    def __str__(self) -> str:
        total = max(self._samples.total(), 1)
        rate = total / max(time.monotonic() - self._started, 1e-6)
        workers = sorted((name, n) for name, n in self._samples.items() if name != _MASTER and n)
        shares = ", ".join(f"{name} {count / total:.0%}" for name, count in workers)
        how = f"averaged, not exact: {shares}" if shares else f"on {_MASTER}"
        return f"loss {self.mean_loss():.4f}, {rate:,.0f} samples/s, {how}"
