"""Builds the job for a replica's next round: its pull, its batches, and whatever else it lacks."""

from dataclasses import dataclass, field
from typing import Any

from add_package.broker.submission import Submission
from add_package.data.rng import derive_seed, peek_seed
from add_package.replication import pickle_pieces
from add_package.replication.data_payload import DataPayload
from add_package.replication.messages import pack_indices
from add_package.replication.setup import copy_setup
from add_package.training import optimizer_state
from add_package.training.coordinator.batch_queue import Batch
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.replica_handle import PendingRound, ReplicaHandle
from add_package.training.coordinator.round_sizing import EpochWork, delta_bytes_per_second
from add_package.training.coordinator.step_payload import StepPayload
from add_package.training.counters import Counting
from add_package.training.delta_compression import Delta
from add_package.training.messages import EpochSetup, RoundJob, RoundRequest
from add_package.training.train_step import TrainStep
from add_package.wire.blob import Blob

# One round's blocks of data may take this much of a link, and of memory. More would delay the
# round's batches, and less would leave the link idle between rounds.
_DATA_SECONDS, _DATA_BYTES = 0.5, 32 << 20
# Blocks are compressed only for a link with fewer bytes per second, which zlib can keep ahead of.
_SLOW_LINK = 2e7
# Unquantized weights, or an optimizer's state, may take this share of a plain epoch to reach a new
# replica. It can start without either, so they are worth only a little time.
_START_SHARE = 0.03
# On the master's own host, a state of this size always goes along.
_LOCAL_STATE_BYTES = 8 << 20
# A replica must catch up once this many batches, beyond a few rounds of each other replica, were
# merged without it. Catching up sends all weights, and partial pulls would leave it stale for long.
_ABSENT_BATCHES = 100


