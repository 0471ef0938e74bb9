"""The thresholds that decide whether workers train an epoch, and how long they are waited for."""

import math
from collections.abc import Sequence

from add_package.planning.profiler import WorkerProfile
from add_package.replication.policy_holder import PolicyHolder
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_sizing import EpochWork, delta_bytes_per_second

# With fewer bytes per weight and batch than this, a replica only drifts away. It lets a round of
# 12 batches send about half a percent of the weights.
_LEAST_BYTES = 0.0005
# What a replica needs before it can start may take this many plain epochs to arrive. Hosts cache
# it, so a long run repays more, and a short one less.
_START_EPOCHS = 10


class TrainingPolicy:
    """The policy that ships. A test or a benchmark substitutes its own, with `decided_by`."""

    # A plain epoch this short is not even worth probing the workers for.
    shortest_epoch_seconds = 1.0
    # The plain loop keeps a run until that, with the rest of its epoch, lasts this many times the
    # replicas' start. Early batches teach half as much when spread, so a shorter run would lose.
    start_ratio = 4.0
    # It also keeps a run until that has so many batches. Each replica would take only a third of
    # those first steps, and 50 batches of fine-tuning then ended 20 points behind.
    shortest_run_batches = 80
    # For how long the plain loop is timed. That is a tenth of the shortest epoch.
    timing_seconds = 0.1
    # Replicas need more epochs than the plain loop does, so a mere tie would lose.
    min_speedup = 1.25
    # Workers are tried even where the probes promise less. Only this many times the plain loop's
    # time is beyond what a probe gets wrong, and then the try waits until it can be afforded.
    hopeless_slowdown = 2.0
    # Whether the plain loop goes on until the first replica is ready.
    trains_while_starting = True
    # One replica would only be the plain loop on another computer.
    min_replicas = 2
    # A round is overdue this long after twice its expected time. Less would drop a replica for a
    # hiccup of Wi-Fi, and more would keep the end of an epoch waiting for a closed lid.
    grace_seconds = 2.0
    # For how long all replicas may be overdue at once. A link that stalls is back sooner.
    standstill_seconds = 30.0

    def can_keep_up(
        self, worker: WorkerProfile, workers: Sequence[WorkerProfile], load: EpochWork, batch: float
    ) -> bool:
        """Returns whether a worker's link carries enough, if a batch takes it `batch` seconds."""
        rate = delta_bytes_per_second(worker, workers)
        is_enough = rate * max(batch, load.batch_seconds / 4) >= _LEAST_BYTES * load.weights
        arrival = (load.weights + load.start_bytes) / worker.bytes_per_second
        return not worker.is_remote or (is_enough and arrival < _START_EPOCHS * load.seconds)

    def may_train(self, replica: ReplicaHandle, group: ReplicaGroup) -> bool:
        """Returns whether a replica gets batches yet. It need not wait for the rest of `group`."""
        has_data = replica.has_all_data or bool(replica.blocks and not replica.needs_all_blocks)
        return has_data and replica.has_first_files


class AlwaysSpread(TrainingPolicy):
    """Uses the workers even where they would not pay, in order to show, time or test them."""

    shortest_epoch_seconds = start_ratio = min_speedup = 0.0
    shortest_run_batches = 0
    hopeless_slowdown = math.inf
    trains_while_starting = False


_holder = PolicyHolder(TrainingPolicy())
current_policy, decided_by = _holder.current, _holder.substituted
