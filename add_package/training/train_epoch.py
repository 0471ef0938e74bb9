"""`train_epoch`. Every epoch begins as the plain loop, and moves to the workers if that pays."""

import contextlib
import copy
import statistics
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from add_package import torch_compat
from add_package.api.wrapper import Distributed
from add_package.cluster.connect import default_cluster
from add_package.errors import BadOption, CannotTravel
from add_package.tasks.executor import TaskExecutor
from add_package.training.argument_checks import check_arguments
from add_package.training.coordinator.batch_queue import BatchQueue
from add_package.training.coordinator.coordinator import Coordinator
from add_package.training.coordinator.data_payload import DataPayload
from add_package.training.coordinator.epoch_planner import EpochPlanner
from add_package.training.coordinator.local_fallback import LocalFallback
from add_package.training.coordinator.membership import Membership
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.coordinator.model_payload import ModelPayload
from add_package.training.coordinator.model_sync import ModelSync
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.round_builder import RoundBuilder
from add_package.training.coordinator.round_sizing import EpochWork
from add_package.training.coordinator.training_policy import current_policy
from add_package.training.coordinator.warning_log import WarningLog
from add_package.training.train_step import LossFunction, TrainStep

# The plain loop is timed for at least this many batches, so that one slow batch does not decide.
_TIMED_BATCHES = 2
# A sampler of unknown length is taken to have at least this many batches: enough to try workers.
_ASSUMED_BATCHES = 100


class _Replication(NamedTuple):
    """What lasts for as long as the same parameters are trained on the same cluster."""

    # Identifies the cluster and the parameters.
    key: object
    group: ReplicaGroup
    planner: EpochPlanner
    sync: ModelSync


@dataclass
class _ModelState:
    """What is kept of a model between calls. It must not refer to the model, or that would leak."""

    replication: _Replication | None = None
    scaler: Any = None
    # Whether the planner left the last epoch to the plain loop.
    was_plain: bool = False
    # The data set, as it was last packed.
    data: DataPayload | None = None
    warnings: WarningLog = field(default_factory=WarningLog)


_states: weakref.WeakKeyDictionary[nn.Module, _ModelState] = weakref.WeakKeyDictionary()


def train_epoch(
    model: nn.Module,
    loader: DataLoader[Any],
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    cluster: Executor | None = None,
    *,
    scheduler: Any = None,
) -> float:
    """Trains one pass over `loader`, by copies of `model` that are averaged as they go. Not exact.

    It stands for the loop below. With one worker, or where the workers would be slower, it is that
    loop. Otherwise it is a form of local SGD.

        for x, y in loader:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()
            scheduler.step()

    Args:
        model: Up to date afterwards, also after an error. In eval mode, it is put in train mode.
        cluster: By default the running one, or else a new local one.
        scheduler: One that steps after every batch. Step any other yourself.

    Returns:
        The mean loss per sample.
    """
    if isinstance(model, Distributed):
        own = model._add_package
        model, cluster = own.model, cluster or own.cluster
    check_arguments(model, loader, loss_fn, optimizer, cluster, scheduler)
    executor = cast(TaskExecutor, cluster or default_cluster())
    executor._check()
    if not model.training:
        model.train()
    state = _states.setdefault(model, _ModelState())
    kind = next(model.parameters()).device.type
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    train_step = TrainStep(model, loss_fn, optimizer, autocast, state.scaler)
    state.scaler = train_step.scaler
    epoch = _TrainingEpoch(train_step, loader, scheduler, executor)
    with contextlib.closing(epoch.metrics):
        epoch.run()
    if not epoch.metrics.batches:
        raise BadOption(
            "The loader gave no batch. Check that the data set is not empty, and that drop_last "
            "does not drop it all."
        )
    return epoch.metrics.mean_loss()


