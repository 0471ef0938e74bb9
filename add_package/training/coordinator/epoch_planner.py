"""Decides whether an epoch is quicker on the workers than in the plain loop, and on which."""

from collections import deque

import torch

from add_package.broker.lanes import PYTHON
from add_package.planning.profiler import WorkerProfile, profiler_of
from add_package.training.coordinator import round_sizing
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.round_sizing import EpochWork
from add_package.training.coordinator.training_policy import current_policy

# After this many plain epochs, the workers get another try. They may have been slow only for a
# while, and each try that fails costs a few slow epochs.
_RETRY_EPOCHS = 10


class EpochPlanner:
    """Compares the plain loop's speed with the workers': at first a guess, and then as measured."""

    def __init__(self, group: ReplicaGroup) -> None:
        self.group = group
        # The plain loop's figures for an `EpochWork`. The first is None until it is measured.
        self.plain_batch_seconds: float | None = None
        self.cpu_share = 1.0
        # Whether the model or the data set travels with bytecode.
        self.needs_same_python = False
        # The seconds per batch of the workers' last two epochs. One slow epoch proves nothing.
        self._timings: deque[float] = deque(maxlen=2)
        self._plain_epochs = 0
        self._probed_workers: set[str] = set()
        self._kind: object = None

    def begin_epoch(self, kind: object) -> None:
        """Forgets all timings if this `kind` of epoch differs from the last one."""
        if kind != self._kind:
            self._kind, self.plain_batch_seconds = kind, None
            self._timings.clear()
            for replica in self.group:
                replica.is_measured = False

    def note_epoch(self, batch_seconds: float) -> None:
        """Records the speed of an epoch that began with its replicas and its data in place."""
        self._timings.append(batch_seconds)

    def probe_new_workers(self) -> None:
        """Probes the cluster if a worker has joined. The rounds themselves time the others."""
        profiler = profiler_of(self.group.transport)
        if (present := {worker.id for worker in profiler.profiles()}) - self._probed_workers:
            profiler.probe()
            self._probed_workers = present
            self._timings.clear()

    def candidates(self, workload: EpochWork) -> dict[WorkerProfile, float]:
        """Returns the workers that can hold a replica, each with its seconds per batch."""
        group, profiler = self.group, profiler_of(self.group.transport)
        ready = {worker.id: worker for worker in group.transport.workers if worker.ready}
        workers = [worker for worker in profiler.profiles() if worker.id in ready]
        for worker in list(workers):
            if self.needs_same_python and (python := ready[worker.id].python) != PYTHON:
                workers.remove(worker)
                group.warnings.warn_once(
                    f"python {worker.host}",
                    f"{worker.host} is left out: it has Python {python}, and code from your script "
                    f"travels as the bytecode of {PYTHON}. Use one version everywhere.",
                )
        # A host that has just joined was not probed, so its link is taken to be the slowest.
        slowest = min((worker.bytes_per_second for worker in workers), default=0)
        workers = [
            w if profiler.knows_link(w) or not w.is_remote else w._replace(bytes_per_second=slowest)
            for w in workers
        ]
        device, threads, found = group.outer.weights.device, torch.get_num_threads(), {}
        for worker in workers:
            if replica := group.replicas.get(worker.id):
                seconds = replica.batch_seconds
            else:
                are_cpus = device.type == "cpu" and not worker.is_gpu
                thread_ratio = threads / ready[worker.id].threads if are_cpus else 1
                flops_ratio = profiler.master_flops(device, threads) / worker.flops
                seconds = round_sizing.guess_batch_seconds(workload, flops_ratio, thread_ratio)
            if current_policy().can_keep_up(worker, workers, workload, seconds):
                found[worker] = seconds
        return found

    def objection(self, workload: EpochWork) -> str | None:
        """Returns why the plain loop is the better choice, or None if the workers are."""
        candidates, policy = self.candidates(workload), current_policy()
        if len(candidates) < policy.min_replicas:
            return "fewer than two workers can hold a replica and keep it in touch over their link"
        seconds = round_sizing.epoch_seconds(workload.batches, candidates.values())
        if len(self._timings) == self._timings.maxlen:
            seconds = min(self._timings) * workload.batches
        if seconds * policy.min_speedup <= workload.seconds:
            return None
        self._plain_epochs += 1
        if self._plain_epochs % _RETRY_EPOCHS == 0:
            self._timings.clear()
            self.group.drop_all()
        return (
            f"the workers would take {seconds:.3g} s for an epoch, against {workload.seconds:.3g} "
            "s here, and averaging needs more epochs"
        )
