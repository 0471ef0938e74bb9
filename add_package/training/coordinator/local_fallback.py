"""Trains on this computer the batches that were meant for the workers."""

from typing import Any

from torch.utils.data import DataLoader

from add_package.training.coordinator.batch_queue import Batch
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.train_step import TrainStep


class Fallback:
    def __init__(
        self,
        loader: DataLoader[Any],
        stepper: TrainStep,
        tally: EpochMetrics,
        *,
        is_scheduled: bool,
    ) -> None:
        """`is_scheduled` if a scheduler has gone past these batches, and changed the optimizer."""
        self._stepper, self._tally, self._is_scheduled = stepper, tally, is_scheduled
        # How many batches keep the loader's processes busy.
        self.width = max(loader.num_workers, 1)
        self._indices: list[Any] = []
        sampling: dict[str, Any] = {"batch_sampler": self._indices}
        if loader.batch_sampler is None:
            sampling = {"sampler": self._indices, "batch_size": None}
        # It loads as the user's does: a data set may need its `worker_init_fn`.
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
        self._indices[:] = [batch.indices for batch in batches]
        for loaded, batch in zip(self._loader, batches, strict=True):
            groups = self._stepper.optimizer.param_groups
            pairs = list(zip(groups, batch.settings, strict=True)) if self._is_scheduled else []
            latest = [{name: group[name] for name in values} for group, values in pairs]
            for group, values in pairs:
                group.update(values)
            try:
                self._tally.add_step(*self._stepper.step(loaded))
            finally:
                for (group, _), values in zip(pairs, latest, strict=True):
                    group.update(values)

    def close(self) -> None:
        """Ends the loader's processes, which a traceback would otherwise keep."""
        del self._loader