class _TrainingEpoch:
    """One call of `train_epoch`."""

    def __init__(
        self, train_step: TrainStep, loader: DataLoader[Any], scheduler: Any, executor: TaskExecutor
    ) -> None:
        self._train_step, self._loader, self._scheduler = train_step, loader, scheduler
        self._registry, self._state = executor._registry, _states[train_step.model]
        self._length: int | None = None
        with contextlib.suppress(TypeError):
            self._length = len(loader)
        self.metrics = EpochMetrics(self._length)

    def run(self) -> None:
        """Trains the first batches here, and the rest wherever the planner says."""
        state, loader = self._state, self._loader
        if lack := torch_compat.lacking("train_epoch"):
            state.warnings.warn_of_plain_loop(lack)
        if lack or sum(w.ready and not w.is_relief for w in self._registry.queue.workers) < 2:
            self._train_plainly(iter(loader))
            return
        # Packed before a sample changes it. That also refuses what cannot travel before any step.
        data = None if state.was_plain else self._pack_data()
        if state.replication and state.replication.key == self._key():
            state.replication.sync.notice_changes(self._train_step.optimizer)
        batches = iter(loader)
        # The first step checks the batch's form, fills lazy layers, and raises what PyTorch raises.
        if not self._train_plainly(islice(batches, 1)):
            return

        _, group, planner, _ = replication = self._replication()
        autocast = self._train_step.autocast
        planner.begin_epoch((type(loader.dataset), loader.batch_size, loader.num_workers, autocast))
        if planner.plain_batch_seconds is None:
            planner.plain_batch_seconds = self._time_plain_loop(batches, planner)
        length = self._length or max(_ASSUMED_BATCHES, 2 * self.metrics.batches)
        weights = len(group.outer.weights)
        workload = EpochWork(length, planner.plain_batch_seconds, planner.cpu_share, weights)
        is_long = workload.seconds >= current_policy().shortest_epoch_seconds
        if is_long and length - self.metrics.batches >= 2:
            if not (objection := self._try_workers(replication, workload, batches, data)):
                return
            state.warnings.warn_of_plain_loop(objection)

        started, state.was_plain = time.perf_counter(), True
        if count := self._train_plainly(batches):
            self.metrics.mean_loss()  # Waits for the device.
            planner.plain_batch_seconds = (time.perf_counter() - started) / count

    def _key(self) -> object:
        trained = self._train_step.trained_parameters()
        forms = [(id(p), p.device, p.dtype, nn.parameter.is_lazy(p) or p.shape) for p in trained]
        return self._registry.queue.id, forms

    def _replication(self) -> _Replication:
        """Returns the model's replication. Other parameters or another cluster get a new one."""
        state, key = self._state, self._key()
        if state.replication and state.replication.key != key:
            state.replication.group.drop_all()
            state.replication, state.warnings = None, WarningLog()
        if not state.replication:
            trained = self._train_step.trained_parameters()
            group = ReplicaGroup(self._registry.queue, trained, state.warnings)
            state.replication = _Replication(key, group, EpochPlanner(group), ModelSync(group))
        return state.replication

    def _try_workers(
        self,
        replication: _Replication,
        workload: EpochWork,
        batches: Iterator[Any],
        data: DataPayload | None,
    ) -> str | None:
        """Trains the rest of the epoch on the workers, or else returns why that would not pay."""
        _, group, planner, sync = replication
        loader, train_step = self._loader, self._train_step
        planner.probe_new_workers()
        if objection := planner.objection(workload):
            return objection
        # Packing takes time, so it comes after that check. What it reveals calls for a second one.
        started = time.perf_counter()
        group.use_data(data := data or self._pack_data())
        model = ModelPayload(train_step, data)
        planner.needs_same_python = model.has_bytecode or data.has_bytecode
        workload = workload._replace(start_bytes=sum(b.size for b in (*model.blobs, *data.blobs)))
        if objection := planner.objection(workload):
            return objection

        # The loader's own iterator says what is left, so a sampler runs once, as it would plainly.
        indices = torch_compat.remaining_indices(batches)
        if self._train_plainly(batches):  # These are the batches that it has read ahead.
            model = ModelPayload(train_step, data)
        sync.read_weights()
        may_regroup = type(loader.batch_sampler) is BatchSampler
        settings = sync.learning_rates(train_step.optimizer)
        queue = BatchQueue(indices, settings, train_step.optimizer, self._scheduler, may_regroup)
        modules = self._registry.codec.modules(is_idle=True)
        builder = RoundBuilder(group, train_step, model, data, modules, workload)
        coordinator = Coordinator(builder, Membership(planner, queue, workload), sync, self.metrics)
        self._state.was_plain = False
        fallback = LocalFallback(loader, train_step, self.metrics, bool(self._scheduler))
        with contextlib.closing(fallback):
            if coordinator.run(fallback):
                planner.note_epoch((time.perf_counter() - started) / workload.batches)
        return None

    def _pack_data(self) -> DataPayload:
        state = self._state
        try:
            state.data = DataPayload(self._loader)
        except CannotTravel as error:
            # Loading may have opened a file and kept it out of our reach, as in a global.
            if not (state.replication and state.data and state.data.is_of(self._loader)):
                raise
            state.data = copy.copy(state.data)
            state.warnings.warn_once(
                "earlier data",
                "The workers keep the data set as it was before, and will not see your changes to "
                f"it. {error}",
            )
        return state.data

    def _time_plain_loop(self, batches: Iterator[Any], planner: EpochPlanner) -> float:
        """Trains a few batches, tells the planner how busy they keep the CPU, and returns the
        seconds for one. That is the lower median, because noise only ever slows."""
        self.metrics.mean_loss()  # Waits for the device, as it does below.
        times, cpu_started = list[float](), time.process_time()
        while len(times) < _TIMED_BATCHES or sum(times) < current_policy().timing_seconds:
            started = time.perf_counter()
            if not self._train_plainly(islice(batches, 1)):
                break
            self.metrics.mean_loss()
            times.append(time.perf_counter() - started)
        if times and self._train_step.device.type == "cpu":
            cpu_seconds = time.process_time() - cpu_started
            planner.cpu_share = min(cpu_seconds / sum(times) / torch.get_num_threads(), 1)
        return statistics.median_low(times or [0.0])

    def _train_plainly(self, batches: Iterator[Any]) -> int:
        """Runs the plain loop, and returns the number of its batches."""
        before = self.metrics.batches
        for batch in batches:
            self.metrics.add_step(*self._train_step.run(batch))
            if self._scheduler:
                self._scheduler.step()
        return self.metrics.batches - before
