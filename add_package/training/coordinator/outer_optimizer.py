"""The merged weights, and how the copies move them.

Each copy trains on from where it is. Its changes are averaged into the merged weights, and each of
its rounds begins with a pull towards them. That alone moves n times less far per sample than one
machine does. So part of each change also goes into a lead, which the copies are pulled towards
and the weights follow, as in Nesterov's momentum:

    weights += (change + strength * lead) / n
    lead    += ((gain - 1) * change - strength * lead) / n
    pull     = strength * (weights + lead - copy)

A gain overshoots where the copies agree, as they do at first, so it starts at 1 and rises. So does
the copies' learning rate, but never above the highest that the user has trained with.

A pull arrives a round late, because transfers overlap training. A late pull feeds a swing, which
only the optimizer's friction takes away again. So the strength is low, and lower still in a round
that is shorter than the momentum's memory. On a quadratic loss of any curvature, that is stable.
"""

from collections.abc import Sequence

import torch

from add_package.training import delta_compression
from add_package.training.delta_compression import Change
from add_package.training.messages import Settings
from add_package.training.train_step import from_vector, to_vector

_STRENGTH = 0.25
# Of n. Beyond that gain, the pulls would not be stable.
_GAIN_POWER, _MAX_GAIN = 0.63, 3.0
_RATE_POWER, _RISING_BATCHES = 0.5, 900


class OuterOptimizer:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters
        self.weights = to_vector(parameters)
        self._written, self.lead = self.weights.clone(), torch.zeros_like(self.weights)
        self.batches = 0
        # For how many batches the optimizer's momentum lasts.
        self.memory = 1.0
        # By parameter group.
        self.highest_rates: dict[int, float] = {}

    def read(self) -> float:
        """Takes over what happened to the parameters since `write`, and returns how much."""
        now = to_vector(self.parameters)
        is_changed = now != self._written
        distance = float((now - self._written).norm())
        self.weights, self._written = torch.where(is_changed, now, self.weights), now
        return distance

    def write(self) -> None:
        from_vector(self.parameters, self.weights)
        self._written = to_vector(self.parameters)

    @property
    def _rise(self) -> float:
        return min(self.batches / _RISING_BATCHES, 1)

    def _gain(self, copies: float) -> float:
        return 1 + self._rise * (min(copies**_GAIN_POWER, _MAX_GAIN) - 1)

    def _strength(self, batches: int, copies: float) -> float:
        return _STRENGTH * min(batches / self.memory, 1) * min(2 / self._gain(copies), 1)

    def calm_down(self) -> None:
        """Back to a plain average, at the user's own learning rate."""
        self.batches = 0
        self.lead.zero_()
        self.highest_rates.clear()

    def raised(self, settings: Settings, copies: float) -> Settings:
        """For one batch of a copy."""
        factor, raised = 1 + self._rise * (copies**_RATE_POWER - 1), []
        for group, values in enumerate(settings):
            if isinstance(rate := values.get("lr"), float):
                highest = self.highest_rates[group] = max(self.highest_rates.get(group, 0), rate)
                values = values | {"lr": min(factor * rate, highest)}
            raised.append(values)
        return raised

    def add(self, change: Change, copy: torch.Tensor, batches: int, copies: float) -> None:
        """`copy` is where the sender is, as far as it has told."""
        moved = delta_compression.expand(change, self.weights)
        self.batches += batches
        strength = self._strength(batches, copies) / copies
        self.weights.add_(moved, alpha=1 / copies).add_(self.lead, alpha=strength)
        self.lead.mul_(1 - strength).add_(moved, alpha=(self._gain(copies) - 1) / copies)
        copy += moved

    def pull(self, copy: torch.Tensor, budget: float, batches: int, copies: float) -> Change:
        return self._move(copy, budget, self._strength(batches, copies))

    def catch_up(self, copy: torch.Tensor, budget: float) -> Change:
        """All the way, and at least in 8 bits."""
        return self._move(copy, max(budget, len(copy)), 1.0)

    def _move(self, copy: torch.Tensor, budget: float, strength: float) -> Change:
        change = delta_compression.shrink(
            (self.weights - copy).add_(self.lead).mul_(strength), budget
        )
        copy += delta_compression.expand(change, copy)
        return change
