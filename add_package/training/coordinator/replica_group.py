"""The replicas of one model. They stay on their workers from one epoch to the next."""

from collections.abc import Iterator

import torch

from add_package.broker.submission import Completions
from add_package.broker.transport import Transport
from add_package.training.coordinator.data_payload import DataPayload
from add_package.training.coordinator.outer_optimizer import OuterOptimizer
from add_package.training.coordinator.replica_handle import ReplicaHandle
from add_package.training.coordinator.warning_log import WarningLog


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
        self.may_use_channels_last = True
        # A running estimate of the master's CPU seconds for one round.
        self.round_cpu_seconds = 0.0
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

    def effective_size(self, replica: ReplicaHandle) -> float:
        """Returns how many of the fastest would do the work of `replica` and all that train."""
        active = {replica, *(other for other in self if other.has_batches or other.has_all_data)}
        rates = [1 / other.batch_seconds for other in active]
        return sum(rates) / max(rates)

    def drop(self, replica: ReplicaHandle) -> None:
        """Cancels a replica's rounds. Its worker frees it once its handle is gone."""
        del self.replicas[replica.worker.id]
        self.transport.cancel(pending.submission for pending in replica.rounds)

    def drop_all(self) -> None:
        for replica in self:
            self.drop(replica)
