"""Finds the integers that count a loop's steps, such as `global_step`.

A warm-up or an interval may depend on one. So on each replica it follows the epoch's position, as a
scheduler does, and afterwards it has counted every batch.
"""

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
