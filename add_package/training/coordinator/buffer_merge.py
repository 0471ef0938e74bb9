"""The tensors that training changes without an optimizer: BatchNorm's statistics, above all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from add_package.training.messages import Report


class Trained(NamedTuple):
    """One copy's epoch so far."""

    batches: int = 0
    samples: int = 0
    # By their place in `buffers_of`: those that have changed.
    buffers: dict[int, torch.Tensor] = {}  # noqa: RUF012

    def after(self, report: Report) -> "Trained":
        return Trained(self.batches + report.batches, self.samples + report.samples, report.buffers)


def merge(
    buffers: Sequence[torch.Tensor], starts: Sequence[torch.Tensor], copies: Sequence[Trained]
) -> None:
    """`starts` are the values that the copies began with."""
    for place, (buffer, start) in enumerate(zip(buffers, starts, strict=True)):
        found = [(c, c.buffers[place].to(buffer.device)) for c in copies if place in c.buffers]
        if not found:
            continue
        is_regular = all(value.shape == buffer.shape for _, value in found)
        if is_regular and (buffer.is_floating_point() or buffer.is_complex()):
            total = sum(copy.batches for copy, _ in found)
            parts = [value * (copy.batches / total) for copy, value in found]
            buffer.data.copy_(torch.stack(parts).sum(0))
        elif is_regular and all(_is_count(copy, start, value) for copy, value in found):
            buffer.data.add_(sum(value - start for _, value in found))
        else:  # Flags, labels and places have neither an average nor a sum.
            replace(buffer, max(found, key=lambda pair: pair[0].batches)[1])


def _is_count(copy: Trained, start: torch.Tensor, value: torch.Tensor) -> bool:
    """Of samples, or of the calls of a layer, which may be several for each batch."""
    if value.numel() != 1 or value.dtype == torch.bool:
        return False
    added = int(value - start)
    return added == copy.samples or (added > 0 and added % copy.batches == 0)


def replace(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if value.shape == tensor.shape:
        tensor.data.copy_(value)
    else:
        tensor.data = value.to(tensor.device, copy=True)
