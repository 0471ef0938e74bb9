"""Decides whether an epoch is quicker on the workers than in the plain loop, and on which."""

from collections import deque

import torch

from add_package.broker.lanes import PYTHON
from add_package.planning.profiler import WorkerProfile, profiler_of
from add_package.training.coordinator import round_sizing
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.round_sizing import EpochWork
from add_package.training.coordinator.training_policy import current_policy

# The workers get another try once the plain loop has run for this many times what a try costs, and
# after each try that fails for twice as long. They may have been slow only for a while.
_PATIENCE_RATIO = 10
# However costly a try is thought to be, there is one after this many plain epochs.
_RETRY_EPOCHS = 10
# A try costs a few batches on the slowest worker, and some seconds to set up the replicas.
_TRY_BATCHES, _TRY_SECONDS = 3, 0.5
# A running epoch is taken from replicas only if they miss the policy's speed-up by this factor.
_MARGIN = 1.25
# Beside an epoch this long, timing the links a second time costs little.
_LONG_EPOCH_SECONDS = 10.0


class EpochPlanner:
    """Compares the plain loop's speed with the workers', as their real rounds show it."""

    def __init__(self, group: ReplicaGroup) -> None:
        self.group = group
        # The plain loop's figures for an `EpochWork`. The first is None until it is measured.
        self.plain_batch_seconds: float | None = None
        self.cpu_share = 1.0
        # Whether the model or the data set travels with bytecode.
        self.needs_same_python = False
        # The seconds per batch of the workers' last two epochs. One slow epoch proves nothing.
        self._timings: deque[float] = deque(maxlen=2)
        # What the plain loop has done since the workers last lost, and how often they have.
        self._plain_epochs, self._plain_seconds, self._lost_tries = 0, 0.0, 0
        # The time and the batches of all plain epochs.
        self._run_seconds, self._run_batches = 0.0, 0
        # Whether the workers are being tried, whatever the probes say.
        self._is_trying = False
        self._probed_workers: set[str] = set()
        self._kind: object = None

    def begin_epoch(self, kind: object) -> None:
        """Forgets all timings if this `kind` of epoch differs from the last one."""
        if kind != self._kind:
            self._kind, self.plain_batch_seconds = kind, None
            self._timings.clear()
            for replica in self.group:
                replica.is_measured = False

    def timing(self, kind: object) -> tuple[float, float] | None:
        """Returns `plain_batch_seconds` and `cpu_share`, if they are known for such an epoch."""
        seconds = self.plain_batch_seconds if kind == self._kind else None
        return None if seconds is None else (seconds, self.cpu_share)

    def note_epoch(self, batch_seconds: float) -> None:
        """Records the speed of an epoch that began with its replicas and its data in place."""
        self._timings.append(batch_seconds)
        self._is_trying = False

    def note_lost_try(self, batch_seconds: float) -> None:
        """Records the speed of replicas that were so slow that their epoch was taken from them."""
        self._timings.extend([batch_seconds] * 2)
        self._is_trying = False

    def note_plain_epoch(self, seconds: float, batches: int) -> None:
        """Records an epoch, or the rest of one, that the plain loop has trained."""
        self.plain_batch_seconds = seconds / batches
        self._plain_epochs += 1
        self._plain_seconds += seconds
        self._run_seconds += seconds
        self._run_batches += batches

    def is_losing(self, workload: EpochWork) -> float | None:
        """Returns the replicas' seconds per batch, if their own rounds show that they are too slow.

        One that is not yet measured counts as being as quick as the master.
        """
        replicas, plain = list(self.group), workload.batch_seconds
        if not replicas or not any(replica.is_settled for replica in replicas):
            return None
        paces = (r.best_seconds if r.is_settled else min(r.batch_seconds, plain) for r in replicas)
        seconds = 1 / sum(1 / pace for pace in paces)
        return seconds if seconds * current_policy().min_speedup > _MARGIN * plain else None

    def is_too_early(self, workload: EpochWork) -> bool:
        """Says whether the run, up to this epoch's end, is too short to repay a start."""
        if self.group.setups:
            return False
        if self._run_batches + workload.batches < current_policy().shortest_run_batches:
            return True
        profiler = profiler_of(self.group.transport)
        probed = (w for w in profiler.profiles() if w.is_remote and profiler.knows_link(w))
        start = round_sizing.start_seconds(workload, (w.bytes_per_second for w in probed))
        return self._run_seconds + workload.seconds < current_policy().start_ratio * start

    def probe_new_workers(self, workload: EpochWork) -> None:
        """Probes the cluster if a worker has joined. The rounds themselves time the others.

        One stall of a link should not cost a long epoch, so a bad result is checked.
        """
        profiler = profiler_of(self.group.transport)
        if (present := {worker.id for worker in profiler.profiles()}) - self._probed_workers:
            profiler.probe()
            self._probed_workers = present
            self._timings.clear()
            is_long = workload.seconds > _LONG_EPOCH_SECONDS
            if is_long and (self.is_too_early(workload) or self._objection(workload)):
                profiler.recheck_links()

    def candidates(self, workload: EpochWork) -> dict[WorkerProfile, float]:
        """Returns the workers that can hold a replica, each with its seconds per batch."""
        group, profiler = self.group, profiler_of(self.group.transport)
        ready = {worker.id: worker for worker in group.transport.workers if worker.ready}
        workers = [worker for worker in profiler.profiles() if worker.id in ready]
        for worker in list(workers):
            if self.needs_same_python and (python := ready[worker.id].python) != PYTHON:
                workers.remove(worker)
                group.warnings.warn_of_other_python(worker.host, python)
        # A host that has just joined was not probed, so its link is taken to be the slowest.
        slowest = min((worker.bytes_per_second for worker in workers), default=0)
        workers = [
            w if profiler.knows_link(w) or not w.is_remote else w._replace(bytes_per_second=slowest)
            for w in workers
        ]
        device, threads, found = group.outer.target.device, torch.get_num_threads(), {}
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
        """Returns why the plain loop is the better choice, or None if the workers should train."""
        if objection := self._objection(workload):
            slowest = max(self.candidates(workload).values(), default=0)
            cost = (_TRY_SECONDS + _TRY_BATCHES * slowest) * 2**self._lost_tries
            is_due = self._plain_seconds >= _PATIENCE_RATIO * cost
            if is_due or self._plain_epochs >= _RETRY_EPOCHS:
                self._look_again()
                return self._objection(workload)
        return objection

    def _look_again(self) -> None:
        """Forgets all that was measured of the workers and their links."""
        self._plain_epochs, self._plain_seconds, self._is_trying = 0, 0.0, True
        self._lost_tries += 1
        self._timings.clear()
        self.group.drop_all()
        profiler_of(self.group.transport).probe(again=True)

    def _objection(self, workload: EpochWork) -> str | None:
        candidates, policy = self.candidates(workload), current_policy()
        if len(candidates) < policy.min_replicas:
            return "fewer than two workers can hold a replica and keep it in touch over their link"
        if len(self._timings) == self._timings.maxlen:
            seconds = min(self._timings) * workload.batches
            is_worth_it = seconds * policy.min_speedup <= workload.seconds
        else:
            seconds = round_sizing.epoch_seconds(workload.batches, candidates.values())
            is_worth_it = self._is_trying or seconds < policy.hopeless_slowdown * workload.seconds
        if is_worth_it:
            return None
        return (
            f"the workers would take {seconds:.3g} s for an epoch, against {workload.seconds:.3g} "
            "s here, and averaging needs more epochs. They are tried again later"
        )
