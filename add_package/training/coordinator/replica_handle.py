"""One replica, as the master knows it: its weights, its data, its speed and its pending rounds."""

import math
import time
from collections import deque
from typing import Any, NamedTuple

import torch

from add_package.broker.submission import KeepAlive, Submission
from add_package.planning.profiler import WorkerProfile
from add_package.replication.dealing import Retrial
from add_package.replication.messages import DatasetDescription
from add_package.training.coordinator.batch_queue import Batch
from add_package.training.messages import RoundReport

# The time allowed for starting a loader process, which imports torch: seconds on a warm disk.
_LOADER_START_SECONDS = 30.0
# A replica that idles for more than this share of a round was kept waiting by its link. Its budget
# then falls quickly, and recovers slowly. The floor keeps a replica from drifting away.
_IDLE_SHARE, _THROTTLE_DOWN, _THROTTLE_UP, _MIN_THROTTLE = 0.05, 0.85, 1.05, 0.2


class PendingRound(NamedTuple):
    """A round that has been sent, and not answered yet."""

    submission: Submission
    batches: list[Batch]
    # The blocks of data that it carries, and those that its host's disk cache should have.
    blocks: int
    cached_blocks: int
    # The shared files that it pulls, as `RoundRequest.files`.
    files: Any
    expected_seconds: float
    # Whether the epoch has to wait for it.
    is_needed: bool
    # Whether it directly follows other batches and carries nothing extra. Then only the size of
    # the deltas can have kept the replica waiting for it.
    is_routine: bool


class ReplicaHandle:
    """The master's record of one replica. The worker keeps the replica for as long as this."""

    def __init__(self, worker: WorkerProfile, like: torch.Tensor, batch_seconds: float) -> None:
        self.worker, self.keep_alive, self.next_serial = worker, KeepAlive(), 0
        # The sum of all deltas that it has sent and been sent: its weights, less its residual.
        self.weights = torch.zeros_like(like)
        # The oldest round comes first.
        self.rounds: deque[PendingRound] = deque()
        self._oldest_started = 0.0

        # Its seconds per batch are a guess until it `is_measured`.
        self.batch_seconds, self.is_measured = batch_seconds, False
        # The same, of each of its last few rounds.
        self._recent_seconds: deque[float] = deque(maxlen=3)
        self.retrial = Retrial()
        # The share of its calculated budget that the link has turned out to carry.
        self.throttle = 1.0
        # `OuterOptimizer.batches` when its last delta was merged, and its own count in all epochs.
        self.last_merged_at = self.batches_trained = 0

        # What its next round must do.
        self.must_set_up = self.must_catch_up = self.must_load_state = True
        self.must_discard_residual = False

        self.data: DatasetDescription | None = None
        # The blocks that it has. That is None until its first report on this data set.
        self.blocks: int | None = None
        # Whether its data set has turned out not to work on a part of the blocks.
        self.needs_all_blocks = False
        # Whether its host has the shared files that it needs before any batch, if there are any.
        self.has_first_files = False

    def start_round(self, pending: PendingRound) -> None:
        """Records a round that is being sent."""
        if not self.rounds:
            self._oldest_started = time.monotonic()
        self.rounds.append(pending)
        self.next_serial += 1

    def finish_round(self, report: RoundReport) -> PendingRound:
        """Learns from the report on its oldest round, and returns that round."""
        done, self._oldest_started = self.rounds.popleft(), time.monotonic()
        self.batches_trained += report.batches
        if report.batches:
            self.retrial.note_work()
            weight = 0.5 if self.is_measured and not self.retrial.tries else 1
            self.batch_seconds += weight * (report.batch_seconds - self.batch_seconds)
            self.is_measured = True
            self._recent_seconds.append(report.batch_seconds)
        if done.is_routine and report.batches:
            # Wi-Fi carries less than a probe suggests once all hosts talk at the same time.
            waited = report.idle_seconds > _IDLE_SHARE * report.batches * report.batch_seconds
            factor = _THROTTLE_DOWN if waited else _THROTTLE_UP
            self.throttle = min(max(self.throttle * factor, _MIN_THROTTLE), 1.0)
        self.blocks = report.blocks
        self.needs_all_blocks |= report.batches < len(done.batches)
        self.has_first_files = True
        return done

    @property
    def is_settled(self) -> bool:
        """Whether it has trained enough rounds for one slow round not to count."""
        return self.is_measured and len(self._recent_seconds) == self._recent_seconds.maxlen

    @property
    def best_seconds(self) -> float:
        """The seconds per batch of the quickest of its last few rounds."""
        return min(self._recent_seconds)

    @property
    def has_all_data(self) -> bool:
        return self.data is not None and self.blocks == (1 << self.data.block_count) - 1

    @property
    def is_stocked(self) -> bool:
        """Whether it could train any batch, given the time to pull that batch's own files."""
        return self.has_all_data and self.has_first_files

    @property
    def has_batches(self) -> bool:
        return any(pending.batches for pending in self.rounds)

    @property
    def link_rate(self) -> float:
        """The bytes per second of its link, which are unlimited if it needs none."""
        return self.worker.bytes_per_second if self.worker.is_remote else math.inf

    @property
    def busy_seconds(self) -> float:
        """The time that its pending rounds should still take."""
        if not self.rounds:
            return 0.0
        spent = min(time.monotonic() - self._oldest_started, self.rounds[0].expected_seconds)
        return sum(pending.expected_seconds for pending in self.rounds) - spent

    def seconds_overdue(self, grace: float) -> float:
        """Returns by how much its oldest round exceeds twice its time and `grace`, or at most 0."""
        if not (self.rounds and self.is_measured):
            return 0.0
        allowed = 2 * self.rounds[0].expected_seconds + grace + self.loader_seconds
        return time.monotonic() - self._oldest_started - allowed

    @property
    def loader_seconds(self) -> float:
        """The time that its worker may take to notice a loader process hang, and to replace it."""
        if not (self.data and self.data.options.num_workers):
            return 0.0
        return max(*self.data.patience, self.data.options.timeout) + _LOADER_START_SECONDS
