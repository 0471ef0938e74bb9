"""Steps the user's schedulers on the master, ahead of the workers, as often as their steps will."""

import warnings
from typing import Any

from add_package.training import param_groups
from add_package.training.counters import Counting
from add_package.training.messages import Moment
from add_package.training.param_groups import GroupValues
from add_package.training.scheduler_calls import SchedulerCall
from add_package.training.train_step import TrainStep


class Schedule:
    """Gives each batch its `Moment`.

    A scheduler that is stepped without arguments is stepped here as the batches are handed out, at
    the rate seen so far, and what the replicas report corrects that. Any other call is repeated
    when it is reported, which is a round or two late.
    """

    def __init__(self, step: TrainStep, settings: GroupValues, rates: list[float]) -> None:
        """`rates` has each scheduler's calls per batch, and is kept up to date."""
        # The settings are the learning rates, and whatever else a scheduler has changed. What an
        # optimizer changes in its groups, when the master trains a batch, is none for the replicas.
        self._step, self._settings, self._rates = step, settings, rates
        self._made, self._reported = [0] * len(rates), [0] * len(rates)
        self._handed_out = self.trained = 0
        self.counting = Counting(step.counters)

    def next_moment(self) -> Moment:
        """Returns the moment of the next batch."""
        settings, before = [dict(group) for group in self._settings], self._positions()
        self._handed_out += 1
        self._catch_up(self._handed_out - self.trained, settings)
        positions = list(zip(before, self._positions(), strict=True))
        following = [dict(group) for group in self._settings] if self._rates else []
        return Moment(self._handed_out - 1, settings, following, positions)

    def note_trained(self, batches: int, calls: list[SchedulerCall]) -> None:
        """Learns from the calls that some batches have made."""
        self.trained += batches
        for index, count in enumerate(count_plain_calls(calls, len(self._rates))):
            self._reported[index] += count
            self._rates[index] += (
                batches / (batches + 8) * (count / max(batches, 1) - self._rates[index])
            )
        for call in calls:
            if call.args or call.kwargs:
                self._call(call, [{} for _ in self._settings])

    def finish(self) -> None:
        """Makes the calls that are still owed, and sets the counters."""
        self._catch_up(0, [{} for _ in self._settings])
        self.counting.finish(self.trained)

    def _positions(self) -> list[Any]:
        return [getattr(scheduler, "last_epoch", 0) for scheduler in self._step.schedulers]

    def _catch_up(self, batches_ahead: int, earlier: GroupValues) -> None:
        for index, rate in enumerate(self._rates):
            while self._made[index] < int(self._reported[index] + rate * batches_ahead + 1e-9):
                self._made[index] += 1
                self._call(SchedulerCall(index, (), {}), earlier)

    def _call(self, call: SchedulerCall, earlier: GroupValues) -> None:
        """Steps a scheduler. A setting that it changes for the first time goes in `earlier` too."""
        before = param_groups.snapshot(self._step)
        with warnings.catch_warnings():  # The optimizer may have stepped only on the workers.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._step.schedulers[call.scheduler].step(*call.args, **call.kwargs)
        after = param_groups.snapshot(self._step)
        for number, name in param_groups.differences(before, after):
            earlier[number].setdefault(name, before[number].get(name, after[number][name]))
            self._settings[number][name] = after[number][name]


def count_plain_calls(calls: list[SchedulerCall], schedulers: int) -> list[int]:
    """Returns how often each scheduler was stepped without arguments."""
    plain = [call.scheduler for call in calls if not (call.args or call.kwargs)]
    return [plain.count(index) for index in range(schedulers)]
