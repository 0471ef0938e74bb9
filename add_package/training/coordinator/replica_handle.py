"""One copy, as the master knows it: where its weights are, what it holds, and what it owes."""

import time
from collections import deque
from typing import NamedTuple

import torch

from add_package.broker.jobs import KeepAlive, Submission
from add_package.planning.profiler import WorkerProfile
from add_package.training.coordinator.batch_queue import Batch
from add_package.training.messages import Data, Report

# A copy that is this late, beyond twice its time, is not waited for.
_GRACE_SECONDS = 2.0
# For starting a loader process, which imports torch.
_LOADER_START_SECONDS = 30.0


class Round(NamedTuple):
    job: Submission
    batches: list[Batch]
    # One bit for each block of data that it carries, and for each that it should find in stock.
    blocks: int
    stocked: int
    # Expected.
    seconds: float
    # Whether the epoch has to wait for it.
    is_needed: bool
    # Whether only the size of changes can have kept the copy waiting for it.
    is_routine: bool


class ReplicaHandle:
    def __init__(self, member: WorkerProfile, like: torch.Tensor, seconds_per_batch: float) -> None:
        self.member, self.hold, self.serial = member, KeepAlive(), 0
        # What it has sent and been sent, added up.
        self.weights = torch.zeros_like(like)
        # The oldest first: one is trained while the next travels.
        self.rounds: deque[Round] = deque()
        self._head_started = 0.0

        self.seconds_per_batch, self.is_measured = seconds_per_batch, False
        # How much of its calculated budget the link has turned out to carry.
        self.throttle = 1.0

        # The count of merged batches when its latest were.
        self.in_touch = 0
        # In all epochs.
        self.batches_trained = 0

        # What its next round must do.
        self.must_open = self.must_catch_up = self.must_take_state = True
        self.must_forget = False

        self.data: Data | None = None
        # One bit per block; None until it has said what its host has in stock.
        self.blocks: int | None = None
        self.needs_all_blocks = False

    def send(self, round_: Round) -> None:
        if not self.rounds:
            self._head_started = time.monotonic()
        self.rounds.append(round_)
        self.serial += 1

    def note(self, report: Report) -> Round:
        """Of its oldest round."""
        done, self._head_started = self.rounds.popleft(), time.monotonic()
        self.batches_trained += report.batches
        if report.batches:
            trust = 0.5 if self.is_measured else 1
            self.seconds_per_batch += trust * (report.seconds_per_batch - self.seconds_per_batch)
            self.is_measured = True
        if done.is_routine and report.batches:
            # Wi-Fi carries less than a probe suggests once all hosts talk at the same time.
            waited = report.idle_seconds > 0.05 * report.batches * report.seconds_per_batch
            self.throttle = min(max(self.throttle * (0.85 if waited else 1.05), 0.2), 1.0)
        self.needs_all_blocks |= report.batches < len(done.batches)
        return done

    @property
    def has_all_data(self) -> bool:
        return (
            self.data is not None
            and self.blocks is not None
            and self.blocks.bit_count() == self.data.blocks
        )

    @property
    def has_batches(self) -> bool:
        return any(round_.batches for round_ in self.rounds)

    @property
    def busy_seconds(self) -> float:
        if not self.rounds:
            return 0.0
        spent = min(time.monotonic() - self._head_started, self.rounds[0].seconds)
        return sum(round_.seconds for round_ in self.rounds) - spent

    @property
    def seconds_overdue(self) -> float:
        """Is negative or 0 while its oldest round is still expected."""
        if not (self.rounds and self.is_measured):
            return 0.0
        grace = _GRACE_SECONDS + self.loader_seconds
        return time.monotonic() - self._head_started - 2 * self.rounds[0].seconds - grace

    @property
    def loader_seconds(self) -> float:
        """How long its worker may take to notice a loader process that hangs, and to replace it."""
        if not (self.data and self.data.options.num_workers):
            return 0.0
        return max(*self.data.patience, self.data.options.timeout) + _LOADER_START_SECONDS
