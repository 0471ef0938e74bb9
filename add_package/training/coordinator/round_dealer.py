"""Chooses the batches of a replica's next round: how many, and with which samples."""

import math

import numpy

from add_package.replication.data_payload import DataPayload
from add_package.replication.dealing import fair_share
from add_package.training.coordinator import round_sizing
from add_package.training.coordinator.batch_queue import (
    UNUSABLE,
    Batch,
    BatchQueue,
    Indices,
    Preference,
)
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_sizing import EpochWork
from add_package.training.coordinator.training_policy import current_policy

# A round has at most this many batches until its replica is timed. The first sets kernels up and
# does not count, and with many, a wrong guess would hold up the epoch.
_TRIAL_BATCHES = 3
# A round's new files may take this share of its time on the link. The deltas need the rest.
_FILE_SHARE = 0.6


def take_round(
    replica: ReplicaHandle,
    group: ReplicaGroup,
    batches: BatchQueue,
    data: DataPayload,
    workload: EpochWork,
) -> list[Batch]:
    """Takes a round's worth of batches, or the replica's fair share of the rest if that is less."""
    if not current_policy().may_train(replica, group):
        return []
    seconds = round_sizing.round_seconds(
        [other.batch_seconds for other in group],
        workload.batches,
        group.round_cpu_seconds,
        max(other.worker.latency for other in group),
        group.outer.batches,
    )

    def busy_seconds(r: ReplicaHandle) -> float:
        """Returns the time until the replica's last delta will have arrived."""
        return r.busy_seconds + r.worker.is_remote * (seconds / 6 + r.worker.latency)

    # One that is about to get batches counts too, or the first would take a whole short epoch.
    active = (r for r in group if r.has_batches or (r.is_stocked and not r.rounds))
    others = [(r.batch_seconds, busy_seconds(r)) for r in active if r is not replica]
    share = fair_share(len(batches), replica.batch_seconds, busy_seconds(replica), others)
    if not replica.has_batches:
        share = replica.retrial.revise(share, busy_seconds(replica) + replica.batch_seconds)
    count = min(max(round(seconds / replica.batch_seconds), 1), share)
    count = count if replica.is_measured else min(count, _TRIAL_BATCHES)
    if not any(other.has_batches for other in group):
        count = max(
            count, replica.batch_seconds <= min((pace for pace, _ in others), default=math.inf)
        )
    return batches.take(count, _preference(replica, group, data, seconds))


def _preference(
    replica: ReplicaHandle, group: ReplicaGroup, data: DataPayload, seconds: float
) -> Preference | None:
    """Prefers the samples whose files the replica's host holds, and refuses rows that it lacks."""
    worker = replica.worker
    files = group.files if group.files and group.files.is_by_sample else None
    if replica.has_all_data and not files:
        return None

    def rank(samples: Indices) -> Indices:
        ranks = numpy.zeros(len(samples), int)
        if files:
            ranks += files.rank(worker.host if worker.is_remote else None, samples)
        if not replica.has_all_data:
            ranks[~data.samples_in(replica.blocks or 0, samples)] = UNUSABLE
        return ranks

    if not (files and worker.is_remote):
        return Preference(rank, math.inf)
    rate = worker.bytes_per_second / sum(other.worker.is_remote for other in group)
    allowance = _FILE_SHARE * seconds * rate / max(files.sample_bytes, 1)
    # However slow the link is, a replica that has nothing to do gets one batch.
    return Preference(rank, allowance if replica.has_batches else max(allowance, data.batch_size))
