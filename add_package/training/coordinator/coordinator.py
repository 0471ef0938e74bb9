"""An epoch on the workers: it deals the batches out in rounds, and merges what comes back."""

import contextlib
import math
import queue
import time
from functools import partial

from add_package.broker.jobs import Reply, Submission
from add_package.errors import Error
from add_package.training import param_groups
from add_package.training.coordinator import buffer_merge, optimizer_state, round_sizing
from add_package.training.coordinator.batch_queue import Batch, Batches
from add_package.training.coordinator.local_fallback import Fallback
from add_package.training.coordinator.membership import Membership
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_builder import RoundBuilder
from add_package.training.coordinator.round_sizing import Work
from add_package.training.messages import Report, RoundFailed
from add_package.training.train_step import buffers_of
from add_package.wire import pickling

# One round is trained while the next travels.
_DEPTH = 2
# Until a copy's speed is known.
_TRIAL_BATCHES = 3
# What getting an optimizer's state over a link may cost, as a share of the time since the last.
_STATE_SHARE = 0.1
# For each loader process, how many batches the master takes at once when it finishes an epoch.
_FALLBACK_BATCHES = 12


class Coordinator:
    def __init__(
        self,
        team: ReplicaGroup,
        briefing: RoundBuilder,
        batches: Batches,
        work: Work,
        tally: EpochMetrics,
    ) -> None:
        self._team, self._briefing, self._stepper = team, briefing, briefing.stepper
        self._batches, self._work, self._tally = batches, work, tally
        self._attendance = Membership(team, batches, work)
        self._trained: dict[ReplicaHandle, buffer_merge.Trained] = {}
        # Of one copy: what there is no merging of.
        self._asked: ReplicaHandle | None = None
        self._last_report: Report | None = None

    def run(self, fallback: Fallback) -> bool:
        """Returns whether the epoch was a fair sample of the team's speed."""
        team, stepper = self._team, self._stepper
        team.merged.memory = optimizer_state.memory(stepper.optimizer)
        partners = team.partners.values()
        was_settled = len(partners) > 1 and all(partner.has_all_data for partner in partners)
        for partner in partners:
            partner.must_open = True
        try:
            while self._deal_all():
                self._wait(fallback)
        except BaseException:
            team.dismiss()
            raise
        finally:
            self._hand_over()
        if self._batches:
            team.say_once("alone", "No worker can go on, so this computer finishes the epoch.")
        # What no worker could do. A fault of the data or the model is raised here, as itself.
        while self._batches:
            fallback.train(self._batches.take(_FALLBACK_BATCHES * fallback.width))
        return was_settled and not (self._attendance.losses or self._attendance.was_disturbed)

    def _hand_over(self) -> None:
        team, stepper, script = self._team, self._stepper, self._briefing.script
        live = buffers_of(stepper.model, stepper.loss_fn)
        buffer_merge.merge(live, script.buffers, list(self._trained.values()))
        if report := self._last_report:
            team.constant_bytes = sum(value.nbytes for value in report.constants.values())
            for place, value in report.constants.items():
                buffer_merge.replace(script.constants[place], value)
            param_groups.update(stepper.optimizer, report.groups)
            team.state_in_groups |= {(i, n) for i, own in enumerate(report.groups) for n in own}
            team.warn_of_side_effects(report.side_effects)
            if report.optimizer_state is not None:
                optimizer_state.load(stepper.optimizer, report.optimizer_state)
                team.state_fetched = time.monotonic()
        team.hand_over(stepper.optimizer)

    def _deal_all(self) -> bool:
        """Returns whether there is anything to wait for."""
        partners = self._team.partners.values()
        if self._batches:
            self._attendance.recruit()
        # The slow ones first: at the end of an epoch, the fast ones take what those leave.
        for partner in sorted(partners, key=lambda p: -p.seconds_per_batch):
            while self._batches and len(partner.rounds) < _DEPTH and self._deal(partner):
                pass
        self._ask_for_state()
        return any(self._batches or r.is_needed for partner in partners for r in partner.rounds)

    def _wait(self, fallback: Fallback) -> None:
        """While data is on its way and this computer has no worker, the master trains."""
        team, partners = self._team, self._team.partners.values()
        is_free = all(partner.member.is_remote for partner in partners)
        is_loading = any(round_.blocks for partner in partners for round_ in partner.rounds)
        if self._batches and is_free and is_loading and team.outcomes.empty():
            team.merged.write()
            fallback.train(batches := self._batches.take(fallback.width))
            team.merged.read()
            team.merged.batches += len(batches)
            return
        with contextlib.suppress(queue.Empty):
            # With a timeout, because on Windows Ctrl-C does not interrupt a wait.
            self._receive(*team.outcomes.get(timeout=0.1))
            return
        self._attendance.give_up_on_stragglers()

    def _deal(self, partner: ReplicaHandle) -> bool:
        started = time.thread_time()
        batches = self._take(partner)
        if not self._send(partner, batches):
            return False
        self._note_merging(time.thread_time() - started, partner)
        return True

    def _send(self, partner: ReplicaHandle, batches: list[Batch], **wishes: bool) -> bool:
        if round_ := self._briefing.next_round(partner, batches, **wishes):
            partner.send(round_)
            self._team.master.submit(round_.job, self._team.outcomes)
        return bool(round_)

    def _take(self, partner: ReplicaHandle) -> list[Batch]:
        is_complete = partner.has_all_data
        if not (is_complete or (partner.blocks and not partner.needs_all_blocks)):
            return []
        team, step = self._team, partner.seconds_per_batch
        others = [p for p in team.partners.values() if p is not partner and p.has_batches]
        steps = [p.seconds_per_batch for p in team.partners.values()]
        latency = max(p.member.latency for p in team.partners.values())
        seconds = round_sizing.round_seconds(
            steps, self._work.batches, team.merged.memory, team.merging_seconds, latency
        )

        def busy(p: ReplicaHandle) -> float:
            """With the way of its last change."""
            return p.busy_seconds + p.member.is_remote * (seconds / 6 + p.member.latency)

        rest = [(p.seconds_per_batch, busy(p)) for p in others]
        fair = round_sizing.fair_share(len(self._batches), step, busy(partner), rest)
        count = min(max(round(seconds / step), 1), round(fair))
        count = count if partner.is_measured else min(count, _TRIAL_BATCHES)
        if not (others or partner.has_batches):
            count = max(count, 1)
        available = partial(self._briefing.data.are_in, partner.blocks or 0)
        return self._batches.take(count, None if is_complete else available)

    def _ask_for_state(self) -> None:
        """Of the nearest copy, behind its last round."""
        team = self._team
        trained = [p for p in team.partners.values() if p in self._trained or p.has_batches]
        if self._batches or self._last_report or self._asked in trained or not trained:
            return

        def nearness(p: ReplicaHandle) -> tuple[float, int]:
            """Of equally near ones, the most trained: its counts of steps then never go back."""
            rate = p.member.bytes_per_second if p.member.is_remote else math.inf
            return rate, p.batches_trained + sum(len(round_.batches) for round_ in p.rounds)

        nearest = max(trained, key=nearness)
        seconds = optimizer_state.size(self._stepper.optimizer) / nearest.member.bytes_per_second
        is_due = seconds < _STATE_SHARE * (time.monotonic() - team.state_fetched)
        self._asked = nearest
        self._send(nearest, [], is_last=True, wants_state=is_due or not nearest.member.is_remote)

    def _receive(self, job: Submission, outcome: Reply | Error) -> None:
        partners = self._team.partners.values()
        partner = next((p for p in partners if any(r.job is job for r in p.rounds)), None)
        if not partner:
            return
        if isinstance(outcome, Reply):
            self._attendance.heed_incidents(partner, outcome.result.incidents)
        if isinstance(outcome, Error):
            self._attendance.heed_error(partner, outcome)
        elif isinstance(outcome.result, RoundFailed):
            self._attendance.heed_trouble(partner, outcome.result.cause, outcome.result.text)
        elif job is not partner.rounds[0].job:
            self._attendance.lose(partner)
        else:
            assert outcome.payload
            self._merge(partner, pickling.loads(outcome.payload))

    def _merge(self, partner: ReplicaHandle, report: Report) -> None:
        team, started = self._team, time.thread_time()
        done = partner.note(report)
        self._batches.give_back(done.batches[report.batches :])
        host, missed = partner.member.host, done.stocked & ~report.blocks
        team.stocked[host] = team.stocked.get(host, 0) & ~missed | report.stocked_blocks
        partner.blocks = report.blocks
        if done.is_needed and not done.batches:
            self._last_report = report
        if report.change:
            team.merged.add(report.change, partner.weights, report.batches, team.copies(partner))
            partner.in_touch = team.merged.batches
            self._trained[partner] = self._trained.get(partner, buffer_merge.Trained()).after(
                report
            )
            self._tally.add(partner.member.name, report.batches, report.samples, report.loss_sum)
            self._note_merging(time.thread_time() - started, partner)

    def _note_merging(self, seconds: float, partner: ReplicaHandle) -> None:
        """For half a round."""
        if partner.rounds and partner.rounds[-1].is_routine:
            self._team.merging_seconds += 0.1 * (2 * seconds - self._team.merging_seconds)