@dataclass
class RoundBuilder:
    """Builds and submits the rounds of one epoch."""

    group: ReplicaGroup
    train_step: TrainStep
    model: StepPayload
    data: DataPayload
    # The sources of the user's own modules.
    modules: Blob
    workload: EpochWork
    # That of the epoch's `Schedule`, once there is one.
    counting: Counting = field(default_factory=lambda: Counting([]))
    seed: int = field(default_factory=peek_seed)

    def submit_round(
        self,
        replica: ReplicaHandle,
        batches: list[Batch],
        *,
        is_final: bool = False,
        wants_state: bool = False,
    ) -> bool:
        """Sends the replica its next round, and returns False if there was nothing to send."""
        group, worker = self.group, replica.worker
        blocks, cached = self._next_blocks(replica), group.cached_blocks.get(worker.host, 0)
        # A round without batches makes a replica read its host's disk cache, and report on it.
        is_behind = replica.blocks is not None and cached & ~replica.blocks and not replica.rounds
        is_new = (replica.blocks is None or not replica.has_first_files) and not replica.rounds
        if not (batches or blocks or is_final or is_behind or is_new):
            return False
        seconds, size = len(batches) * replica.batch_seconds, group.effective_size(replica)
        rate = delta_bytes_per_second(worker, [other.worker for other in group])
        budget = seconds * replica.throttle * rate
        pull = self._pull(replica, len(batches), budget) if batches else None
        setup = self._setup(replica) if replica.must_set_up else None
        files, file_bytes = self._files(replica, batches)
        request = RoundRequest(
            setup=setup,
            pull=pull,
            batches=[(pack_indices(batch.indices), batch.moment) for batch in batches],
            first_counts=self.counting.first,
            stray_counters=self.counting.strays,
            boost=group.outer.boost((batch.moment.settings for batch in batches), size),
            blocks=blocks,
            files=files,
            budget=budget,
            is_final=is_final,
            wants_optimizer_state=wants_state,
        )
        payload = pickle_pieces.pickled(request, "The sampler's indices").snapshot()
        names = worker.id, replica.keep_alive.digest, replica.next_serial
        submission = Submission(
            RoundJob(*names, payload.ref, self.modules.ref, replica.is_measured),
            inputs=[payload],
            shared=[self.modules],
            spare=[*self.model.blobs, *self.data.blobs] if setup else (),
            keep_alive=[replica.keep_alive],
            answer=group.files.server.answer if group.files else None,
            pin=worker.id,
            name="A round of training",
            advice="If memory ran out, use a smaller batch.",
        )
        is_routine = replica.has_batches and not (setup or blocks or file_bytes or is_final)
        if not is_routine:
            carried = payload.size + file_bytes + is_final * group.constant_bytes
            carried += wants_state * optimizer_state.size(self.train_step.optimizers)
            seconds += carried * len(group.replicas) / worker.bytes_per_second
        bits, is_needed = sum(1 << number for number in blocks), bool(batches or is_final)
        pending = PendingRound(
            submission, batches, bits, cached, files, seconds, is_needed, is_routine
        )
        replica.start_round(pending)
        group.transport.submit(submission, group.completions)
        return True

    def _files(self, replica: ReplicaHandle, batches: list[Batch]) -> tuple[Any, int]:
        """Returns the shared files that a round needs, and the bytes of those that must travel."""
        if not (supply := self.group.files_for(replica)):
            return None, 0
        host, files = replica.worker.host, supply.files_of(batch.indices for batch in batches)
        size = supply.size_of(supply.lacking(host, files))
        supply.note_sent(host, files)
        return files, size

    def _pull(self, replica: ReplicaHandle, batches: int, budget: float) -> Delta:
        """Returns the delta that moves the replica towards the merged weights, or all the way."""
        group, outer = self.group, self.group.outer
        if not replica.has_batches:  # It may have waited long for its data.
            usual = _ABSENT_BATCHES + 4 * batches * len(group.replicas)
            replica.must_catch_up |= outer.batches - replica.last_merged_at > usual
        if replica.must_catch_up:
            replica.must_catch_up = False
            return outer.catch_up(replica.weights, self._start_budget(replica))
        return outer.pull(replica.weights, budget, batches, group.effective_size(replica))

    def _start_budget(self, replica: ReplicaHandle) -> float:
        """Returns the bytes that a replica's start may take for what it could do without."""
        return _START_SHARE * self.workload.seconds * replica.link_rate

    def _setup(self, replica: ReplicaHandle) -> EpochSetup:
        group, optimizers, states = self.group, self.train_step.optimizers, None
        if replica.must_load_state:
            room = _START_SHARE * self.workload.seconds * replica.worker.bytes_per_second
            room = room if replica.worker.is_remote else max(room, _LOCAL_STATE_BYTES)
            is_skipped = optimizer_state.size(optimizers) > room
            is_skipped &= optimizer_state.is_short_lived(optimizers)
            states = [{} for _ in optimizers] if is_skipped else optimizer_state.read(optimizers)
        # The count goes into the seed, as a data set that seeds the global generator repeats ours.
        group.setups += 1
        seed, files = derive_seed(self.seed, group.setups), group.files_for(replica)
        copy = copy_setup(self.model, self.data, files, seed, group.may_use_channels_last)
        copy = copy._replace(data=None) if replica.data == copy.data else copy
        setup = EpochSetup(copy, self.model.forms, states, replica.must_discard_residual)
        replica.must_set_up = replica.must_load_state = replica.must_discard_residual = False
        replica.data = self.data.description
        return setup

    def _next_blocks(self, replica: ReplicaHandle) -> dict[int, bytes]:
        """Returns some of the blocks that the replica's host has not got, and is not about to."""
        group, data, worker = self.group, self.data, replica.worker
        if replica.blocks is None or replica.has_all_data:
            return {}
        present = replica.blocks | group.cached_blocks.get(worker.host, 0)
        for other in group:
            for pending in other.rounds if other.worker.host == worker.host else ():
                present |= pending.blocks
        sharers = sum(other.worker.is_remote for other in group) if worker.is_remote else 1
        rate = worker.bytes_per_second / sharers
        room, blocks = min(_DATA_SECONDS * rate, _DATA_BYTES), dict[int, bytes]()
        # Each host starts elsewhere, so that between them they soon have every sample.
        hosts = sorted({other.worker.host for other in group})
        first = hosts.index(worker.host) * data.block_count // len(hosts)
        for number in (*range(first, data.block_count), *range(first)):
            if room > 0 and not present >> number & 1:
                blocks[number] = data.block(number, compress=worker.is_remote and rate < _SLOW_LINK)
                room -= len(blocks[number])
        return blocks
