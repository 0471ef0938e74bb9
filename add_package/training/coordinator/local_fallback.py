"""Trains on the master the batches that were meant for the workers."""

from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from add_package.replication.local_loading import LocalLoader
from add_package.training import param_groups, scheduler_calls
from add_package.training.coordinator.batch_queue import Batch
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.coordinator.schedule import Schedule
from add_package.training.freezing import FreezeWatch
from add_package.training.train_step import TrainStep


class LocalFallback:
    """Loads batches from the `BatchQueue` as the user's loader would, and trains them."""

    def __init__(
        self, loader: DataLoader[Any], step: TrainStep, metrics: EpochMetrics, watch: FreezeWatch
    ) -> None:
        self._step, self._metrics, self.loader = step, metrics, LocalLoader(loader)
        self._watch = watch

    def train(self, batches: list[Batch], schedule: Schedule) -> None:
        """Trains each batch at its own moment. The schedulers have already moved on past them."""
        step, loading = self._step, self.loader.load(batch.indices for batch in batches)
        for loaded, (position, _, moment) in zip(loading, batches, strict=True):
            settings = moment.settings if step.schedulers else []
            pairs = zip(step.param_groups, settings, strict=False)
            latest = [{name: group[name] for name in values} for group, values in pairs]
            param_groups.update(step, settings)
            try:
                advance = partial(self._advance, moment.next_settings)
                with (
                    schedule.counting.at(moment.number),
                    scheduler_calls.intercepted(step.schedulers, advance) as calls,
                ):
                    self._metrics.add_step(step.run(loaded), position)
                self._watch.note_batch()
            finally:
                param_groups.update(step, latest)
            schedule.note_trained(1, calls)

    def _advance(self, settings: param_groups.GroupValues, scheduler: int) -> None:
        param_groups.update(self._step, settings)
