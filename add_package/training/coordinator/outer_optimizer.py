"""The merged weights, and the rule by which the replicas move them.

This is local SGD with elastic averaging, as in EASGD. Each of n replicas trains on from where it
is. Its deltas are averaged into the merged weights, and each of its rounds begins with a partial
pull towards them. That alone moves n times less far per sample than one machine does. So part of
each delta also goes into a lookahead, which the replicas are pulled towards and the weights follow:

    weights   += (delta + strength * lookahead) / n
    lookahead += ((gain - 1) * delta - strength * lookahead) / n
    pull       = strength * (weights + lookahead - replica)

The lookahead plays the part of DiLoCo's outer Nesterov momentum. Unlike DiLoCo, no replica waits
for the others, or is reset to the merged weights after a round.

A gain overshoots where the replicas agree, as they do at first, so it warms up from 1. So does a
factor on the replicas' learning rate, which follows the square-root scaling rule. That rate never
exceeds the highest that the user has trained with.

A pull arrives a round late, because transfers overlap training. A late pull feeds an oscillation,
which only the inner optimizer's damping takes away again. So the strength is low, and lower still
in a round that is shorter than the momentum lasts. On a quadratic loss, that is stable wherever
the plain loop is.
"""

from collections.abc import Sequence

import torch

from add_package.training.delta_compression import Delta, compress, decompress
from add_package.training.param_groups import GroupValues
from add_package.training.train_step import from_vector, to_vector

# A pull covers at most this share of the way. Stronger ones oscillate, and weaker ones let the
# replicas drift apart. tests/training/test_outer_optimizer.py checks the stability.
_STRENGTH = 0.25
# The gain is this power of n, which makes it 2 for three replicas. Beyond the limit, the pulls
# would not be stable.
_GAIN_POWER, _MAX_GAIN = 0.63, 3.0
# The warm-up lasts this many merged batches. The replicas agree for the first few hundred, and a
# longer one would waste the gain.
_WARMUP_BATCHES = 900


class OuterOptimizer:
    """Holds the merged weights as one vector. In its methods, `n` is the group's effective size,
    and `replica` a `ReplicaHandle.weights`, which they keep up to date."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters, self.weights = parameters, to_vector(parameters)
        self._written, self.lookahead = self.weights.clone(), torch.zeros_like(self.weights)
        # The batches that have been merged since the warm-up began.
        self.batches = 0
        # For how many steps the inner optimizer's momentum lasts.
        self.momentum_steps = 1.0
        # By parameter group, the highest learning rate that the user has trained with.
        self.highest_rates: dict[int, float] = {}

    def read_parameters(self) -> float:
        """Takes over what has changed in the user's parameters, and returns the change's norm."""
        now = to_vector(self._parameters)
        distance = float((now - self._written).norm())
        # The others keep the precision that a 16-bit parameter cannot hold.
        self.weights, self._written = torch.where(now != self._written, now, self.weights), now
        return distance

    def write_parameters(self) -> None:
        """Sets the user's parameters to the merged weights."""
        from_vector(self._parameters, self.weights)
        self._written = to_vector(self._parameters)

    def _warmed_up(self, factor: float) -> float:
        """Returns a factor that goes from 1 to `factor` during the warm-up."""
        return 1 + min(self.batches / _WARMUP_BATCHES, 1) * (factor - 1)

    def _gain(self, n: float) -> float:
        return self._warmed_up(min(n**_GAIN_POWER, _MAX_GAIN))

    def _strength(self, batches: int, n: float) -> float:
        return _STRENGTH * min(batches / self.momentum_steps, 1) * min(2 / self._gain(n), 1)

    def restart_warmup(self) -> None:
        """Goes back to a plain average, at the user's own learning rate."""
        self.batches = 0
        self.lookahead.zero_()
        self.highest_rates.clear()

    def scale_lr(self, settings: GroupValues, n: float) -> GroupValues:
        """Returns a batch's settings with the learning rates that a replica should use."""
        factor, scaled = self._warmed_up(n**0.5), []
        for group, values in enumerate(settings):
            if isinstance(rate := values.get("lr"), float):
                highest = self.highest_rates[group] = max(self.highest_rates.get(group, 0), rate)
                values = values | {"lr": min(factor * rate, highest)}
            scaled.append(values)
        return scaled

    def merge(self, delta: Delta, replica: torch.Tensor, batches: int, n: float) -> None:
        """Merges the delta of one round of so many batches."""
        moved = decompress(delta, self.weights)
        self.batches += batches
        strength = self._strength(batches, n) / n
        self.weights.add_(moved, alpha=1 / n).add_(self.lookahead, alpha=strength)
        self.lookahead.mul_(1 - strength).add_(moved, alpha=(self._gain(n) - 1) / n)
        replica += moved

    def pull(self, replica: torch.Tensor, budget: float, batches: int, n: float) -> Delta:
        """Returns the pull for a round of so many batches, in about `budget` bytes."""
        return self._move(replica, budget, self._strength(batches, n))

    def catch_up(self, replica: torch.Tensor, budget: float) -> Delta:
        """Returns a pull that goes all the way, with at least 8 bits for each weight."""
        return self._move(replica, max(budget, len(replica)), 1.0)

    def _move(self, replica: torch.Tensor, budget: float, strength: float) -> Delta:
        delta = compress((self.weights - replica).add_(self.lookahead).mul_(strength), budget)
        replica += decompress(delta, replica)
        return delta
