"""Who has a copy during one epoch.

Anything irregular has one remedy. The copy is dropped and its batches go back, and its worker gets
a new copy or is left out.
"""

import logging
import re
import time
from collections import Counter
from collections.abc import Sequence

from add_package.errors import Error, NoWorkers, RedisUnavailable, WorkerError, WorkerLost
from add_package.planning.profiler import WorkerProfile
from add_package.training.coordinator.batch_queue import Batches
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_sizing import Work

log = logging.getLogger(__name__)

# How often a worker may lose its copy, and how often copies may diverge.
_MAX_LOSSES = _MAX_DIVERGENCES = 3
_RECRUIT_SECONDS = 0.5
# For how long all copies may be overdue at once. A link that stalls is back sooner than that.
_STANDSTILL_SECONDS = 30.0


class Membership:
    def __init__(self, team: ReplicaGroup, batches: Batches, work: Work) -> None:
        self._team, self._batches, self._work = team, batches, work
        # Worker ids, and hosts.
        self._left_out: set[str] = set()
        # By worker name.
        self.losses: Counter[str] = Counter()
        # Whether a fault has cost time, though no copy.
        self.was_disturbed = False
        self._divergences, self._next_recruiting = 0, 0.0

    def recruit(self) -> None:
        team = self._team
        if team.partners and time.monotonic() < self._next_recruiting:
            return
        self._next_recruiting = time.monotonic() + _RECRUIT_SECONDS
        live = {worker.id for worker in team.master.workers}
        for partner in [partner for key, partner in team.partners.items() if key not in live]:
            self.lose(partner)
        for member, step in team.candidates(self._work).items():
            if member.id not in team.partners and self._is_welcome(member):
                team.partners[member.id] = ReplicaHandle(member, team.merged.weights, step)

    def _is_welcome(self, member: WorkerProfile) -> bool:
        is_left_out = {member.id, member.host} & self._left_out
        return not is_left_out and self.losses[member.name] < _MAX_LOSSES

    def heed_error(self, partner: ReplicaHandle, error: Error) -> None:
        """Of the queue."""
        team = self._team
        if isinstance(error, NoWorkers | RedisUnavailable):
            log.warning("train_epoch: %s This computer does the rest of the epoch.", error)
            self._left_out |= {worker.id for worker in team.master.workers}
            for other in list(team.partners.values()):
                self.lose(other)
        elif isinstance(error, WorkerLost):
            team.may_reorder_memory = False  # In case it was a kernel for that layout.
            team.say_once(f"crash {partner.member.name}", f"{error}")
            self.lose(partner)
        elif isinstance(error, WorkerError):
            self._leave_out(partner, str(error).strip().splitlines()[-1])
        else:
            raise error

    def heed_trouble(self, partner: ReplicaHandle, trouble: str, text: str) -> None:
        """That a worker reports."""
        if trouble == "files":
            advice = "Put the data set's files at the same path there."
            self._leave_out(partner, f"it lacks a file. {text}. {advice}", with_its_host=True)
        elif trouble == "error":
            self._leave_out(partner, f"{text}. `add-package logs` has the traceback.")
        elif trouble == "diverged":
            self._note_divergence(partner)
        else:
            self.lose(partner)

    def _note_divergence(self, partner: ReplicaHandle) -> None:
        self._divergences += 1
        self._team.merged.calm_down()
        said = f"The copy on {partner.member.name} diverged to NaN or infinity, and was not merged."
        if self._divergences >= _MAX_DIVERGENCES:
            raise Error(
                f"{said} That happened {self._divergences} times in this epoch. The model has "
                "the last merged weights. Lower the learning rate, or look for NaN in the data."
            )
        log.warning("train_epoch: %s It starts again from the merged weights.", said)
        self.lose(partner)

    def give_up_on_stragglers(self) -> None:
        """Only once others wait: the queue takes ten seconds to notice a closed lid. Or once none
        has moved for long, as when tasks hold every worker."""
        partners = list(self._team.partners.values())
        if all(partner.seconds_overdue > _STANDSTILL_SECONDS for partner in partners):
            for partner in partners:
                self._leave_out(partner, "it is busy with other work, or cut off.")
        elif not self._batches and not all(partner.rounds for partner in partners):
            for partner in partners:
                if partner.seconds_overdue > 0 and any(
                    round_.is_needed for round_ in partner.rounds
                ):
                    self._give_up_on(partner)

    def _give_up_on(self, partner: ReplicaHandle) -> None:
        if seconds := partner.loader_seconds:
            why = f"it or one of its loader processes hangs, and is over {seconds:.0f} s late."
            self._leave_out(partner, why)
        else:
            self._left_out.add(partner.member.id)
            self.lose(partner)

    def heed_incidents(self, partner: ReplicaHandle, incidents: Sequence[str]) -> None:
        """Names the loader processes that a worker has had to replace."""
        for incident in incidents:
            self.was_disturbed = True
            log.warning(
                "train_epoch: on %s, %s. A new process loads its batches again. "
                "`add-package logs` has what it printed.",
                partner.member.name,
                incident,
            )

    def lose(self, partner: ReplicaHandle) -> None:
        log.info("train_epoch: dropped the copy on %s.", partner.member.name)
        self.losses[partner.member.name] += 1
        self._team.drop(partner)
        for round_ in reversed(partner.rounds):
            self._batches.give_back(round_.batches)

    def _leave_out(self, partner: ReplicaHandle, why: str, *, with_its_host: bool = False) -> None:
        member = partner.member
        self._left_out.add(member.host if with_its_host else member.id)
        self.lose(partner)
        name = member.host if with_its_host else member.name
        self._team.say_once(f"{name} {re.sub('[0-9]+', '', why)}", f"{name} is left out: {why}")
