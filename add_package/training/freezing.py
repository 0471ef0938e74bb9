"""Notices a step that freezes or unfreezes parameters.

A GAN's step may *toggle* its networks: one is trained although it is frozen between two steps.
Those are averaged like the others. Any other change would reach only the replica that makes it.
"""

from collections import Counter

import torch
from torch import nn

from add_package.training.train_step import TrainStep


class FreezingChanged(Exception):
    """A replica's step has changed which parameters are trained."""


class FreezeWatch:
    """Follows `requires_grad` of the optimizers' parameters from one batch to the next."""

    def __init__(self, step: TrainStep) -> None:
        self._step = step
        self._flags = self._read_flags()
        self._flips = Counter[torch.Tensor]()
        # The norm of each parameter, when it was first seen frozen.
        self._norms = _norms([p for p, flag in self._flags.items() if not flag])

    def _read_flags(self) -> dict[torch.Tensor, bool]:
        return {parameter: parameter.requires_grad for parameter in self._step.parameters()}

    def note_batch(self) -> None:
        flags, before = self._read_flags(), self._flags
        self._flags = flags
        if flipped := [p for p, flag in flags.items() if before.get(p) != flag]:
            self._flips.update(flipped)
            self._norms = _norms([p for p in flipped if not flags[p]]) | self._norms

    def toggled(self) -> set[torch.Tensor]:
        """Returns those that have been frozen and unfrozen, or have learnt and are frozen now."""
        now = _norms([p for p in self._norms if not p.requires_grad])
        moved = {parameter for parameter, norm in now.items() if norm != self._norms[parameter]}
        return moved | {parameter for parameter, count in self._flips.items() if count > 1}

    def has_news(self) -> bool:
        """Says whether the step has frozen or trained any other than it is known to toggle."""
        return bool((self.toggled() | self._flips.keys()) - self._step.toggled)


def _norms(parameters: list[torch.Tensor]) -> dict[torch.Tensor, str]:
    """Returns each parameter's norm as text, in which NaN equals itself.

    Fused optimizers leave no other trace of a step.
    """
    solid = (p for p in parameters if p.is_floating_point() and not nn.parameter.is_lazy(p))
    return {p: repr(torch.linalg.vector_norm(p.detach()).item()) for p in solid}
