"""The copies of one model. They stay on their workers from one call to the next."""

import logging
import math
import time
from collections import deque
from collections.abc import Sequence

import torch

from add_package.broker.jobs import Completions
from add_package.broker.lanes import PYTHON
from add_package.broker.master_queue import MasterQueue
from add_package.planning.profiler import WorkerProfile, profiler_of
from add_package.training.coordinator import optimizer_state, round_sizing
from add_package.training.coordinator.data_payload import DataPayload
from add_package.training.coordinator.outer_optimizer import OuterOptimizer
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_sizing import Work

log = logging.getLogger(__name__)

# Epochs that turned out too slow are forgotten after this many plain ones.
_RETRY_EPOCHS = 10
_NAMED_OBJECTS = 8


class ReplicaGroup:
    def __init__(self, master: MasterQueue, parameters: Sequence[torch.Tensor], job: object):
        """`job` says what is trained. Another needs another team."""
        self.master, self.job = master, job
        self.merged = OuterOptimizer(parameters)
        # By worker id.
        self.partners: dict[str, ReplicaHandle] = {}
        self.outcomes = Completions()
        self._data: DataPayload | None = None
        # By host, one bit per block.
        self.stocked: dict[str, int] = {}
        self.has_bytecode, self.may_reorder_memory = False, True
        # The master's seconds for one round, and when it last got an optimizer's state.
        self.merging_seconds, self.state_fetched = 0.0, time.monotonic()
        # Of the constants that training changed, the last time.
        self.constant_bytes = 0
        self._timings: deque[float] = deque(maxlen=2)
        self._plain_epochs = 0
        self._known: set[str] = set()
        self._said: set[str] = set()
        self._kind: object = None
        self._optimizer_state: object = None
        self._is_halted: list[bool] = []
        # By group and name, the values in the optimizer's `param_groups` that training changes.
        self.state_in_groups: set[tuple[int, str]] = set()
        # How many epochs its copies have begun, each counted for itself.
        self.openings = 0

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log.warning("train_epoch: %s", text)

    def warn_of_side_effects(self, described: list[str]) -> None:
        """Warns once of each object that training changes on the copies alone."""
        topics = {f"side effect {text.partition(' (')[0]}": text for text in described}
        new = [text for topic, text in topics.items() if topic not in self._said]
        self._said.update(topics)
        if new:
            more = f" and {len(new) - _NAMED_OBJECTS} more" * (len(new) > _NAMED_OBJECTS)
            log.warning(
                "train_epoch: training changes %s on the workers, and that does not come back. "
                "Here it sees only a part of the samples. For metrics, use the mean loss that "
                "train_epoch returns, or evaluate the model after the call. Of buffers, an "
                "average comes back, and so does an integer count of samples or batches.",
                ", ".join(new[:_NAMED_OBJECTS]) + more,
            )

    def begin(self, kind: object) -> bool:
        """Returns whether this `kind` of epoch is new, so that the old timings do not hold."""
        is_new, self._kind = kind != self._kind, kind
        if is_new:
            self._timings.clear()
            for partner in self.partners.values():
                partner.is_measured = False
        return is_new

    def adopt(self, data: DataPayload) -> None:
        """Makes it the data set of the copies."""
        earlier, self._data = self._data, data
        self._data.name(earlier)
        if earlier and earlier.description.digest != self._data.description.digest:
            self.stocked.clear()
            for partner in list(self.partners.values()):
                partner.blocks, partner.needs_all_blocks = None, False
                if partner.rounds:  # They would report on the old data.
                    self.drop(partner)

    def probe(self) -> None:
        """Only for new workers: the rounds themselves time the others."""
        profiler = profiler_of(self.master)
        if (present := {member.id for member in profiler.profiles()}) - self._known:
            profiler.probe()
            self._known = present
            self._timings.clear()

    def candidates(self, work: Work) -> dict[WorkerProfile, float]:
        """The workers that can hold a copy, each with its seconds per batch."""
        profiler = profiler_of(self.master)
        able = {w.id: w for w in self.master.workers if w.ready}
        members = [member for member in profiler.profiles() if member.id in able]
        for member in list(members):
            if self.has_bytecode and (python := able[member.id].python) != PYTHON:
                members.remove(member)
                self.say_once(
                    f"python {member.host}",
                    f"{member.host} is left out: it has Python {python}, and code from your script "
                    f"travels as the bytecode of {PYTHON}. Use one version everywhere.",
                )
        # One that has just joined was not probed.
        slowest = min((member.bytes_per_second for member in members), default=0)
        members = [
            m if profiler.knows_link(m) or not m.is_remote else m._replace(bytes_per_second=slowest)
            for m in members
        ]
        device, threads = self.merged.weights.device, torch.get_num_threads()
        steps = {}
        for member in members:
            if partner := self.partners.get(member.id):
                step = partner.seconds_per_batch
            else:
                is_cpus = device.type == "cpu" and not member.is_gpu
                ratio = threads / able[member.id].threads if is_cpus else 1
                flops = profiler.master_flops(device, threads)
                step = round_sizing.guess_seconds_per_batch(member, work, flops, ratio)
            if round_sizing.can_keep_up(member, members, work, step):
                steps[member] = step
        return steps

    def objection(self, work: Work) -> str | None:
        """Why the plain loop is the better choice."""
        steps = self.candidates(work)
        if len(steps) < 2:
            return "fewer than two workers can hold a copy and keep it in touch over their link"
        seconds = round_sizing.epoch_seconds(work, list(steps.values()))
        if len(self._timings) == self._timings.maxlen:
            seconds = min(self._timings) * work.batches
        if seconds * round_sizing.WORTH_SPREADING <= work.seconds:
            return None
        self._plain_epochs += 1
        if self._plain_epochs % _RETRY_EPOCHS == 0:
            self._timings.clear()
            self.dismiss()
        return (
            f"the workers would take {seconds:.3g} s for an epoch, against {work.seconds:.3g} s "
            "here, and averaged copies need more epochs"
        )

    def note_epoch(self, seconds_per_batch: float) -> None:
        """Of one that had its copies and data in place."""
        self._timings.append(seconds_per_batch)

    def notice_changes(self, optimizer: torch.optim.Optimizer) -> None:
        """Those that the user, or a plain epoch, made since `hand_over`."""
        distance, is_halted = self.merged.read(), _is_halted(optimizer)
        state = optimizer_state.fingerprint(optimizer, self.state_in_groups)
        is_new_state = state != self._optimizer_state
        if distance or is_halted != self._is_halted:
            self.merged.lead.zero_()
        if is_new_state:
            self.merged.highest_rates.clear()
        for partner in self.partners.values():
            gap = float((self.merged.weights - partner.weights).norm()) if distance else math.inf
            # A small edit reaches a copy with the usual pulls.
            is_far = distance > gap / 2 or is_halted != self._is_halted
            partner.must_catch_up |= is_far
            partner.must_forget |= is_far
            partner.must_take_state |= is_new_state

    def hand_over(self, optimizer: torch.optim.Optimizer) -> None:
        self.merged.write()
        self._optimizer_state, self._is_halted = (
            optimizer_state.fingerprint(optimizer, self.state_in_groups),
            _is_halted(optimizer),
        )

    def copies(self, partner: ReplicaHandle) -> float:
        """How many copies like the fastest would do the work of this one and those that train."""
        active = {partner, *(p for p in self.partners.values() if p.has_batches or p.has_all_data)}
        rates = [1 / p.seconds_per_batch for p in active]
        return sum(rates) / max(rates)

    def drop(self, partner: ReplicaHandle) -> None:
        del self.partners[partner.member.id]
        self.master.cancel(round_.job for round_ in partner.rounds)

    def dismiss(self) -> None:
        for partner in list(self.partners.values()):
            self.drop(partner)


def _is_halted(optimizer: torch.optim.Optimizer) -> list[bool]:
    return [bool(group.get("lr") == 0) for group in optimizer.param_groups]
