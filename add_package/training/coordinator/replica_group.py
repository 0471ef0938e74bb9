"""The replicas of one model. They stay on their workers from one epoch to the next."""

from collections.abc import Iterator

import torch

from add_package.broker.submission import Completions
from add_package.broker.transport import Transport
from add_package.replication.data_payload import DataPayload
from add_package.replication.file_supply import FileSupply
from add_package.replication.warning_log import WarningLog
from add_package.training.coordinator.outer_optimizer import OuterOptimizer
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.round_sizing import guess_round_cpu_seconds


class ReplicaGroup:
    """The replicas of one model, with what they have in common. Iterating gives the replicas."""

    def __init__(self, transport: Transport, trained: list[torch.Tensor], warnings: WarningLog):
        self.transport, self.completions, self.warnings = transport, Completions(), warnings
        self.outer = OuterOptimizer(trained)
        # By worker id.
        self.replicas: dict[str, ReplicaHandle] = {}
        self._data: DataPayload | None = None
        # By host, the blocks of that data set that are in its disk cache.
        self.cached_blocks: dict[str, int] = {}
        # The shared files of the latest epoch that had any.
        self.files: FileSupply | None = None
        self.may_use_channels_last = True
        # A running estimate of the master's CPU seconds for one round.
        self.round_cpu_seconds = guess_round_cpu_seconds(self.outer.target)
        # The size of the constants in the last `FinalState`.
        self.constant_bytes = 0
        # How many `EpochSetup`s have been sent.
        self.setups = 0

    def __iter__(self) -> Iterator[ReplicaHandle]:
        return iter(list(self.replicas.values()))  # A replica may be dropped meanwhile.

    def use_data(self, data: DataPayload) -> None:
        """Makes `data` the replicas' data set. If its tables are new, they must be sent again."""
        earlier, self._data = self._data, data
        data.describe(earlier)
        if earlier and earlier.description.digest != data.description.digest:
            self.cached_blocks.clear()
            for replica in self:
                replica.blocks, replica.needs_all_blocks = None, False
                if replica.rounds:  # They would report on the old data.
                    self.drop(replica)

    def use_files(self, files: FileSupply | None) -> None:
        """Makes `files` the replicas' shared files. Where those are new, each host must report."""
        before, self.files = self.files, files
        if (before and before.shared) != (files and files.shared):
            for replica in self:
                replica.has_first_files = False
                if replica.rounds:  # They would report on the old listing.
                    self.drop(replica)

    def files_for(self, replica: ReplicaHandle) -> FileSupply | None:
        """Returns the files that a replica must pull. Beside the master, it has them all."""
        return self.files if replica.worker.is_remote else None

    def effective_size(self, replica: ReplicaHandle) -> float:
        """Returns how many of the fastest would do the work of `replica` and all that train."""
        active = {replica, *(other for other in self if other.has_batches or other.is_stocked)}
        rates = [1 / other.batch_seconds for other in active]
        return sum(rates) / max(rates)

    def drop(self, replica: ReplicaHandle) -> None:
        """Cancels a replica's rounds. Its worker frees it once its handle is gone."""
        del self.replicas[replica.worker.id]
        self.transport.cancel(pending.submission for pending in replica.rounds)

    def drop_all(self) -> None:
        for replica in self:
            self.drop(replica)
