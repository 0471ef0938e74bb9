"""Notes the calls that a step makes to its schedulers, so that the master can make them instead.

Only the master's schedulers count. They say which learning rates go with each batch.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from add_package.replication.batches import detached


class SchedulerCall(NamedTuple):
    """One call of `step` on a scheduler, which is given by its index."""

    scheduler: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class SchedulerStub:
    """Stands for a scheduler on a replica."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer, self.last_epoch = optimizer, 0

    def step(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing. `intercepted` hides it while a batch is trained."""

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr


@contextlib.contextmanager
def intercepted(
    schedulers: Sequence[Any], instead: Callable[[int], None] | None = None
) -> Iterator[list[SchedulerCall]]:
    """Gives the list of calls within the block. Each is made too, or else `instead` is called."""
    calls: list[SchedulerCall] = []

    def step(index: int, real: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        calls.append(SchedulerCall(index, *detached((args, kwargs))))
        return instead(index) if instead else real(*args, **kwargs)

    own = [vars(scheduler).get("step") for scheduler in schedulers]
    try:
        for index, scheduler in enumerate(schedulers):
            vars(scheduler)["step"] = partial(step, index, scheduler.step)
        yield calls
    finally:
        for scheduler, method in zip(schedulers, own, strict=True):
            vars(scheduler).pop("step", None)
            vars(scheduler).update({"step": method} if method else {})
