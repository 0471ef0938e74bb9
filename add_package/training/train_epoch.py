"""`train_epoch`. Every epoch begins as the plain loop, and stays that unless spreading pays."""

import contextlib
import logging
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader

from add_package import torch_compat
from add_package.api.wrapper import Distributed
from add_package.cluster.connect import default_cluster
from add_package.errors import BadOption, CannotTravel, Error
from add_package.tasks.executor import TaskExecutor
from add_package.training.argument_checks import check
from add_package.training.coordinator import round_sizing
from add_package.training.coordinator.batch_queue import Batches
from add_package.training.coordinator.coordinator import Coordinator
from add_package.training.coordinator.data_payload import DataPayload
from add_package.training.coordinator.local_fallback import Fallback
from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.coordinator.model_payload import ModelPayload, trained_parameters
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.round_builder import RoundBuilder
from add_package.training.coordinator.round_sizing import Work
from add_package.training.train_step import LossFunction, TrainStep

log = logging.getLogger(__name__)

# The plain loop is timed for this long, after a first step that sets things up.
_TIMING_SECONDS, _TIMED_BATCHES = 0.1, 2


@dataclass
class _Memory:
    """What is kept of a model between calls. It must not refer to the model."""

    team: ReplicaGroup | None = None
    scaler: Any = None
    # Of the plain loop.
    seconds_per_batch: float | None = None
    busy: float = 1.0
    # Whether the last epoch was the plain loop.
    has_stayed: bool = False
    # The latest description of the data set.
    data: DataPayload | None = None
    has_warned_of_torch: bool = False


_memories: weakref.WeakKeyDictionary[nn.Module, _Memory] = weakref.WeakKeyDictionary()


