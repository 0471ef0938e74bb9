"""Merges the tensors that training changes without an optimizer, such as BatchNorm's statistics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from add_package.training.messages import RoundReport


class ReplicaTotals(NamedTuple):
    """What one replica has done in this epoch so far."""

    batches: int = 0
    samples: int = 0
    # Its latest `RoundReport.buffers`.
    buffers: dict[int, torch.Tensor] = {}  # noqa: RUF012

    def after(self, report: RoundReport) -> "ReplicaTotals":
        """Returns the totals with one more round."""
        batches, samples = self.batches + report.batches, self.samples + report.samples
        return ReplicaTotals(batches, samples, report.buffers)


def merge(
    buffers: Sequence[torch.Tensor], starts: Sequence[torch.Tensor], replicas: list[ReplicaTotals]
) -> None:
    """Sets each buffer to the replicas' weighted average, or adds up their counts.

    `starts` are the values that the replicas began with.
    """
    for index, (buffer, start) in enumerate(zip(buffers, starts, strict=True)):
        found = [(r, r.buffers[index].to(buffer.device)) for r in replicas if index in r.buffers]
        if not found:
            continue
        is_regular = all(value.shape == buffer.shape for _, value in found)
        if is_regular and (buffer.is_floating_point() or buffer.is_complex()):
            total = sum(replica.batches for replica, _ in found)
            parts = [value * (replica.batches / total) for replica, value in found]
            buffer.data.copy_(torch.stack(parts).sum(0))
        elif is_regular and all(_is_count(replica, start, value) for replica, value in found):
            buffer.data.add_(sum(value - start for _, value in found))
        else:  # Flags, labels and positions have neither an average nor a sum.
            overwrite(buffer, max(found, key=lambda pair: pair[0].batches)[1])


def _is_count(replica: ReplicaTotals, start: torch.Tensor, value: torch.Tensor) -> bool:
    """Returns whether a buffer counts samples, or a layer's calls, which may be several a batch."""
    if value.numel() != 1 or value.dtype == torch.bool:
        return False
    added = int(value - start)
    return added == replica.samples or (added > 0 and added % replica.batches == 0)


def overwrite(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Gives a tensor another value, which may have another shape."""
    if value.shape == tensor.shape:
        tensor.data.copy_(value)
    else:
        tensor.data = value.to(tensor.device, copy=True)
