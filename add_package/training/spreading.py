"""An epoch on the workers: it deals the batches out in rounds, and merges what comes back.

Anything irregular has one remedy. The copy is dropped and its batches go back, and its worker
gets a new copy or is left out. What no worker can do is left to the master.
"""

import contextlib
import logging
import queue
import time
from collections import Counter
from functools import partial
from typing import Any

import numpy

from add_package.broker.jobs import Job, Result
from add_package.errors import Error, NoWorkers, RedisUnavailable, WorkerError, WorkerLost
from add_package.master.speeds import Member
from add_package.training import pacing
from add_package.training.batches import Availability, Batch, Batches
from add_package.training.briefing import Briefing, state_bytes
from add_package.training.data import PackedData
from add_package.training.merging import merge_buffers
from add_package.training.pacing import Work
from add_package.training.partner import Partner
from add_package.training.tally import Tally
from add_package.training.team import Team
from add_package.wire import objects
from add_package.worker.copies.orders import Report
from add_package.worker.copies.stepping import Stepper, buffers_of

log = logging.getLogger(__name__)

# One round is trained while the next travels.
_DEPTH = 2
# Until a copy's speed is known.
_TRIAL_BATCHES = 3
# In one epoch: how often a worker may lose its copy, and how often copies may diverge.
_MAX_LOSSES = _MAX_DIVERGENCES = 3
_RECRUIT_SECONDS = 0.5
# What getting an optimizer's state over a link may cost, as a share of the time since the last.
_STATE_SHARE = 0.1