def train_epoch(
    model: nn.Module,
    loader: DataLoader[Any],
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    cluster: Executor | None = None,
    *,
    scheduler: Any = None,
) -> float:
    """One pass over `loader`, by copies of `model` that are averaged as they go. Not exact.

    It stands for the loop below. With one worker, or where spreading would lose, it is that loop.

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
    check(model, loader, loss_fn, optimizer, cluster, scheduler)
    executor = cast(TaskExecutor, cluster or default_cluster())
    executor._check()
    if not model.training:
        model.train()
    epoch = _Epoch(model, loader, loss_fn, optimizer, scheduler, executor)
    try:
        epoch.run()
    finally:
        epoch.tally.close()
    if not epoch.tally.batches:
        raise BadOption(
            "The loader gave no batch. Check that the data set is not empty, and that drop_last "
            "does not drop it all."
        )
    return epoch.tally.mean_loss()


class _Epoch:
    def __init__(
        self,
        model: nn.Module,
        loader: DataLoader[Any],
        loss_fn: LossFunction,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        executor: TaskExecutor,
    ) -> None:
        self._loader, self._scheduler, self._registry = loader, scheduler, executor._registry
        self._memory = _memories.setdefault(model, _Memory())
        kind = next(model.parameters()).device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self._stepper = TrainStep(model, loss_fn, optimizer, autocast, self._memory.scaler)
        self._memory.scaler = self._stepper.scaler
        try:
            self._length: int | None = len(loader)
        except TypeError:
            self._length = None
        self.tally = EpochMetrics(self._length)
        self._data: DataPayload | None = None

    def run(self) -> None:
        memory, optimizer = self._memory, self._stepper.optimizer
        if (lack := torch_compat.lacking("train_epoch")) and not memory.has_warned_of_torch:
            memory.has_warned_of_torch = True
            log.warning("train_epoch: This is the plain loop, on this computer, because %s.", lack)
        if lack or sum(w.ready and not w.is_relief for w in self._registry.queue.workers) < 2:
            self._train_plainly(iter(self._loader))
            return
        if not memory.has_stayed:
            # Before a sample changes it. And what cannot travel is refused before any step.
            self._data = self._pack_data()
        if memory.team and memory.team.job == self._job():
            memory.team.notice_changes(optimizer)
        batches = iter(self._loader)
        # It checks the batch's form, fills lazy layers, and raises what PyTorch raises.
        if not self._train_plainly(islice(batches, 1)):
            return
        team = self._team()
        if memory.seconds_per_batch is None:
            memory.seconds_per_batch = self._time_plain_loop(batches)
        # A sampler of unknown length is taken to be long.
        length = self._length or max(100, 2 * self.tally.batches)
        work = Work(length, memory.seconds_per_batch, memory.busy, len(team.merged.weights))
        if work.seconds < round_sizing.SHORTEST_EPOCH_SECONDS or length - self.tally.batches < 2:
            self._stay(batches)
        else:
            self._consider(team, work, batches)

    def _job(self) -> object:
        trained = trained_parameters(self._stepper.optimizer)
        forms = [(id(p), p.device, p.dtype, nn.parameter.is_lazy(p) or p.shape) for p in trained]
        return self._registry.queue.id, forms

    def _team(self) -> ReplicaGroup:
        memory, job = self._memory, self._job()
        if not memory.team or memory.team.job != job:
            if memory.team:
                memory.team.dismiss()
            memory.team = ReplicaGroup(
                self._registry.queue, trained_parameters(self._stepper.optimizer), job
            )
            memory.seconds_per_batch = None
        loader = self._loader
        kind = type(loader.dataset), loader.batch_size, loader.num_workers, self._stepper.autocast
        if memory.team.begin(kind):
            memory.seconds_per_batch = None
        return memory.team

    def _consider(self, team: ReplicaGroup, work: Work, batches: Iterator[Any]) -> None:
        team.probe()
        if not (objection := team.objection(work)):
            started = time.perf_counter()
            team.adopt(data := self._data or self._pack_data())
            script = self._pack_script(data)
            team.has_bytecode = script.has_bytecode or data.has_bytecode
            work = work._replace(start_bytes=sum(b.size for b in (*script.blobs, *data.blobs)))
            if not (objection := team.objection(work)):
                if self._spread(team, work, batches, script, data):
                    team.note_epoch((time.perf_counter() - started) / work.batches)
                return
        team.say_once("plain", f"This is the plain loop, on this computer, because {objection}.")
        self._stay(batches)

    def _pack_data(self) -> DataPayload:
        memory = self._memory
        try:
            memory.data = DataPayload(self._loader)
        except CannotTravel as error:
            # Loading may have opened a file and kept it out of our reach, as in a global.
            if not (memory.team and memory.data and (same := memory.data.again_for(self._loader))):
                raise
            memory.data = same
            memory.team.say_once(
                "earlier data",
                "The workers keep the data set as it was before, and will not see your changes to "
                f"it. {error}",
            )
        return memory.data

    def _pack_script(self, data: DataPayload) -> ModelPayload:
        script = ModelPayload(self._stepper, None if data.options.num_workers else data.streams)
        # A data set that starts on a part of its tables is made anew, and would fall out of step.
        data.may_start_early &= not script.draws_with_data
        return script

    def _spread(
        self,
        team: ReplicaGroup,
        work: Work,
        batches: Iterator[Any],
        script: ModelPayload,
        data: DataPayload,
    ) -> bool:
        loader, stepper = self._loader, self._stepper
        # The loader's own iterator says what is left, so a sampler runs once, as it would plainly.
        indices = torch_compat.remaining_indices(batches)
        # Those that its processes have read ahead.
        if self._train_plainly(batches):
            script = self._pack_script(data)
        team.merged.read()
        if not team.merged.weights.isfinite().all():
            raise Error(
                "The model has NaN or infinite weights, before any worker has trained it. "
                "Lower the learning rate, or look for NaN in the data, and load a checkpoint."
            )
        may_regroup = type(loader.batch_sampler) is BatchSampler
        left = Batches(
            indices,
            stepper.optimizer,
            self._scheduler,
            may_regroup=may_regroup,
            state_in_groups=team.state_in_groups,
        )
        modules = self._registry.codec.modules(is_idle=True)
        briefing = RoundBuilder(team, stepper, script, data, modules, work.seconds)
        self._memory.has_stayed = False
        fallback = Fallback(loader, stepper, self.tally, is_scheduled=bool(self._scheduler))
        with contextlib.closing(fallback):
            return Coordinator(team, briefing, left, work, self.tally).run(fallback)

    def _stay(self, batches: Iterator[Any]) -> None:
        started, self._memory.has_stayed = time.perf_counter(), True
        if count := self._train_plainly(batches):
            self.tally.mean_loss()
            self._memory.seconds_per_batch = (time.perf_counter() - started) / count

    def _time_plain_loop(self, batches: Iterator[Any]) -> float:
        """The quicker half counts, because noise only ever slows."""
        self.tally.mean_loss()
        times, cpu_seconds = list[float](), -time.process_time()
        while len(times) < _TIMED_BATCHES or sum(times) < _TIMING_SECONDS:
            started = time.perf_counter()
            if not self._train_plainly(islice(batches, 1)):
                break
            self.tally.mean_loss()
            times.append(time.perf_counter() - started)
        if times and self._stepper.device.type == "cpu":
            cpu_seconds += time.process_time()
            self._memory.busy = min(cpu_seconds / sum(times) / torch.get_num_threads(), 1)
        return sorted(times)[(len(times) - 1) // 2] if times else 0.0

    def _train_plainly(self, batches: Iterator[Any]) -> int:
        before = self.tally.batches
        for batch in batches:
            self.tally.add_step(*self._stepper.step(batch))
            if self._scheduler:
                self._scheduler.step()
        return self.tally.batches - before
