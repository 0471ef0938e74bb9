"""An epoch's batches that no replica has yet, and the learning rates that go with them."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch

from add_package.training import param_groups
from add_package.training.param_groups import GroupValues

# Takes an array of indices, and returns for each whether a replica has that sample.
SampleFilter = Callable[[numpy.ndarray[Any, Any]], numpy.ndarray[Any, Any]]


class Batch(NamedTuple):
    """The indices of a batch's samples, and the optimizer's settings for its step."""

    indices: Any
    settings: GroupValues


class BatchQueue:
    """Hands out batches in the sampler's order, and steps the scheduler once for each."""

    def __init__(
        self,
        indices: Iterable[Any],
        settings: GroupValues,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        may_regroup: bool,
    ) -> None:
        """`may_regroup` says that it does not matter which samples share a batch."""
        self._indices, self._optimizer, self._scheduler = deque(indices), optimizer, scheduler
        # The learning rates, and whatever else the scheduler has changed. What the optimizer itself
        # changes in its groups, when the master trains a batch, is no setting for the replicas.
        self._settings, self._may_regroup = settings, may_regroup
        self._returned_settings: deque[GroupValues] = deque()

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, count: int, is_available: SampleFilter | None = None) -> list[Batch]:
        """Removes and returns up to `count` batches. With a filter, they have only its samples."""
        count = min(count, len(self))
        if count and is_available:
            count = self._bring_forward(count, is_available)
        return [Batch(self._indices.popleft(), self._next_settings()) for _ in range(count)]

    def give_back(self, batches: list[Batch]) -> None:
        """Puts batches that were not trained back at the front."""
        self._indices.extendleft(batch.indices for batch in reversed(batches))
        self._returned_settings.extendleft(batch.settings for batch in reversed(batches))

    def _bring_forward(self, count: int, is_available: SampleFilter) -> int:
        """Fills up to `count` batches at the front with available samples, and returns how many."""
        flat = list(chain.from_iterable(self._indices)) if self._may_regroup else []
        if set(map(type, flat)) != {int}:
            return 0
        indices, ends = numpy.array(flat), numpy.cumsum(list(map(len, self._indices)))
        found = numpy.flatnonzero(is_available(indices))
        if count := int(numpy.searchsorted(ends[:count], len(found), "right")):
            chosen = found[: ends[count - 1]]
            ordered = numpy.concatenate([indices[chosen], numpy.delete(indices, chosen)])
            self._indices = deque(part.tolist() for part in numpy.split(ordered, ends[:-1]))
        return count

    def _next_settings(self) -> GroupValues:
        """Returns the next batch's settings, and steps the scheduler on the user's own optimizer.

        So the scheduler is a little ahead of the workers.
        """
        if self._returned_settings:
            return self._returned_settings.popleft()
        settings = [dict(group) for group in self._settings]
        if self._scheduler:
            before = param_groups.snapshot(self._optimizer)
            self._scheduler.step()
            after = param_groups.snapshot(self._optimizer)
            for number, name in param_groups.differences(before, after):
                settings[number].setdefault(name, before[number].get(name, after[number][name]))
                self._settings[number][name] = after[number][name]
        return settings
