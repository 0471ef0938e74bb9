"""Runs an epoch on the workers: it hands out the batches in rounds, and merges what comes back.

It is asynchronous: no replica ever waits for another, and each result is merged when it arrives.
"""

import queue
import time
from functools import partial

from add_package.broker.submission import Reply, Submission
from add_package.errors import Error
from add_package.training import optimizer_state
from add_package.training.coordinator import buffer_merge, round_sizing
from add_package.training.coordinator.batch_queue import Batch
from add_package.training.coordinator.buffer_merge import ReplicaTotals
from add_package.training.coordinator.local_fallback import LocalFallback
from add_package.training.coordinator.membership import Membership
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.coordinator.model_sync import ModelSync
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_builder import RoundBuilder
from add_package.training.coordinator.training_policy import current_policy
from add_package.training.messages import FinalState, RoundFailed, RoundReport
from add_package.wire import pickling

# A replica trains one round while the next travels. With more, its pulls would be staler.
_ROUNDS_IN_FLIGHT = 2
# A round has at most this many batches until its replica is timed. The first sets kernels up and
# does not count, and with many, a wrong guess would hold up the epoch.
_TRIAL_BATCHES = 3
# Fetching an optimizer's state over a link may take this share of the time since the last fetch.
# More would slow training, and less would leave older state in the user's checkpoints.
_STATE_SHARE = 0.1
# When the master finishes an epoch, it takes this many batches at once for each loader process.
# The processes idle between two takes, and the scheduler runs ahead by one.
_FALLBACK_BATCHES = 12


