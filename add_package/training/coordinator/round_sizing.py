"""Whether spreading pays, how long a round is, and how much it sends. Only arithmetic."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from add_package.planning.profiler import WorkerProfile

# Averaged copies need more epochs than one machine does, so an epoch must gain more than that.
WORTH_SPREADING = 1.25
# An epoch this short is not even worth timing the workers.
SHORTEST_EPOCH_SECONDS = 1.0
_START_SECONDS = 0.2

_ROUND_BATCHES, _ROUNDS_PER_EPOCH = 12, 8
# Of the center's time, what merging may take.
_MERGING_SHARE = 0.08
# A change goes up and a pull comes down within one round, each in this share of it. The remote
# copies together may fill the center's link this far.
_OWN_SHARE, _LINK_SHARE = 0.35, 0.7
# On the center, a byte costs the processor that would be training.
_CENTER_SHARE = 0.02
# With fewer bytes per weight and batch than this, a copy only drifts away.
_LEAST_BYTES = 0.0005
# What a copy needs before it can start may take this many plain epochs to arrive.
_PATIENT_EPOCHS = 10


class Work(NamedTuple):
    batches: int
    # Of the plain loop, here.
    seconds_per_batch: float
    # The share of that time in which all of this computer's threads compute.
    busy: float
    weights: int
    # Of what a copy needs before it can start.
    start_bytes: int = 0

    @property
    def seconds(self) -> float:
        return self.batches * self.seconds_per_batch


def guess_seconds_per_batch(
    member: WorkerProfile, work: Work, flops: float, threads: float
) -> float:
    """Until it is measured. `flops` is the master's, and `threads` how many times the worker's
    threads it has. A training step gains far less from threads than the probe does."""
    ratio = flops / member.flops / math.sqrt(max(threads, 1))
    # On a CPU, the rest is Python and waiting for data, which a weaker worker does no slower.
    busy = work.busy if ratio > 1 and threads > 1 else 1
    return work.seconds_per_batch * (busy * ratio + 1 - busy)


def bytes_per_second(member: WorkerProfile, members: Sequence[WorkerProfile]) -> float:
    """For one copy's changes, in each direction."""
    remote = sum(other.is_remote for other in members)
    share = min(_OWN_SHARE, _LINK_SHARE / max(remote, 1)) if member.is_remote else _CENTER_SHARE
    return share * member.bytes_per_second


def can_keep_up(
    member: WorkerProfile, members: Sequence[WorkerProfile], work: Work, step: float
) -> bool:
    """Whether its link carries enough. `step` is its seconds per batch."""
    rate = bytes_per_second(member, members)
    is_in_touch = rate * max(step, work.seconds_per_batch / 4) >= _LEAST_BYTES * work.weights
    arrival = (work.weights + work.start_bytes) / member.bytes_per_second
    return not member.is_remote or (is_in_touch and arrival < _PATIENT_EPOCHS * work.seconds)


def epoch_seconds(work: Work, steps: Sequence[float]) -> float:
    return _START_SECONDS + work.batches / sum(1 / step for step in steps)


def round_seconds(
    steps: Sequence[float], batches: int, memory: float, merging: float, latency: float
) -> float:
    """The same for all copies, so that a slow one is no further behind than the others.

    `merging` is the master's seconds for one round, `batches` is the epoch's, and `memory` is
    the momentum's, in batches.
    """
    wanted = max(
        max(_ROUND_BATCHES, memory) * min(steps), len(steps) * merging / _MERGING_SHARE, 8 * latency
    )
    return min(wanted, batches / sum(1 / step for step in steps) / _ROUNDS_PER_EPOCH)


def fair_share(left: int, step: float, busy: float, others: Sequence[tuple[float, float]]) -> float:
    """Of the batches that are left, how many a copy takes if all are to end together.

    Each copy has its seconds per batch, and the seconds for which it is still busy.
    """
    copies = sorted([(step, busy), *others], key=lambda copy: copy[1])
    while True:
        end = (left + sum(b / s for s, b in copies)) / sum(1 / s for s, _ in copies)
        if end >= copies[-1][1] or len(copies) == 1:
            return max(end - busy, 0) / step
        copies.pop()
