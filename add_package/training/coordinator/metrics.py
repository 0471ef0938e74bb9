"""What an epoch has done so far, and its progress bar."""

import time
from collections import Counter

import torch

from add_package.reporting.progress import Progress

_MASTER = "this computer"
_SHOW_SECONDS = 0.2


class EpochMetrics:
    def __init__(self, batches: int | None) -> None:
        self.batches = 0
        self._samples: Counter[str] = Counter()
        self._loss_sum = 0.0
        # The master's own, which stay on the device until they are needed.
        self._unread: list[tuple[torch.Tensor, int]] = []
        self._started = self._shown = time.monotonic()
        self._progress = Progress("train_epoch", batches, "batch")

    def add_step(self, loss: torch.Tensor, samples: int) -> None:
        self._unread.append((loss, samples))
        self.add(_MASTER, 1, samples, 0.0)

    def add(self, worker: str, batches: int, samples: int, loss_sum: float) -> None:
        self.batches += batches
        self._samples[worker] += samples
        self._loss_sum += loss_sum
        if (now := time.monotonic()) - self._shown > _SHOW_SECONDS:
            self._shown = now
            self._progress.show(self.batches, str(self))

    def mean_loss(self) -> float:
        """It waits for the device."""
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
