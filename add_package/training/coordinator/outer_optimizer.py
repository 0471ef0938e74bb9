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
boost of the replicas' learning rate, which follows the square-root scaling rule. Early in a run the
replicas all head the same way, and only longer steps can gain on the plain loop. Later that would
add noise, and the boosted rate stays below the highest that the user has trained with.

A pull arrives a round late, because transfers overlap training. A late pull feeds an oscillation,
which only the inner optimizer's damping takes away again. So the strength is low, and lower still
in a round that is shorter than the momentum lasts. On a quadratic loss, that is stable wherever
the plain loop is.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy
import torch

from add_package.training import optimizer_state
from add_package.training.delta_compression import Delta, decode, encode, select
from add_package.training.messages import RateBoost
from add_package.training.param_groups import GroupValues
from add_package.training.weight_vector import from_vector, to_vector
from add_package.worker.devices.memory import free_memory

# A pull covers at most this share of the way, and at most the second for each time that its round
# outlasts the momentum. Stronger ones oscillate, and weaker ones let the replicas drift apart.
# tests/training/test_outer_optimizer.py checks the stability.
_STRENGTH, _STRENGTH_PER_MOMENTUM = 0.25, 0.5
# Beyond this gain, the pulls would not be stable.
_MAX_GAIN = 3.0
# Merging keeps some eight vectors of the weights' size. They may take a tenth of a GPU's memory.
_SPARE_VECTORS = 80


class Boldness(NamedTuple):
    """How far the steps of n replicas go beyond a plain average."""

    # The gain and the boost are these powers of n.
    gain_power: float
    boost_power: float
    # A boosted rate may be this many times the user's highest.
    excess: float
    # The merged batches in which the gain and the boost rise from 1.
    gain_warmup: float
    boost_warmup: float


# A bold start fades into this, which makes the gain 2 for three replicas.
CAUTIOUS = Boldness(0.63, 0.5, 1.0, 900, 900)
# A GAN keeps to this. Its networks circle each other, and a gain makes the circles wider.
PLAIN_AVERAGE = Boldness(0.0, 0.0, 1.0, 1, 1)
# With these, 300 batches on three replicas taught what 200 plain ones did or more, at low rates and
# high ones. Adam at a low rate, as in fine-tuning, bears a larger boost. That acts at once, where a
# gain takes some rounds. At a rate of 0.01, it cost over two points.
USUAL_START = Boldness(0.63, 0.5, 1.75, 300, 60)
LOW_ADAM_START, _LOW_RATE = Boldness(0.37, 0.8, 2.4, 100, 30), 1e-3
# A bold start fades between these two counts of merged batches.
_FADING_BATCHES = 400, 1200


def start_for(optimizers: Sequence[torch.optim.Optimizer]) -> Boldness:
    """Returns how boldly a run with these optimizers begins."""
    if len(optimizers) > 1:  # A GAN is known by its low momentum.
        return PLAIN_AVERAGE if optimizer_state.momentum_steps(optimizers) <= 2 else CAUTIOUS
    groups = optimizers[0].param_groups
    rates = (float(g.get(name) or 0) for g in groups for name in ("lr", "initial_lr", "max_lr"))
    return LOW_ADAM_START if "betas" in groups[0] and max(rates) <= _LOW_RATE else USUAL_START


