"""Trains on the master the batches that were meant for the workers."""

from typing import Any

from torch.utils.data import DataLoader

from add_package.training import param_groups
from add_package.training.coordinator.batch_queue import Batch
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.train_step import TrainStep


class LocalFallback:
    """Loads batches from the `BatchQueue` as the user's loader would, and trains them."""

    def __init__(
        self, loader: DataLoader[Any], step: TrainStep, metrics: EpochMetrics, is_scheduled: bool
    ) -> None:
        """`is_scheduled` says that a scheduler has moved the optimizer on past these batches."""
        self._train_step, self._metrics, self._is_scheduled = step, metrics, is_scheduled
        # How many batches keep the loader's processes busy.
        self.width = max(loader.num_workers, 1)
        self._indices: list[Any] = []
        sampling: dict[str, Any] = {"batch_sampler": self._indices}
        if loader.batch_sampler is None:
            sampling = {"sampler": self._indices, "batch_size": None}
        # It has the user's options, because a data set may need its `worker_init_fn`.
        self._loader = DataLoader(
            loader.dataset,
            **sampling,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.num_workers > 0,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            generator=loader.generator,
        )

    def train(self, batches: list[Batch]) -> None:
        """Trains each batch with its own settings, and then restores the scheduler's latest."""
        optimizer = self._train_step.optimizer
        self._indices[:] = [batch.indices for batch in batches]
        for loaded, batch in zip(self._loader, batches, strict=True):
            settings = batch.settings if self._is_scheduled else []
            pairs = zip(optimizer.param_groups, settings, strict=False)
            latest = [{name: group[name] for name in values} for group, values in pairs]
            param_groups.update(optimizer, settings)
            try:
                self._metrics.add_step(*self._train_step.run(loaded))
            finally:
                param_groups.update(optimizer, latest)

    def close(self) -> None:
        """Ends the loader's processes, which a traceback would otherwise keep."""
        del self._loader
