"""Finds the integers that count a loop's steps, such as `global_step`.

A warm-up or an interval may depend on one. So on each replica it follows the epoch's position, as a
scheduler does, and afterwards it has counted every batch. One that later turns out to be reset, as
for gradient accumulation, is a *stray*: each replica then has its own.
"""

import collections
import contextlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch.optim import Optimizer

from add_package.replication.reachable import Reached, assign, contents, name_of


class Counter(NamedTuple):
    """An attribute, item or variable that goes up by one in each step."""

    name: str
    owner: Any
    key: Any

    def get(self) -> Any:
        return contents(self.owner).get(self.key)

    def set(self, value: int) -> None:
        assign(self.owner, self.key, value)


class Deviations(NamedTuple):
    """Where some steps have not added one to a counter. The keys are the counters' indices."""

    # How many of them have left it as it was.
    skips: dict[int, int]
    # The value with which it has strayed.
    strays: dict[int, Any]


class Counting:
    """Makes the counters of one copy of a step follow the epoch's position."""

    def __init__(self, counters: list[Counter]) -> None:
        self._counters = counters
        # Their values at the position 0.
        self.first: list[int] = [counter.get() for counter in counters]
        self.strays: dict[int, Any] = {}
        self._skips = collections.Counter[int]()

    def _followed(self) -> list[tuple[int, Counter]]:
        return [(i, counter) for i, counter in enumerate(self._counters) if i not in self.strays]

    @contextlib.contextmanager
    def at(self, position: int) -> Iterator[None]:
        """Encloses the step of one batch."""
        for index, counter in (followed := self._followed()):
            counter.set(self.first[index] + position)
        yield
        for index, counter in followed:
            if _is(value := counter.get(), self.first[index] + position):
                self._skips[index] += 1
            elif not _is(value, self.first[index] + position + 1):
                self.strays[index] = value

    def take_deviations(self) -> Deviations:
        """Returns the skips since the last call, and all strays."""
        skips, self._skips = dict(self._skips), collections.Counter()
        return Deviations(skips, dict(self.strays))

    def add(self, deviations: Deviations) -> None:
        """Takes over what another copy has seen."""
        self._skips.update(deviations.skips)
        for index in deviations.strays.keys() - self.strays.keys():
            self.strays[index] = deviations.strays[index]
            self._counters[index].set(self.strays[index])

    def finish(self, batches: int) -> None:
        """Sets the counters to what so many steps have made of them."""
        for index, counter in self._followed():
            counter.set(self.first[index] + batches - self._skips[index])

    def stray_names(self) -> set[str]:
        return {self._counters[index].name for index in self.strays}


def _integers(reached: list[Reached]) -> Iterator[tuple[Counter, int]]:
    for name, item, held in reached:
        if not isinstance(item, Optimizer | tuple):
            for key, value in held.items():
                if type(value) is int:
                    yield Counter(name_of(name, item, key), item, key), value


def advanced_by(steps: int, before: list[Reached]) -> set[str]:
    """Names the integers that have gone up by `steps` since that walk. One step proves nothing."""
    now = {id(item): contents(item) for _, item, held in before if int in map(type, held.values())}
    counted = (
        c for c, value in _integers(before) if _is(now[id(c.owner)].get(c.key), value + steps)
    )
    return {counter.name for counter in counted} if steps > 1 else set()


def _is(value: Any, number: int) -> bool:
    return type(value) is int and value == number


def named(names: Collection[str], reached: list[Reached]) -> list[Counter]:
    """Returns the counters that `advanced_by` has named, in a walk of this epoch."""
    return [counter for counter, _ in _integers(reached) if counter.name in names] if names else []