class Spreading:
    def __init__(
        self,
        team: Team,
        stepper: Stepper,
        briefing: Briefing,
        data: PackedData,
        batches: Batches,
        work: Work,
        tally: Tally,
    ) -> None:
        self._team, self._stepper, self._briefing, self._data = team, stepper, briefing, data
        self._batches, self._work, self._tally = batches, work, tally
        self._left_out: set[str] = set()
        # By worker name.
        self._losses: Counter[str] = Counter()
        self._divergences = 0
        # Each copy's count of batches, and its latest buffers.
        self._buffers: dict[Partner, tuple[int, dict[int, Any]]] = {}
        self._has_asked_for_state = False
        self._optimizer_state: dict[int, Any] | None = None
        self._next_recruiting, self._started = 0.0, time.monotonic()

    def run(self) -> bool:
        """Returns whether the epoch was a fair sample of the team's speed."""
        team = self._team
        was_settled = self._are_settled()
        for partner in team.partners.values():
            partner.must_open = True
        try:
            self._deal_all()
        except BaseException:
            team.dismiss()
            raise
        finally:
            stepper = self._stepper
            merge_buffers(buffers_of(stepper.model, stepper.loss_fn), list(self._buffers.values()))
            if self._optimizer_state is not None:
                self._load_state(self._optimizer_state)
            team.stateless_seconds += time.monotonic() - self._started
            team.hand_over(stepper.optimizer)
        return was_settled and not self._losses and not self._left_out

    def _are_settled(self) -> bool:
        partners = self._team.partners.values()
        return len(partners) > 1 and all(partner.has_all_data for partner in partners)

    def _deal_all(self) -> None:
        partners = self._team.partners
        while True:
            self._recruit()
            # The slow ones first: at the end of an epoch, the fast ones take what those leave.
            for partner in sorted(partners.values(), key=lambda p: -p.seconds_per_batch):
                while len(partner.rounds) < _DEPTH and self._deal(partner):
                    pass
            self._ask_for_state()
            rounds = [round_ for partner in partners.values() for round_ in partner.rounds]
            if not any(self._batches or round_.is_needed for round_ in rounds):
                return
            with contextlib.suppress(queue.Empty):
                # With a timeout, because on Windows Ctrl-C does not interrupt a wait.
                self._receive(*self._team.outcomes.get(timeout=0.1))
                continue
            self._give_up_on_stragglers()

    def _recruit(self) -> None:
        team = self._team
        if not self._batches or (team.partners and time.monotonic() < self._next_recruiting):
            return
        self._next_recruiting = time.monotonic() + _RECRUIT_SECONDS
        live = {worker.id for worker in team.master.workers}
        for partner in [partner for key, partner in team.partners.items() if key not in live]:
            self._lose(partner)
        for member, step in team.candidates(self._work).items():
            if member.id not in team.partners and self._is_welcome(member):
                team.partners[member.id] = Partner(member, team.merged.weights, step)

    def _is_welcome(self, member: Member) -> bool:
        is_left_out = {member.id, member.host} & self._left_out
        return not is_left_out and self._losses[member.name] < _MAX_LOSSES

    def _deal(self, partner: Partner) -> bool:
        if not self._batches:
            return False
        started = time.thread_time()
        batches = self._take(partner)
        if not self._send(partner, batches):
            return False
        self._note_merging(time.thread_time() - started, partner)
        return True

    def _send(self, partner: Partner, batches: list[Batch], *, wants_state: bool = False) -> bool:
        if round_ := self._briefing.next_round(partner, batches, wants_state=wants_state):
            partner.send(round_)
            self._team.master.submit(round_.job)
        return bool(round_)

    def _take(self, partner: Partner) -> list[Batch]:
        is_complete = partner.has_all_data
        if not (is_complete or (partner.blocks and not partner.needs_all_blocks)):
            return []
        team, step = self._team, partner.seconds_per_batch
        others = [p for p in team.partners.values() if p is not partner and p.has_batches]
        steps = [p.seconds_per_batch for p in team.partners.values()]
        latency = max(p.member.latency for p in team.partners.values())
        seconds = pacing.round_seconds(steps, self._work.batches, team.merging_seconds, latency)

        def busy(p: Partner) -> float:
            """With the way of its last change."""
            return p.busy_seconds + p.member.is_remote * (seconds / 6 + p.member.latency)

        rest = [(p.seconds_per_batch, busy(p)) for p in others]
        fair = pacing.fair_share(len(self._batches), step, busy(partner), rest)
        count = min(max(round(seconds / step), 1), round(fair))
        count = count if partner.is_measured else min(count, _TRIAL_BATCHES)
        if not (others or partner.has_batches):
            count = max(count, 1)
        return self._batches.take(count, None if is_complete else self._availability(partner))

    def _availability(self, partner: Partner) -> Availability:
        return partial(_available, self._data, partner.blocks or 0)

    def _ask_for_state(self) -> None:
        """Of the nearest copy, behind its last round."""
        team = self._team
        trained = [p for p in team.partners.values() if p in self._buffers or p.has_batches]
        if self._batches or self._has_asked_for_state or not trained:
            return
        self._has_asked_for_state = True
        nearest = max(trained, key=lambda p: (not p.member.is_remote, p.member.bytes_per_second))
        seconds = state_bytes(self._stepper.optimizer) / nearest.member.bytes_per_second
        waited = team.stateless_seconds + time.monotonic() - self._started
        if seconds and (not nearest.member.is_remote or seconds < _STATE_SHARE * waited):
            self._send(nearest, [], wants_state=True)

    def _load_state(self, state: dict[int, Any]) -> None:
        """The groups stay the objects that the user and the scheduler know."""
        optimizer = self._stepper.optimizer
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
        optimizer.param_groups = groups
        for parameter, values in optimizer.state.items():
            for name, value in values.items():  # Fused optimizers assume the parameter's strides.
                if getattr(value, "shape", None) == parameter.shape and not value.is_sparse:
                    values[name] = value.new_empty_strided(value.shape, parameter.stride()).copy_(
                        value
                    )
        self._team.stateless_seconds = self._started - time.monotonic()

    def _receive(self, job: Job, outcome: Result | Error) -> None:
        partners = self._team.partners.values()
        partner = next((p for p in partners if any(r.job is job for r in p.rounds)), None)
        if not partner:
            return
        member = partner.member
        if isinstance(outcome, NoWorkers | RedisUnavailable):
            log.warning("train_epoch: %s This computer does the rest of the epoch.", outcome)
            self._left_out |= {worker.id for worker in self._team.master.workers}
            for other in list(partners):
                self._leave_out(other, other.member.id)
        elif isinstance(outcome, WorkerLost):
            self._team.may_reorder_memory = False  # In case it was a kernel for that layout.
            self._lose(partner)
        elif isinstance(outcome, WorkerError):
            self._leave_out(partner, member.id, str(outcome).strip().splitlines()[-1])
        elif isinstance(outcome, Error):
            raise outcome
        elif trouble := outcome.body.get("trouble"):
            self._heed(partner, trouble, outcome.body.get("text", ""))
        elif job is not partner.rounds[0].job:
            self._lose(partner)
        else:
            assert outcome.payload
            self._merge(partner, objects.loads(outcome.payload))

    def _heed(self, partner: Partner, trouble: str, text: str) -> None:
        member = partner.member
        if trouble == "files":
            advice = "Put the data set's files at the same path there."
            self._leave_out(partner, member.host, f"it lacks a file. {text}. {advice}")
        elif trouble == "error":
            self._leave_out(partner, member.id, f"{text}. `add-package logs` has the traceback.")
        elif trouble == "diverged":
            self._divergences += 1
            said = f"The copy on {member.name} diverged to NaN or infinity, and was not merged."
            if self._divergences >= _MAX_DIVERGENCES:
                raise Error(
                    f"{said} That happened {self._divergences} times in this epoch. The model has "
                    "the last merged weights. Lower the learning rate, or look for NaN in the data."
                )
            log.warning("train_epoch: %s It starts again from the merged weights.", said)
            self._lose(partner)
        else:
            self._lose(partner)

    def _merge(self, partner: Partner, report: Report) -> None:
        team, started = self._team, time.thread_time()
        done = partner.note(report)
        self._batches.give_back(done.batches[report.batches :])
        host, missed = partner.member.host, done.stocked & ~report.blocks
        team.stocked[host] = team.stocked.get(host, 0) & ~missed | report.stocked_blocks
        partner.blocks = report.blocks
        if report.optimizer_state is not None:
            self._optimizer_state = report.optimizer_state
        if report.change:
            team.merged.add(report.change, partner.weights, report.batches, team.copies(partner))
            count = self._buffers.get(partner, (0, {}))[0] + report.batches
            self._buffers[partner] = count, report.buffers
            self._tally.add(partner.member.name, report.batches, report.samples, report.loss_sum)
            self._note_merging(time.thread_time() - started, partner)

    def _note_merging(self, seconds: float, partner: Partner) -> None:
        """For half a round."""
        if partner.rounds and partner.rounds[-1].is_routine:
            self._team.merging_seconds += 0.1 * (2 * seconds - self._team.merging_seconds)

    def _give_up_on_stragglers(self) -> None:
        """Only once others wait: the queue takes ten seconds to notice a closed lid."""
        partners = list(self._team.partners.values())
        if any(not partner.rounds for partner in partners) and not self._batches:
            for partner in partners:
                if partner.is_overdue and any(round_.is_needed for round_ in partner.rounds):
                    self._leave_out(partner, partner.member.id)

    def _lose(self, partner: Partner) -> None:
        log.info("train_epoch: dropped the copy on %s.", partner.member.name)
        self._losses[partner.member.name] += 1
        self._team.drop(partner)
        for round_ in reversed(partner.rounds):
            self._batches.give_back(round_.batches)

    def _leave_out(self, partner: Partner, who: str, why: str = "") -> None:
        """`who` is its worker's id, or its host."""
        member = partner.member
        self._left_out.add(who)
        self._lose(partner)
        if why:
            name = member.host if who == member.host else member.name
            self._team.say_once(f"{name} {why[:20]}", f"{name} is left out: {why}")


def _available(data: PackedData, arrived: int, indices: Any) -> Any:
    if (blocks := data.blocks_of(indices)) is None:
        return numpy.zeros(len(indices), bool)
    return numpy.array([arrived >> number & 1 for number in range(data.blocks)], bool)[blocks]
