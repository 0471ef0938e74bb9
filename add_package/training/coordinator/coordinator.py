"""Runs an epoch on the workers: it hands out the batches in rounds, and merges what comes back.

It is asynchronous: no replica ever waits for another, and each result is merged when it arrives.
"""

import queue
import time

from add_package.broker.submission import Reply, Submission
from add_package.errors import Error
from add_package.replication.batches import detached
from add_package.replication.messages import CopyFailed
from add_package.training import optimizer_state
from add_package.training.coordinator import buffer_merge, outer_optimizer
from add_package.training.coordinator.batch_queue import Batch, BatchQueue
from add_package.training.coordinator.buffer_merge import ReplicaTotals
from add_package.training.coordinator.epoch_planner import EpochPlanner
from add_package.training.coordinator.local_fallback import LocalFallback
from add_package.training.coordinator.membership import Membership
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.coordinator.model_sync import ModelSync
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_builder import RoundBuilder
from add_package.training.coordinator.round_dealer import take_round
from add_package.training.coordinator.training_policy import current_policy
from add_package.training.messages import FinalState, RoundReport, load_report

# A replica trains one round while the next travels. With more, its pulls would be staler.
_ROUNDS_IN_FLIGHT = 2
# Fetching an optimizer's state over a link may take this share of the time since the last fetch.
# More would slow training, and less would leave older state in the user's checkpoints.
_STATE_SHARE = 0.1
# When the master finishes an epoch, it takes this many batches at once for each loader process.
# The processes idle between two takes, and the scheduler runs ahead by one.
_FALLBACK_BATCHES = 12


