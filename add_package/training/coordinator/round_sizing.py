"""The arithmetic of an epoch on the workers: how long it and its rounds take, and what they send.

In these formulas, a `pace` is one replica's `batch_seconds`.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy
import torch

from add_package.planning.profiler import WorkerProfile

# An allowance for the start and the end of an epoch, when the replicas do not train.
_START_SECONDS = 0.2
# A round has about so many batches on the fastest replica: few while the weights still move far,
# and more once so many batches are merged. By then longer rounds learn as much, cost the master
# less, and ride out a hiccup of the link.
_ROUND_BATCHES, _MERGED_BATCHES = (4, 10), (300, 1000)
# An epoch has at least so many rounds, if merging has the time. On Fashion-MNIST, averaging 8 to 32
# times an epoch was about a point more accurate than averaging once.
_ROUNDS_PER_EPOCH = 8
# Even then a round has so many batches. With two, replicas of ResNet-18 waited for Wi-Fi.
_LEAST_BATCHES = 3
# What a round cost the master for each of ResNet-18's weights, on one core of an AMD EPYC.
_CPU_SECONDS_PER_WEIGHT = 1e-8
# The master hashes a data set's arrays, and then a worker loads them, at about this rate together.
_LOADING_BYTES_PER_SECOND = 1e8
# Merging may take this share of the master's time, which the center's own worker loses.
_MERGING_SHARE = 0.08
# A delta goes up and a pull comes down within one round, each in this share of it. The remote
# replicas together may fill the center's link this far. The rest is slack for a link that varies.
_OWN_SHARE, _LINK_SHARE = 0.35, 0.7
# On the center, the share is small, because each byte costs the processor that would be training.
_CENTER_SHARE = 0.02


class EpochWork(NamedTuple):
    """The size of an epoch, and what it costs in the plain loop on the master."""

    batches: int
    batch_seconds: float
    # The share of that time in which all of the master's threads compute.
    cpu_share: float
    # The number of trained weights.
    weights: int
    # The size of the data set's arrays.
    table_bytes: int = 0
    # The size of the pickles that a replica needs before it can start.
    start_bytes: int = 0

    @property
    def seconds(self) -> float:
        return self.batches * self.batch_seconds


def guess_batch_seconds(workload: EpochWork, flops_ratio: float, thread_ratio: float) -> float:
    """Estimates a worker's pace, from how many times its FLOP/s and its threads the master has."""
    # A training step gains far less from threads than the probe does.
    slowdown = flops_ratio / math.sqrt(max(thread_ratio, 1))
    # On a CPU, the rest is Python and waiting for data, which a weaker worker does no slower.
    share = workload.cpu_share if slowdown > 1 and thread_ratio > 1 else 1
    return workload.batch_seconds * (share * slowdown + 1 - share)


def delta_bytes_per_second(worker: WorkerProfile, workers: Sequence[WorkerProfile]) -> float:
    """Returns the rate that one replica's deltas may have, in each direction."""
    remote = sum(other.is_remote for other in workers)
    share = min(_OWN_SHARE, _LINK_SHARE / max(remote, 1)) if worker.is_remote else _CENTER_SHARE
    return share * worker.bytes_per_second


def epoch_seconds(batches: int, paces: Collection[float]) -> float:
    """Estimates the time of an epoch on the workers."""
    return _START_SECONDS + batches / sum(1 / pace for pace in paces)


def start_seconds(workload: EpochWork, link_rates: Iterable[float]) -> float:
    """Estimates what it takes to load the arrays, and to send the weights over these links."""
    loading = workload.table_bytes / _LOADING_BYTES_PER_SECOND
    return loading + sum(workload.weights / rate for rate in link_rates)


def guess_round_cpu_seconds(weights: torch.Tensor) -> float:
    """Estimates the master's time for one round, until that is measured."""
    return len(weights) * _CPU_SECONDS_PER_WEIGHT if weights.is_cpu else 0.0


def round_seconds(
    paces: Sequence[float], batches: int, cpu_seconds: float, latency: float, merged: int
) -> float:
    """Returns the length of a round. It is the same for all, so that a slow replica is no staler.

    `batches` is the epoch's count, and `merged` the run's. `cpu_seconds` is the master's time for a
    round. Its share is never exceeded, even if that leaves each replica one round an epoch.
    """
    epoch = batches / sum(1 / pace for pace in paces)
    longest = max(epoch / _ROUNDS_PER_EPOCH, _LEAST_BATCHES * min(paces))
    count = float(numpy.interp(merged, _MERGED_BATCHES, _ROUND_BATCHES))
    seconds = min(max(count * min(paces), 8 * latency), longest)
    return max(seconds, len(paces) * cpu_seconds / _MERGING_SHARE)
