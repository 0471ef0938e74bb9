"""Decides how much a run's tensors are compressed: only as far as the link makes that pay."""

from collections.abc import Iterable, Sequence

import torch

from add_package.planning.profiler import Profiler, WorkerProfile
from add_package.wire.compression import Compression
from add_package.wire.tensors import encode

# For each level: its effort for a byte, as `tiling/cost.py` counts, and the share that it saves.
_LEVELS = {Compression.PALETTE: (130, 0.75), Compression.DEFLATE: (1000, 0.4)}
# It must save this many times its own time, because the link works while the workers compute.
_WORTH_IT = 4
# So many elements of an input tell how well it compresses.
_SAMPLE_ELEMENTS = 150_000


def level_for(profiles: Iterable[WorkerProfile], profiler: Profiler) -> Compression:
    """Returns the level for a run on these workers."""
    remote = [profile for profile in profiles if profile.is_remote]
    if not any(map(profiler.knows_link, remote)):
        # An explicit split times nothing, and assumes a link on which only palettes pay.
        return Compression.PALETTE if remote else Compression.NONE
    rate = min(profile.bytes_per_second for profile in remote)
    paying = (
        level
        for level, (effort, saved) in _LEVELS.items()
        if saved / rate > _WORTH_IT * effort / profiler.core_flops()
    )
    return max(paying, default=Compression.NONE)


def share_left(inputs: Sequence[torch.Tensor], level: Compression) -> float:
    """Returns the share of these tensors' bytes that would travel, going by a sample of each."""

    def left(tensor: torch.Tensor) -> float:
        sample = tensor.detach()
        for dim in (0, *range(2, sample.dim())):
            if sample.numel() > _SAMPLE_ELEMENTS:
                size = max(sample.shape[dim] * _SAMPLE_ELEMENTS // sample.numel(), 1)
                sample = sample.narrow(dim, (sample.shape[dim] - size) // 2, size)
        return tensor.nbytes * min(encode(sample, level).size / max(sample.nbytes, 1), 1)

    whole = sum(tensor.nbytes for tensor in inputs)
    return sum(map(left, inputs)) / whole if level and whole else 1.0