class Coordinator:
    """The master's loop for one epoch."""

    def __init__(
        self,
        builder: RoundBuilder,
        planner: EpochPlanner,
        sync: ModelSync,
        metrics: EpochMetrics,
        fallback: LocalFallback,
    ) -> None:
        self._builder, self._planner, self._sync = builder, planner, sync
        self._group, self._metrics, self._fallback = builder.group, metrics, fallback
        self._step = builder.train_step
        self._membership = Membership(planner, builder.data, builder.workload)
        self._totals: dict[ReplicaHandle, ReplicaTotals] = {}
        # The replica that was asked for its `FinalState`, and its answer.
        self._asked: ReplicaHandle | None = None
        self._final: FinalState | None = None
        # The replicas' seconds per batch, once they have turned out to be too slow.
        self._losing_pace: float | None = None
        group = self._group
        self._was_settled = len(group.replicas) > 1 and all(r.is_stocked for r in group)
        group.outer.momentum_steps = optimizer_state.momentum_steps(self._step.optimizers)
        group.outer.start = outer_optimizer.start_for(self._step.optimizers)
        self.set_up_again()

    def set_up_again(self) -> None:
        """Has each replica's next round bring the builder's model."""
        for replica in self._group:
            replica.must_set_up = True

    def is_starting(self) -> bool:
        """Sends the replicas what they need before any batch. Says whether all still wait."""
        group = self._group
        while not group.completions.empty():
            self._receive(*group.completions.get())
        self._membership.update()
        if any(current_policy().may_train(replica, group) for replica in group):
            return False
        for replica in group:
            while len(replica.rounds) < _ROUNDS_IN_FLIGHT:
                if not self._builder.submit_round(replica, []):
                    break
        return bool(group.replicas)

    def run(self, batches: BatchQueue) -> bool:
        """Trains all batches, and returns whether the time that took is typical of the workers."""
        group, schedule = self._group, batches.schedule
        self._batches = self._membership.batches = batches
        self._builder.counting = schedule.counting
        try:
            try:
                while self._send_rounds():
                    self._wait()
            except BaseException:
                group.drop_all()
                raise
            finally:
                self._write_back()
            self._finish_alone()
        finally:
            schedule.finish()
        return self._was_settled and not (self._membership.had_fault or self._losing_pace)

    def _finish_alone(self) -> None:
        """Trains what no worker has. A fault that stopped every worker is raised here as itself."""
        batches, warnings = self._batches, self._group.warnings
        if self._losing_pace:
            self._planner.note_lost_try(self._losing_pace)
            times = self._losing_pace / self._builder.workload.batch_seconds
            warnings.warn_of_plain_loop(
                f"the workers together took {times:.2f} times as long for a batch as it does, and "
                "averaging needs more epochs. They are tried again later"
            )
        elif batches:
            warnings.warn_once("alone", "No worker can go on, so this computer finishes the epoch.")
        while batches:
            taken = batches.take(_FALLBACK_BATCHES * self._fallback.loader.width)
            self._fallback.train(taken, batches.schedule)

    @property
    def _is_dealing(self) -> bool:
        return bool(self._batches) and not self._losing_pace

    def _send_rounds(self) -> bool:
        """Gives each replica the rounds that it has room for. Returns whether to wait for any."""
        group, builder = self._group, self._builder
        if self._is_dealing:
            self._membership.update()
        # Each gets its first round before any gets its second. The slow ones come first: at the
        # end of an epoch, the fast ones take what those leave.
        for depth in range(_ROUNDS_IN_FLIGHT):
            for replica in sorted(group, key=lambda r: -r.batch_seconds):
                if self._is_dealing and len(replica.rounds) == depth:
                    started = time.thread_time()
                    taken = take_round(
                        replica, group, self._batches, builder.data, builder.workload
                    )
                    if builder.submit_round(replica, taken):
                        self._note_cpu_time(time.thread_time() - started, replica)
        self._ask_for_final_state()
        return any(self._is_dealing or r.is_needed for other in group for r in other.rounds)

    def _ask_for_final_state(self) -> None:
        """Once all batches are out, asks the replica with the best link for its `FinalState`."""
        trained = [r for r in self._group if r in self._totals or r.has_batches]
        if self._is_dealing or self._final or self._asked in trained or not trained:
            return

        def merit(r: ReplicaHandle) -> tuple[float, int]:
            """Breaks a tie by batches trained, so that the user's step counts never go back."""
            return r.link_rate, r.batches_trained + sum(len(p.batches) for p in r.rounds)

        self._asked = best = max(trained, key=merit)
        seconds = optimizer_state.size(self._step.optimizers) / best.worker.bytes_per_second
        is_due = seconds < _STATE_SHARE * (time.monotonic() - self._sync.state_fetched_at)
        wants_state = is_due or not best.worker.is_remote
        self._builder.submit_round(best, [], is_final=True, wants_state=wants_state)

    def _wait(self) -> None:
        """Handles the next result. While data travels, a master with no worker trains instead."""
        group, fallback = self._group, self._fallback
        is_free = all(replica.worker.is_remote for replica in group)
        is_sending_data = any(pending.blocks for replica in group for pending in replica.rounds)
        is_sending_data |= bool(group.files) and not any(r.has_first_files for r in group)
        if self._batches and is_free and is_sending_data and group.completions.empty():
            group.outer.write_parameters()
            batches = self._batches.take(fallback.loader.width)
            try:
                fallback.train(batches, self._batches.schedule)
            finally:
                group.outer.read_parameters()
            group.outer.batches += len(batches)
            return
        try:
            # It has a timeout, because on Windows Ctrl-C does not interrupt a wait.
            self._receive(*group.completions.get(timeout=0.1))
        except queue.Empty:
            self._membership.drop_stragglers(is_dealing=self._is_dealing)

    def _receive(self, submission: Submission, outcome: Reply | Error) -> None:
        owners = (r for r in self._group if any(p.submission is submission for p in r.rounds))
        if not (replica := next(owners, None)):
            return
        if isinstance(outcome, Error):
            self._membership.handle_failure(replica, outcome)
            return
        self._membership.report_incidents(replica, outcome.result.incidents)
        if isinstance(outcome.result, CopyFailed):
            self._membership.handle_failure(replica, outcome.result)
        elif submission is not replica.rounds[0].submission:  # An earlier result was lost.
            self._membership.drop(replica)
        else:
            assert outcome.payload
            self._merge(replica, load_report(outcome.payload))

    def _merge(self, replica: ReplicaHandle, report: RoundReport) -> None:
        group, started = self._group, time.thread_time()
        had_all_blocks, done = replica.has_all_data, replica.finish_round(report)
        host, missed = replica.worker.host, done.cached_blocks & ~report.blocks
        group.cached_blocks[host] = (
            group.cached_blocks.get(host, 0) & ~missed | report.cached_blocks
        )
        if group.files and report.held_files:
            coming = (p.files for r in group if r.worker.host == host for p in r.rounds)
            group.files.note_held(host, report.held_files, coming)
        self._final = report.final or self._final
        if report.delta:
            size = group.effective_size(replica)
            group.outer.merge(report.delta, replica.weights, report.batches, size)
            replica.last_merged_at = group.outer.batches
            self._totals[replica] = self._totals.get(replica, ReplicaTotals()).after(report)
            self._batches.schedule.note_trained(report.batches, report.scheduler_calls)
            self._builder.counting.add(report.deviations)
            results = detached(report.results, self._step.device)
            self._metrics.add_round(
                replica.worker.name, [b.position for b in done.batches], results
            )
            self._note_cpu_time(time.thread_time() - started, replica)
            if self._is_dealing:
                self._losing_pace = self._planner.is_losing(self._builder.workload)
        if left := done.batches[report.batches :]:
            self._batches.give_back(left)
            if had_all_blocks and done.files is not None:
                self._note_missed_file(left[0])

    def _note_missed_file(self, batch: Batch) -> None:
        """Makes hosts pull all files, after a batch has failed with only a part of them.

        The batch is first loaded here, which raises if the files are not to blame.
        """
        next(self._fallback.loader.load([batch.indices]))
        if (files := self._group.files) and not files.was_wrong:
            files.was_wrong = True
            for replica in self._group:
                replica.has_first_files &= not replica.worker.is_remote

    def _note_cpu_time(self, seconds: float, replica: ReplicaHandle) -> None:
        """Updates the running estimate of the master's CPU time per round from one half of it:
        the sending or the merging."""
        if replica.rounds and replica.rounds[-1].is_routine:
            self._group.round_cpu_seconds += 0.1 * (2 * seconds - self._group.round_cpu_seconds)

    def _write_back(self) -> None:
        """Brings the user's models and optimizers up to date. It also runs after an error."""
        model = self._builder.model
        buffer_merge.merge(self._step.buffers(), model.buffers, list(self._totals.values()))
        if final := self._final:
            self._group.constant_bytes = sum(value.nbytes for value in final.constants.values())
            for index, value in final.constants.items():
                buffer_merge.overwrite(model.constants[index], value)
        self._sync.write_back(self._step, final)
