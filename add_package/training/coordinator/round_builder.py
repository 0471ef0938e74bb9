"""The job for a copy's next round: its pull, its batches, and whatever else it lacks."""

import math

import torch

from add_package.broker.jobs import Submission
from add_package.data.rng import derive_seed
from add_package.tiling import precision
from add_package.training.coordinator import (
    keras_pickling,
    optimizer_state,
    pickle_pieces,
    round_sizing,
)
from add_package.training.coordinator.batch_queue import Batch
from add_package.training.coordinator.data_payload import DataPayload
from add_package.training.coordinator.model_payload import ModelPayload
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.replica_handle import ReplicaHandle, Round
from add_package.training.delta_compression import Change
from add_package.training.messages import Opening, Order, RoundJob, pack_indices
from add_package.training.train_step import TrainStep
from add_package.wire.blob import Blob

# What one round's blocks of data may take of a link. And the links that are slower than zlib.
_DATA_SECONDS, _DATA_BYTES, _SLOW_LINK = 0.5, 32 << 20, 2e7
# Of a plain epoch: what unrounded weights, or an optimizer's state, may take to reach a new copy.
_START_SHARE = 0.03
# The batches that may be merged without a copy, beyond some rounds, before it must catch up.
_ABSENT_BATCHES = 100


class RoundBuilder:
    def __init__(
        self,
        team: ReplicaGroup,
        stepper: TrainStep,
        script: ModelPayload,
        data: DataPayload,
        modules: Blob,
        epoch_seconds: float,
    ) -> None:
        self._team, self.stepper, self.script, self.data = team, stepper, script, data
        self._modules, self._epoch_seconds = modules, epoch_seconds
        self._seed = int(torch.randint(1 << 62, (), device="cpu"))

    def next_round(
        self,
        partner: ReplicaHandle,
        batches: list[Batch],
        *,
        is_last: bool = False,
        wants_state: bool = False,
    ) -> Round | None:
        """None if it has nothing to do."""
        team, member = self._team, partner.member
        blocks = self._blocks(partner)
        stocked = team.stocked.get(member.host, 0)
        is_behind = partner.blocks is not None and stocked & ~partner.blocks and not partner.rounds
        is_new = partner.must_open and partner.blocks is None
        if not (batches or blocks or is_last or is_behind or is_new):
            return None
        seconds = len(batches) * partner.seconds_per_batch
        members = [other.member for other in team.partners.values()]
        budget = seconds * partner.throttle * round_sizing.bytes_per_second(member, members)
        pull = self._pull(partner, len(batches), budget) if batches else None
        opening = self._opening(partner) if partner.must_open else None
        copies = team.copies(partner)
        packed = [
            (pack_indices(b.indices), team.merged.raised(b.settings, copies)) for b in batches
        ]
        order = Order(opening, pull, packed, blocks, budget, is_last, wants_state)
        payload = pickle_pieces.pickled(order, "The sampler's indices").snapshot()
        names = member.id, partner.hold.digest, partner.serial
        job = Submission(
            RoundJob(*names, payload.ref, self._modules.ref, partner.is_measured),
            inputs=[payload],
            shared=[self._modules],
            spare=[*self.script.blobs, *self.data.blobs] if opening else (),
            keep_alive=[partner.hold],
            pin=member.id,
            name="A round of training",
            advice="If memory ran out, use a smaller batch.",
        )
        carried = payload.size + wants_state * optimizer_state.size(self.stepper.optimizer)
        is_routine = partner.has_batches and not (opening or blocks or is_last)
        carried += is_last * self._team.constant_bytes
        if not is_routine:
            seconds += carried * len(members) / member.bytes_per_second
        bits = sum(1 << number for number in blocks)
        return Round(job, batches, bits, stocked, seconds, bool(batches or is_last), is_routine)

    def _pull(self, partner: ReplicaHandle, batches: int, budget: float) -> Change:
        team = self._team
        if not partner.has_batches:  # It may have waited long for its data.
            usual = _ABSENT_BATCHES + 4 * batches * len(team.partners)
            partner.must_catch_up |= team.merged.batches - partner.in_touch > usual
        if partner.must_catch_up:
            partner.must_catch_up = False
            return team.merged.catch_up(partner.weights, self._affordable(partner))
        return team.merged.pull(partner.weights, budget, batches, team.copies(partner))

    def _affordable(self, partner: ReplicaHandle) -> float:
        """The bytes that a copy's start may take beyond what it cannot do without."""
        rate = partner.member.bytes_per_second if partner.member.is_remote else math.inf
        return _START_SHARE * self._epoch_seconds * rate

    def _opening(self, partner: ReplicaHandle) -> Opening:
        optimizer, data = self.stepper.optimizer, self.data.description
        state = None
        if partner.must_take_state:
            is_dear = optimizer_state.size(optimizer) > self._affordable(partner)
            is_skipped = is_dear and optimizer_state.is_short_lived(optimizer)
            state = {} if is_skipped else optimizer.state_dict()["state"]
        # Counted, because a data set that seeds the global generator repeats `self._seed`.
        self._team.openings += 1
        opening = Opening(
            script=self.script.pieces,
            data=None if partner.data == data else data,
            has_loader_processes=data.options.num_workers > 0,
            optimizer_state=state,
            seed=derive_seed(self._seed, self._team.openings),
            autocast=self.stepper.autocast,
            precision=precision.read(),
            environment=keras_pickling.environment(),
            may_reorder_memory=self._team.may_reorder_memory,
            forget=partner.must_forget,
        )
        partner.must_open = partner.must_take_state = partner.must_forget = False
        partner.data = data
        return opening

    def _blocks(self, partner: ReplicaHandle) -> dict[int, bytes]:
        """Some of those that its host has not got, and is not about to get."""
        team, data, member = self._team, self.data, partner.member
        if partner.blocks is None or partner.has_all_data:
            return {}
        wanted = data.all_blocks & ~partner.blocks & ~team.stocked.get(member.host, 0)
        for other in team.partners.values():
            for round_ in other.rounds if other.member.host == member.host else ():
                wanted &= ~round_.blocks
        remote = sum(other.member.is_remote for other in team.partners.values())
        rate = member.bytes_per_second / (remote if member.is_remote else 1)
        room, blocks = min(_DATA_SECONDS * rate, _DATA_BYTES), dict[int, bytes]()
        # Each host starts elsewhere, so that between them they soon have every sample.
        hosts = sorted({other.member.host for other in team.partners.values()})
        first = hosts.index(member.host) * data.blocks // len(hosts)
        for number in (*range(first, data.blocks), *range(first)):
            if wanted >> number & 1 and room > 0:
                blocks[number] = data.block(number, compress=member.is_remote and rate < _SLOW_LINK)
                room -= len(blocks[number])
        return blocks
