"""Shows a replica's step the epoch's position: in its learning rates, schedulers and counters."""

from functools import partial
from typing import Any

from torch.optim import Optimizer

from add_package.training import param_groups, scheduler_calls
from add_package.training.counters import Counting, Deviations
from add_package.training.messages import Moment, RateBoost, RoundRequest
from add_package.training.scheduler_calls import SchedulerCall
from add_package.training.train_step import TrainStep


class Moments:
    """Runs each of one epoch's batches at the `Moment` that the master has given it."""

    def __init__(self, step: TrainStep) -> None:
        self._step, self.groups = step, param_groups.GroupTracker(step)
        self.counting = Counting(step.counters)
        self._first_values = self.counting.first
        # An optimizer that changes its own learning rate gets no boost.
        self._boost, self._sets_own_rate = RateBoost(1.0, {}), False
        # While an optimizer steps: each of its groups, with its own rate and the raised one.
        self._raised: list[tuple[dict[str, Any], Any, float]] = []
        for optimizer in step.optimizers:
            optimizer.register_step_pre_hook(self._raise_rates)
            optimizer.register_step_post_hook(self._restore_rates)

    def run(
        self, batch: Any, moment: Moment, request: RoundRequest
    ) -> tuple[Any, list[SchedulerCall]]:
        """Trains one batch. Returns its result, and the calls that it made to schedulers."""
        step, self._boost = self._step, request.boost
        self.groups.apply(moment.settings)
        for stub, (position, _) in zip(step.schedulers, moment.positions, strict=True):
            stub.last_epoch = position
        self.counting.first = request.first_counts
        self.counting.add(Deviations({}, request.stray_counters))
        advance = partial(self._advance, moment)
        with (
            self.counting.at(moment.number),
            scheduler_calls.intercepted(step.schedulers, advance) as calls,
        ):
            return step.run(batch), calls

    def reset_counters(self) -> None:
        """Hides from the search for side effects the counters that the master looks after."""
        for counter, value in zip(self._step.counters, self._first_values, strict=True):
            counter.set(value)

    def _advance(self, moment: Moment, scheduler: int) -> None:
        self.groups.apply(moment.next_settings)
        self._step.schedulers[scheduler].last_epoch = moment.positions[scheduler][1]

    def _raise_rates(self, optimizer: Optimizer, *arguments: Any) -> None:
        """Applies the boost only while the optimizer steps, so the user's code never sees it."""
        self._restore_rates()  # The last step may have raised.
        if self._sets_own_rate:
            return
        own, (factor, limits) = set(map(id, optimizer.param_groups)), self._boost
        for number, group in enumerate(self._step.param_groups):
            if id(group) in own and number in limits and isinstance(rate := group["lr"], float):
                group["lr"] = max(min(factor * rate, limits[number]), rate)
                self._raised.append((group, rate, group["lr"]))

    def _restore_rates(self, *arguments: Any) -> None:
        while self._raised:
            group, rate, raised = self._raised.pop()
            if group["lr"] != raised:
                self._sets_own_rate = True
                rate *= group["lr"] / (raised or 1)
            group["lr"] = rate