class Coordinator:
    """The master's loop for one epoch."""

    def __init__(
        self, builder: RoundBuilder, membership: Membership, sync: ModelSync, metrics: EpochMetrics
    ) -> None:
        self._builder, self._membership, self._sync = builder, membership, sync
        self._group, self._batches, self._metrics = builder.group, membership.batches, metrics
        self._optimizer = builder.train_step.optimizer
        self._totals: dict[ReplicaHandle, ReplicaTotals] = {}
        # The replica that was asked for its `FinalState`, and its answer.
        self._asked: ReplicaHandle | None = None
        self._final: FinalState | None = None

    def run(self, fallback: LocalFallback) -> bool:
        """Trains all batches, and returns whether the time that took is typical of the workers."""
        group = self._group
        group.outer.momentum_steps = optimizer_state.momentum_steps(self._optimizer)
        was_settled = len(group.replicas) > 1 and all(replica.has_all_data for replica in group)
        for replica in group:
            replica.must_set_up = True
        try:
            while self._send_rounds():
                self._wait(fallback)
        except BaseException:
            group.drop_all()
            raise
        finally:
            self._write_back()
        if self._batches:
            text = "No worker can go on, so this computer finishes the epoch."
            group.warnings.warn_once("alone", text)
        # A fault of the data or the model, which stopped every worker, is raised here as itself.
        while self._batches:
            fallback.train(self._batches.take(_FALLBACK_BATCHES * fallback.width))
        return was_settled and not self._membership.had_fault

    def _send_rounds(self) -> bool:
        """Gives each replica the rounds that it has room for. Returns whether to wait for any."""
        if self._batches:
            self._membership.update()
        # The slow ones come first: at the end of an epoch, the fast ones take what those leave.
        for replica in sorted(self._group, key=lambda r: -r.batch_seconds):
            while self._batches and len(replica.rounds) < _ROUNDS_IN_FLIGHT:
                started = time.thread_time()
                if not self._builder.submit_round(replica, self._take_batches(replica)):
                    break
                self._note_cpu_time(time.thread_time() - started, replica)
        self._ask_for_final_state()
        return any(self._batches or r.is_needed for other in self._group for r in other.rounds)

    def _take_batches(self, replica: ReplicaHandle) -> list[Batch]:
        """Takes a round's worth of batches, or the replica's fair share of the rest if less."""
        group, own_seconds = self._group, replica.batch_seconds
        if not current_policy().may_train(replica, group):
            return []
        seconds = round_sizing.round_seconds(
            [other.batch_seconds for other in group],
            self._builder.workload.batches,
            group.outer.momentum_steps,
            group.round_cpu_seconds,
            max(other.worker.latency for other in group),
        )

        def busy_seconds(r: ReplicaHandle) -> float:
            """Returns the time until the replica's last delta will have arrived."""
            return r.busy_seconds + r.worker.is_remote * (seconds / 6 + r.worker.latency)

        others = [
            (r.batch_seconds, busy_seconds(r)) for r in group if r is not replica and r.has_batches
        ]
        share = round_sizing.fair_share(
            len(self._batches), own_seconds, busy_seconds(replica), others
        )
        count = min(max(round(seconds / own_seconds), 1), round(share))
        count = count if replica.is_measured else min(count, _TRIAL_BATCHES)
        if not (others or replica.has_batches):
            count = max(count, 1)
        has_arrived = partial(self._builder.data.samples_in, replica.blocks or 0)
        return self._batches.take(count, None if replica.has_all_data else has_arrived)

    def _ask_for_final_state(self) -> None:
        """Once all batches are out, asks the replica with the best link for its `FinalState`."""
        trained = [r for r in self._group if r in self._totals or r.has_batches]
        if self._batches or self._final or self._asked in trained or not trained:
            return

        def merit(r: ReplicaHandle) -> tuple[float, int]:
            """Breaks a tie by batches trained, so that the user's step counts never go back."""
            return r.link_rate, r.batches_trained + sum(len(p.batches) for p in r.rounds)

        self._asked = best = max(trained, key=merit)
        seconds = optimizer_state.size(self._optimizer) / best.worker.bytes_per_second
        is_due = seconds < _STATE_SHARE * (time.monotonic() - self._sync.state_fetched_at)
        wants_state = is_due or not best.worker.is_remote
        self._builder.submit_round(best, [], is_final=True, wants_state=wants_state)

    def _wait(self, fallback: LocalFallback) -> None:
        """Handles the next result. While data travels, a master with no worker trains instead."""
        group = self._group
        is_free = all(replica.worker.is_remote for replica in group)
        is_sending_data = any(pending.blocks for replica in group for pending in replica.rounds)
        if self._batches and is_free and is_sending_data and group.completions.empty():
            group.outer.write_parameters()
            fallback.train(batches := self._batches.take(fallback.width))
            group.outer.read_parameters()
            group.outer.batches += len(batches)
            return
        try:
            # It has a timeout, because on Windows Ctrl-C does not interrupt a wait.
            self._receive(*group.completions.get(timeout=0.1))
        except queue.Empty:
            self._membership.drop_stragglers()

    def _receive(self, submission: Submission, outcome: Reply | Error) -> None:
        owners = (r for r in self._group if any(p.submission is submission for p in r.rounds))
        if not (replica := next(owners, None)):
            return
        if isinstance(outcome, Error):
            self._membership.handle_failure(replica, outcome)
            return
        self._membership.report_incidents(replica, outcome.result.incidents)
        if isinstance(outcome.result, RoundFailed):
            self._membership.handle_failure(replica, outcome.result)
        elif submission is not replica.rounds[0].submission:  # An earlier result was lost.
            self._membership.drop(replica)
        else:
            assert outcome.payload
            self._merge(replica, pickling.loads(outcome.payload))

    def _merge(self, replica: ReplicaHandle, report: RoundReport) -> None:
        group, started = self._group, time.thread_time()
        done = replica.finish_round(report)
        self._batches.give_back(done.batches[report.batches :])
        host, missed = replica.worker.host, done.cached_blocks & ~report.blocks
        group.cached_blocks[host] = (
            group.cached_blocks.get(host, 0) & ~missed | report.cached_blocks
        )
        self._final = report.final or self._final
        if report.delta:
            size = group.effective_size(replica)
            group.outer.merge(report.delta, replica.weights, report.batches, size)
            replica.last_merged_at = group.outer.batches
            self._totals[replica] = self._totals.get(replica, ReplicaTotals()).after(report)
            self._metrics.add_round(replica.worker.name, report)
            self._note_cpu_time(time.thread_time() - started, replica)

    def _note_cpu_time(self, seconds: float, replica: ReplicaHandle) -> None:
        """Updates the running estimate of the master's CPU time per round from one half of it:
        the sending or the merging."""
        if replica.rounds and replica.rounds[-1].is_routine:
            self._group.round_cpu_seconds += 0.1 * (2 * seconds - self._group.round_cpu_seconds)

    def _write_back(self) -> None:
        """Brings the user's model and optimizer up to date. It also runs after an error."""
        model, buffers = self._builder.model, self._builder.train_step.buffers()
        buffer_merge.merge(buffers, model.buffers, list(self._totals.values()))
        if final := self._final:
            self._group.constant_bytes = sum(value.nbytes for value in final.constants.values())
            for index, value in final.constants.items():
                buffer_merge.overwrite(model.constants[index], value)
        self._sync.write_back(self._optimizer, final)
