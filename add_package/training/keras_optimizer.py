"""Shows a Keras optimizer as one of torch's, so that averaged training can look after it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

# These forget their past within some hundred steps, so a replica may start without their state.
_SHORT_LIVED = {"SGD", "Adam", "AdamW", "Nadam", "Adamax", "RMSprop", "Lion", "Adadelta"}


class KerasOptimizer(torch.optim.Optimizer):
    """Its parameters are the model's trainable weights, and its state is the Keras optimizer's.

    A replica makes its Keras optimizer anew from the configuration. Its first step gives that the
    tensors of `state`, and each step gives it the group's learning rate.
    """

    def __init__(self, model: Any) -> None:
        self._model, inner = model, _innermost(model.optimizer)
        defaults: dict[str, Any] = {"lr": float(inner.learning_rate)}
        if hasattr(inner, "beta_1"):
            defaults["betas"] = (float(inner.beta_1),)
        else:
            defaults["momentum"] = float(getattr(inner, "momentum", 0.0))
        super().__init__([variable.value for variable in model.trainable_weights], defaults)
        self.is_short_lived = type(inner).__name__ in _SHORT_LIVED
        # `exclude_from_weight_decay` is not in the configuration.
        decays = getattr(inner, "_use_weight_decay", lambda variable: True)
        self._is_spared = [not decays(variable) for variable in model.trainable_weights]
        self.bind()
        self._own["step"] = torch.tensor(float(self.iterations))

    @property
    def _own(self) -> dict[str, Any]:
        """All state lies with the first parameter."""
        return self.state[self.param_groups[0]["params"][0]]

    def _variables(self, *, counters: bool) -> list[Any]:
        """Returns the Keras optimizer's counts of iterations, or else the rest of its state."""
        variables = (v for v in self._model.optimizer.variables if v.name != "learning_rate")
        return [variable for variable in variables if (variable.name == "iteration") == counters]

    @property
    def iterations(self) -> int:
        """Keras's count of batches, which a schedule and Adam's bias correction read."""
        return int(self._variables(counters=True)[0].value)

    @iterations.setter
    def iterations(self, count: int) -> None:
        for variable in self._variables(counters=True):
            variable.value.data.fill_(count)

    def bind(self) -> None:
        """Makes the Keras optimizer's variables and `state` the same tensors. `state` wins."""
        optimizer, weights = self._model.optimizer, self._model.trainable_weights
        if not optimizer.built:
            if spared := [w for w, is_so in zip(weights, self._is_spared, strict=True) if is_so]:
                _innermost(optimizer).exclude_from_weight_decay(var_list=spared)
            optimizer.build(weights)
        state = self._own
        for number, variable in enumerate(self._variables(counters=False)):
            tensor, name = variable.value.data, f"slot {number}"
            if name in state and state[name].data_ptr() != tensor.data_ptr():
                tensor.copy_(state[name])
            state[name] = tensor

    def scheduler(self) -> LambdaLR | None:
        """Returns a scheduler that follows the `LearningRateSchedule`, if there is one."""
        if not (schedule := _schedule_of(self._model.optimizer)):
            return None
        first, every = self.iterations, self._model.optimizer.gradient_accumulation_steps or 1
        self.param_groups[0]["lr"] = 1.0
        return LambdaLR(self, lambda count: float(schedule((first + count) // every)))

    def step(self, closure: Callable[[], Any], position: int) -> Any:  # type: ignore[override]
        """Calls `closure`, in which Keras trains the batch at `position` of the whole run."""
        optimizer = self._model.optimizer
        if not optimizer.built:
            self.bind()
        own_steps = self._own.setdefault("step", torch.tensor(0.0))
        if _schedule_of(optimizer):  # Only the master's has one.
            self.iterations = position
        else:
            self.iterations, optimizer.learning_rate = int(own_steps), self.param_groups[0]["lr"]
        own_steps += 1
        return closure()


def _innermost(optimizer: Any) -> Any:
    """Returns the optimizer within a `LossScaleOptimizer`."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _schedule_of(optimizer: Any) -> Any:
    rate = getattr(_innermost(optimizer), "_learning_rate", None)
    is_schedule = any(base.__name__ == "LearningRateSchedule" for base in type(rate).__mro__)
    return rate if is_schedule else None
