"""The merged weights, and how the copies move them.

Each copy trains on from where it is. Its changes are averaged into the merged weights, and each of
its rounds begins with a pull towards them. That alone moves n times less far per sample than one
machine does. So part of each change also goes into a lead, which the copies are pulled towards
and the weights follow, as in Nesterov's momentum:

    weights += (change + _PULL * lead) / n
    lead    += ((gain - 1) * change - _PULL * lead) / n
    pull     = _PULL * (weights + lead - copy)

A gain overshoots where the copies agree, as they do at first, so it starts at 1 and rises. So does
the copies' learning rate, but never above the highest that the user has trained with.

A pull arrives a round late, because transfers overlap training. By then the copy has corrected
much of the same error itself, and a full pull would set it swinging.
"""

from collections.abc import Sequence

import torch

from add_package.wire import changes
from add_package.wire.changes import Change
from add_package.worker.copies.orders import Settings
from add_package.worker.copies.stepping import from_vector, to_vector

_PULL = 0.25
# Of n. Beyond that gain, the pulls would not be stable.
_GAIN_POWER, _MAX_GAIN = 0.63, 3.0
_RATE_POWER, _RISING_BATCHES = 0.5, 900


class Merged:
    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.parameters = parameters
        self.weights = to_vector(parameters)
        self._written, self.lead = self.weights.clone(), torch.zeros_like(self.weights)
        self.batches = 0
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
        moved = changes.expand(change, self.weights)
        self.batches += batches
        gain = 1 + self._rise * (min(copies**_GAIN_POWER, _MAX_GAIN) - 1)
        self.weights.add_(moved, alpha=1 / copies).add_(self.lead, alpha=_PULL / copies)
        self.lead.mul_(1 - _PULL / copies).add_(moved, alpha=(gain - 1) / copies)
        copy += moved

    def pull(self, copy: torch.Tensor, budget: float, *, all_the_way: bool) -> Change:
        gap = (self.weights - copy).add_(self.lead)
        change = (
            changes.shrink(gap, max(budget, len(gap)))
            if all_the_way
            else changes.shrink(gap.mul_(_PULL), budget)
        )
        copy += changes.expand(change, copy)
        return change


def merge_buffers(
    buffers: Sequence[torch.Tensor],
    starts: Sequence[torch.Tensor],
    copies: Sequence[tuple[int, dict[int, torch.Tensor]]],
) -> None:
    """From the values that the copies started with, and each one's count of batches and changed
    buffers. Statistics are averaged, and counters add up."""
    for place, (buffer, start) in enumerate(zip(buffers, starts, strict=True)):
        found = [(count, its[place].to(buffer.device)) for count, its in copies if place in its]
        if not found:
            continue
        is_regular = all(value.shape == buffer.shape for _, value in found)
        if is_regular and (buffer.is_floating_point() or buffer.is_complex()):
            total = sum(count for count, _ in found)
            buffer.data.copy_(torch.stack([value * (n / total) for n, value in found]).sum(0))
        elif is_regular and buffer.numel() == 1 and buffer.dtype != torch.bool:
            buffer.data.add_(sum(value - start for _, value in found))
        else:  # Flags, labels or places have no average.
            buffer.data = max(found, key=lambda pair: pair[0])[1].clone()