class OuterOptimizer:
    """Holds the merged weights as one vector. In its methods, `n` is the group's effective size,
    and `replica` a `ReplicaHandle.weights`, which they keep up to date."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        # The target is the weights plus the lookahead. A merge changes it only where the delta is
        # not zero, and a pull reads nothing else.
        self._parameters, weights = parameters, to_vector(parameters)
        self.target = weights.to(_merging_device(weights))
        self._written, self._lookahead = self.target.clone(), torch.zeros_like(self.target)
        self._scratch = torch.empty_like(self.target)
        # The batches that have been merged since the warm-up began.
        self.batches = 0
        # For how many steps the inner optimizer's momentum lasts.
        self.momentum_steps = 1.0
        # By parameter group, the highest learning rate that the user has trained with.
        self.highest_rates: dict[int, float] = {}
        self.start, self._has_diverged = CAUTIOUS, False

    @property
    def weights(self) -> torch.Tensor:
        return self.target - self._lookahead

    def read_parameters(self) -> float:
        """Takes over what has changed in the user's parameters, and returns the change's norm."""
        now = to_vector(self._parameters, out=self._scratch)
        if torch.equal(now, self._written):
            return 0.0
        distance = float(torch.dist(now, self._written))
        # The others keep the precision that a 16-bit parameter cannot hold.
        torch.where(now != self._written, now + self._lookahead, self.target, out=self.target)
        self._written, self._scratch = now, self._written
        return distance

    def write_parameters(self) -> None:
        """Sets the user's parameters to the merged weights."""
        from_vector(self._parameters, torch.sub(self.target, self._lookahead, out=self._scratch))
        to_vector(self._parameters, out=self._written)

    def drop_lookahead(self) -> None:
        """Makes the replicas aim for the user's parameters as they are."""
        self.target.copy_(self._written)
        self._lookahead.zero_()

    def _warmed_up(self, factor: float, batches: float) -> float:
        """Returns a factor that goes from 1 to `factor` during a warm-up of so many batches."""
        return 1 + min(self.batches / batches, 1) * (factor - 1)

    def _boldness(self) -> Boldness:
        if self.start == PLAIN_AVERAGE:
            return PLAIN_AVERAGE
        start = CAUTIOUS if self._has_diverged else self.start
        faded = float(numpy.interp(self.batches, _FADING_BATCHES, (0, 1)))
        now = [first + faded * (last - first) for first, last in zip(start, CAUTIOUS, strict=True)]
        return Boldness(*now)

    def _gain(self, n: float) -> float:
        boldness = self._boldness()
        return self._warmed_up(min(n**boldness.gain_power, _MAX_GAIN), boldness.gain_warmup)

    def _strength(self, batches: int, n: float) -> float:
        strength = min(_STRENGTH_PER_MOMENTUM * batches / self.momentum_steps, _STRENGTH)
        return strength * min(2 / self._gain(n), 1)

    def restart_warmup(self) -> None:
        """Goes back to a plain average, at the user's own learning rate."""
        self.batches, self._has_diverged = 0, True
        self.target -= self._lookahead
        self._lookahead.zero_()
        self.highest_rates.clear()

    def boost(self, settings: Iterable[GroupValues], n: float) -> RateBoost:
        """Returns how a replica raises the learning rates of a round with these settings."""
        limits, boldness = {}, self._boldness()
        for group, values in (item for groups in settings for item in enumerate(groups)):
            if isinstance(rate := values.get("lr"), float):
                highest = max(self.highest_rates.get(group, 0), rate)
                limits[group], self.highest_rates[group] = boldness.excess * highest, highest
        return RateBoost(self._warmed_up(n**boldness.boost_power, boldness.boost_warmup), limits)

    def merge(self, delta: Delta, replica: torch.Tensor, batches: int, n: float) -> None:
        """Merges the delta of one round of so many batches."""
        self.batches += batches
        self._lookahead.mul_(1 - self._strength(batches, n) / n)
        gain = self._gain(n)
        decode(delta).add_to(
            (self.target, gain / n), (self._lookahead, (gain - 1) / n), (replica, 1.0)
        )

    def pull(self, replica: torch.Tensor, budget: float, batches: int, n: float) -> Delta:
        """Returns the pull for a round of so many batches, in about `budget` bytes."""
        return self._move(replica, budget, self._strength(batches, n))

    def catch_up(self, replica: torch.Tensor, budget: float) -> Delta:
        """Returns a pull that goes all the way, with at least 8 bits for each weight."""
        return self._move(replica, max(budget, len(replica)), 1.0)

    def _move(self, replica: torch.Tensor, budget: float, strength: float) -> Delta:
        pull = select(torch.sub(self.target, replica, out=self._scratch), budget, strength)
        pull.add_to((replica, 1.0))
        return encode(pull)


def _merging_device(vector: torch.Tensor) -> torch.device:
    """Returns the weights' own GPU, which merges far sooner, unless its memory is needed more."""
    has_room = vector.is_cuda and _SPARE_VECTORS * vector.nbytes < free_memory(vector.device)
    return vector.device if has_room else torch.device("cpu")
