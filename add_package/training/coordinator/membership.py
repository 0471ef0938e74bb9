"""Decides which workers have a replica during one epoch.

Every fault has one remedy. The replica is dropped and its batches go back to the queue. Its worker
then gets a new replica, or is left out of the epoch.
"""

import logging
import time
from collections import Counter

from add_package.errors import Error, NoWorkers, RedisUnavailable, WorkerError, WorkerLost
from add_package.replication.data_payload import DataPayload
from add_package.replication.messages import CopyFailed
from add_package.training.coordinator.batch_queue import BatchQueue
from add_package.training.coordinator.epoch_planner import EpochPlanner
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_sizing import EpochWork
from add_package.training.coordinator.training_policy import current_policy

log = logging.getLogger(__name__)

# How often in an epoch one worker may lose its replica, and how often replicas may diverge. Once
# or twice may be chance, and each further try sends the weights again.
_MAX_DROPS = _MAX_DIVERGENCES = 3
# How often the list of workers is read: soon for one that joins, but not for every round.
_UPDATE_SECONDS = 0.5


class Membership:
    """Adds a replica for each worker that can hold one, and drops those that fail or are late."""

    def __init__(self, planner: EpochPlanner, data: DataPayload, workload: EpochWork) -> None:
        self._planner, self._group = planner, planner.group
        self._data, self._workload = data, workload
        # It is None while the replicas start, and the plain loop still has the batches.
        self.batches: BatchQueue | None = None
        # The ids of workers, and the names of hosts.
        self._left_out: set[str] = set()
        # By worker name, which a restart keeps.
        self._drops: Counter[str] = Counter()
        # Whether a fault has cost this epoch time.
        self.had_fault = False
        self._divergences, self._next_update = 0, 0.0

    def update(self) -> None:
        """Drops the replicas whose workers are gone, and adds one for each worker without."""
        group = self._group
        if group.replicas and time.monotonic() < self._next_update:
            return
        self._next_update = time.monotonic() + _UPDATE_SECONDS
        live = {worker.id for worker in group.transport.workers}
        for replica in group:
            if replica.worker.id not in live:
                self.drop(replica)
        for worker, seconds in self._planner.candidates(self._workload).items():
            is_out = {worker.id, worker.host} & self._left_out
            if not (
                is_out or worker.id in group.replicas or self._drops[worker.name] >= _MAX_DROPS
            ):
                group.replicas[worker.id] = ReplicaHandle(worker, group.outer.target, seconds)

    def handle_failure(self, replica: ReplicaHandle, failure: Error | CopyFailed) -> None:
        """Deals with a round that failed, as the transport or the worker reports it."""
        group = self._group
        match failure:
            case NoWorkers() | RedisUnavailable():
                group.warnings.warn(f"{failure} This computer does the rest of the epoch.")
                self._leave_all_out()
            case WorkerLost():
                group.may_use_channels_last = False  # A kernel for that layout may have crashed.
                group.warnings.warn_once(f"crash {replica.worker.name}", str(failure))
                self.drop(replica)
            case WorkerError():
                self._leave_out(replica, str(failure).strip().splitlines()[-1])
            case Error():
                raise failure
            case CopyFailed(cause="files", text=text, file=file):
                advice = f" {self._data.advice_on_missing(file)}" if file else ""
                self._leave_out(replica, f"{text}.{advice}", whole_host=True)
            case CopyFailed(cause="layout") if group.may_use_channels_last:
                group.may_use_channels_last = False
                self.drop(replica)
            case CopyFailed(cause="error" | "layout", text=text):
                self._leave_out(replica, f"{text}. `add-package logs` has the traceback.")
            case CopyFailed(cause="freezing"):
                group.warnings.warn_once(
                    "alone",
                    "The step has frozen or unfrozen parameters, which each replica would do for "
                    "itself, so this computer finishes the epoch. Between two calls, that costs "
                    "no time.",
                )
                self._leave_all_out()
            case CopyFailed(cause="diverged"):
                self._handle_divergence(replica)
            case _:
                self.drop(replica)

    def _leave_all_out(self) -> None:
        self._left_out |= {worker.id for worker in self._group.transport.workers}
        for replica in self._group:
            self.drop(replica)

    def _handle_divergence(self, replica: ReplicaHandle) -> None:
        self._divergences += 1
        self._group.outer.restart_warmup()
        name = replica.worker.name
        text = f"The replica on {name} diverged to NaN or infinity, and was not merged."
        if self._divergences >= _MAX_DIVERGENCES:
            raise Error(
                f"{text} That happened {self._divergences} times in this epoch. The model has "
                "the last merged weights. Lower the learning rate, or look for NaN in the data."
            )
        self._group.warnings.warn(f"{text} It starts again from the merged weights.")
        self.drop(replica)

    def drop_stragglers(self, *, is_dealing: bool) -> None:
        """Drops the overdue replicas that others wait for, or all if none has moved for long.

        The transport takes ten seconds to notice a closed lid. None moves if tasks hold every
        worker.
        """
        group, policy = self._group, current_policy()
        overdue = {replica: replica.seconds_overdue(policy.grace_seconds) for replica in group}
        if all(seconds > policy.standstill_seconds for seconds in overdue.values()):
            for replica in group:
                self._leave_out(replica, "it is busy with other work, or cut off.")
        elif not is_dealing and not all(replica.rounds for replica in group):
            for replica in group:
                if overdue[replica] > 0 and any(pending.is_needed for pending in replica.rounds):
                    self._drop_straggler(replica)

    def _drop_straggler(self, replica: ReplicaHandle) -> None:
        if seconds := replica.loader_seconds:
            why = f"it or one of its loader processes hangs, and is over {seconds:.0f} s late."
            self._leave_out(replica, why)
        else:
            self._left_out.add(replica.worker.id)
            self.drop(replica)

    def report_incidents(self, replica: ReplicaHandle, incidents: list[str]) -> None:
        """Warns of the loader processes that a worker has had to replace."""
        self.had_fault |= bool(incidents)
        self._group.warnings.warn_of_incidents(replica.worker.name, incidents)

    def drop(self, replica: ReplicaHandle) -> None:
        """Drops a replica, and puts its unfinished batches back in the queue."""
        log.info("Dropped the replica on %s.", replica.worker.name)
        self.had_fault = True
        self._drops[replica.worker.name] += 1
        self._group.drop(replica)
        if self.batches is not None:
            self.batches.give_back(
                [batch for pending in replica.rounds for batch in pending.batches]
            )

    def _leave_out(self, replica: ReplicaHandle, why: str, *, whole_host: bool = False) -> None:
        worker = replica.worker
        self._left_out.add(worker.host if whole_host else worker.id)
        self.drop(replica)
        self._group.warnings.warn_of_leaving_out(worker.host if whole_host else worker.name, why)
