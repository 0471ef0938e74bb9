"""An epoch's batches that nobody has, and the learning rates that go with them."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch

from add_package.training import param_groups
from add_package.training.messages import Settings

# For an array of indices, which of them a worker has.
Availability = Callable[[numpy.ndarray[Any, Any]], numpy.ndarray[Any, Any]]


class Batch(NamedTuple):
    indices: Any
    settings: Settings


class Batches:
    def __init__(
        self,
        indices: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        *,
        may_regroup: bool,
        state_in_groups: Container[tuple[int, str]] = (),
    ) -> None:
        """`may_regroup` if it does not matter which samples share a batch. `state_in_groups` has
        the values that the optimizer is known to set itself, by group and name."""
        self._indices, self._optimizer, self._scheduler = deque(indices), optimizer, scheduler
        self._returned_settings: deque[Settings] = deque()
        # The learning rates, and whatever else the scheduler has changed. What the optimizer itself
        # changes in its groups, when this computer trains a batch, is no setting for the copies.
        self._settings: Settings = [
            {"lr": group["lr"]} if "lr" in group and (number, "lr") not in state_in_groups else {}
            for number, group in enumerate(param_groups.snapshot(optimizer))
        ]
        self._may_regroup = may_regroup

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, count: int, availability: Availability | None = None) -> list[Batch]:
        """The next in the sampler's order; of those that are available, if that is given."""
        count = min(count, len(self))
        if count and availability:
            count = self._bring_forward(count, availability)
        return [Batch(self._indices.popleft(), self._next_settings()) for _ in range(count)]

    def give_back(self, batches: list[Batch]) -> None:
        self._indices.extendleft(batch.indices for batch in reversed(batches))
        self._returned_settings.extendleft(batch.settings for batch in reversed(batches))

    def _bring_forward(self, count: int, availability: Availability) -> int:
        if not self._may_regroup:
            return 0
        flat = list(chain.from_iterable(self._indices))
        if set(map(type, flat)) != {int}:
            return 0
        indices, ends = numpy.array(flat), numpy.cumsum(list(map(len, self._indices)))
        found = numpy.flatnonzero(availability(indices))
        if count := int(numpy.searchsorted(ends[:count], len(found), "right")):
            chosen = found[: ends[count - 1]]
            ordered = numpy.concatenate([indices[chosen], numpy.delete(indices, chosen)])
            self._indices = deque(part.tolist() for part in numpy.split(ordered, ends[:-1]))
        return count

    def _next_settings(self) -> Settings:
        """The scheduler runs here, on the user's own optimizer, a little ahead of the workers."""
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
