"""One epoch of training. The first begins as the plain loop, and then tries the workers."""

import contextlib
import copy
import statistics
import time
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from add_package import torch_compat
from add_package.cluster.connect import default_cluster
from add_package.errors import CannotTravel
from add_package.planning.profiler import profiler_of
from add_package.replication.batches import ambient_autocast
from add_package.replication.data_payload import DataPayload
from add_package.replication.local_loading import (
    TappedLoader,
    indices_of,
    length_of,
    why_not_by_index,
)
from add_package.replication.setup import file_supply
from add_package.replication.warning_log import WarningLog, as_reason
from add_package.reporting.loss_curve import LossCurve
from add_package.reporting.progress import Progress
from add_package.tasks.executor import TaskExecutor
from add_package.tasks.task_codec import name_of
from add_package.training import counters, scheduler_calls
from add_package.training.coordinator.batch_queue import BatchQueue, may_regroup
from add_package.training.coordinator.coordinator import Coordinator
from add_package.training.coordinator.epoch_planner import EpochPlanner
from add_package.training.coordinator.local_fallback import LocalFallback
from add_package.training.coordinator.metrics import EpochMetrics, LossOf
from add_package.training.coordinator.model_sync import ModelSync
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.coordinator.round_builder import RoundBuilder
from add_package.training.coordinator.round_sizing import EpochWork
from add_package.training.coordinator.schedule import Schedule, count_plain_calls
from add_package.training.coordinator.step_payload import StepPayload
from add_package.training.coordinator.training_policy import current_policy
from add_package.training.freezing import FreezeWatch
from add_package.training.train_step import TrainStep

# The plain loop is timed for at least this many batches, so that one slow batch does not decide.
_TIMED_BATCHES = 2
# A sampler of unknown length is taken to have at least this many batches: enough to try workers.
_ASSUMED_BATCHES = 100
# If the plain loop trains more batches than this while the replicas start, their buffers and moving
# averages are out of date, and are sent again.
_STALE_BATCHES = 30
# Many runs begin with an epoch or two of the plain loop. From this one on, a warning says why.
_UNEXPLAINED_EPOCHS = 3


class Call(NamedTuple):
    """What differs between the public functions that train."""

    name: str
    # What an error calls the objects that must travel.
    subject: str
    loss_of: LossOf
    unit: str
    # Whether what cannot travel is an error, and not a reason for the plain loop. A strict call
    # also follows no counters, and warns of them instead.
    is_strict: bool = False
    # The number of this epoch and that of the last, if the caller knows them.
    epochs: tuple[int, int] | None = None


class _Replication(NamedTuple):
    """What lasts for as long as the same parameters are trained on the same cluster."""

    # Identifies the cluster and the parameters.
    key: object
    group: ReplicaGroup
    planner: EpochPlanner
    sync: ModelSync


class _Habits(NamedTuple):
    """What a step was seen to do in its first batches on the master."""

    # Identifies the function, its optimizers and its schedulers.
    key: object
    counter_names: set[str]
    # For each scheduler, how often it is stepped in a batch.
    scheduler_rates: list[float]


@dataclass
class _ModelState:
    """What is kept of a model between calls. It must not refer to the model, or that would leak."""

    warnings: WarningLog
    replication: _Replication | None = None
    habits: _Habits | None = None
    # Whether the last epoch was left to the plain loop, and whether it ended on the workers.
    was_plain: bool = False
    was_spread: bool = False
    # The `toggled` of its `TrainStep`.
    toggled: set[torch.Tensor] = field(default_factory=set)
    # The data set, as it was last packed.
    data: DataPayload | None = None
    curve: LossCurve = field(default_factory=LossCurve)


_states: weakref.WeakKeyDictionary[object, _ModelState] = weakref.WeakKeyDictionary()


def run_epoch(
    step: TrainStep, loader: Iterable[Any], cluster: Executor | None, call: Call
) -> EpochMetrics:
    """Trains one pass over `loader`, and returns its results."""
    executor = cast(TaskExecutor, cluster or default_cluster())
    executor._check()
    first = step.parameters()[0]
    owners = (m for m in step.modules if any(p is first for p in nn.Module.parameters(m)))
    state = _states.setdefault(next(owners, step.optimizers[0]), _ModelState(WarningLog(call.name)))
    state.warnings.call = call.name
    step.toggled = state.toggled = state.toggled & set(step.parameters())
    with _begin_progress(call, state.curve, length_of(loader), executor) as progress:
        metrics = EpochMetrics(progress, state.curve, call.loss_of, call.unit)
        epoch = _Epoch(step, loader, executor, call, state, metrics)
        epoch.run()
        metrics.mean_loss()  # The curve gets the last batches.
    step.toggled |= epoch.watch.toggled()
    return metrics


def _begin_progress(
    call: Call, curve: LossCurve, batches: int | None, executor: TaskExecutor
) -> Progress:
    """Lists an epoch in the place of its model's last one."""
    curve.begin_epoch()
    number, last = call.epochs or (curve.epochs, curve.epochs)
    return Progress(
        executor._registry.queue.status,
        call.name,
        batches,
        "batch",
        detail=f"epoch {number} of {last}" if call.epochs else f"epoch {number}",
        later=last - number,
        loss=curve,
        key=curve,
    )


class _Epoch:
    """One call of a function that trains."""

    def __init__(
        self,
        step: TrainStep,
        loader: Any,
        executor: TaskExecutor,
        call: Call,
        state: _ModelState,
        metrics: EpochMetrics,
    ) -> None:
        self._step, self._loader, self._call, self._state = step, loader, call, state
        self._registry, self._length = executor._registry, length_of(loader)
        self.metrics, self.watch = metrics, FreezeWatch(step)
        # The plain loop's batches, once that has begun.
        self._batches: TappedLoader | None = None

    def run(self) -> None:
        """Trains the first batches here unless it knows the step, and the rest wherever is best."""
        state, loader = self._state, self._loader
        workers = sum(w.is_available for w in self._registry.queue.workers)
        is_alone = workers < current_policy().min_replicas
        if reason := why_not_by_index(loader):
            if not is_alone or torch_compat.lacking("train_epoch"):
                state.warnings.warn_of_plain_loop(reason)
            self._train_plainly(iter(loader))
            return
        objection = None
        try:
            if not is_alone:
                objection = self._try_workers()
        except CannotTravel as error:
            if self._call.is_strict or state.was_spread:
                raise
            objection = as_reason(error)
        if state.was_spread and not is_alone:
            return
        if not (objection or is_alone):
            objection = self._why_still_here()
        if objection:
            state.warnings.warn_of_plain_loop(objection)
        started, state.was_plain, state.was_spread = time.perf_counter(), True, False
        if (count := self._train_plainly(self._plain_batches())) and state.replication:
            self.metrics.mean_loss()  # Waits for the device.
            state.replication.planner.note_plain_epoch(time.perf_counter() - started, count)

    def _why_still_here(self) -> str | None:
        """Explains a run that has stayed too short, to a user who has joined other computers."""
        replication, policy = self._state.replication, current_policy()
        has_started = not replication or replication.group.setups
        is_due = self._state.curve.epochs >= _UNEXPLAINED_EPOCHS
        if has_started or not is_due or all(w.is_at_center for w in self._registry.queue.workers):
            return None
        return (
            "the run is too short to repay the workers' start. They join in after "
            f"{policy.shortest_run_batches} batches or more, if an epoch takes over "
            f"{policy.shortest_epoch_seconds:g} s"
        )

    def _plain_batches(self) -> TappedLoader:
        self._batches = self._batches or TappedLoader(self._loader)
        return self._batches

    def _try_workers(self) -> str | None:
        """Trains the epoch on the workers and sets `was_spread`, or may say why it does not."""
        state, step, loader = self._state, self._step, self._loader
        was_spread, state.was_spread = state.was_spread, False
        # Packed before a sample changes it. That also refuses what cannot travel before any step.
        data = None if state.was_plain else self._pack_data()
        of_loader = type(loader.dataset), loader.batch_size, loader.num_workers
        kind = of_loader, name_of(step.function), ambient_autocast(step.device)
        is_known = False
        if (replication := state.replication) and replication.key == self._key():
            replication.sync.notice_changes(step)
            replication.planner.begin_epoch(kind)
            is_known = was_spread and replication.planner.plain_batch_seconds is not None
        if not ((is_known and self._knows_habits()) or self._watch_first_batches(kind)):
            return None
        _, group, planner, _ = replication = self._replication()
        length = self._length or max(_ASSUMED_BATCHES, 2 * self.metrics.batches)
        assert planner.plain_batch_seconds is not None
        sizes = len(group.outer.target), state.data.table_bytes if state.data else 0
        workload = EpochWork(length, planner.plain_batch_seconds, planner.cpu_share, *sizes)
        is_long = workload.seconds >= current_policy().shortest_epoch_seconds
        if not is_long or length - self.metrics.batches < 2 or planner.is_too_early(workload):
            return None
        return self._spread(replication, workload, data)

    def _watch_first_batches(self, kind: object) -> bool:
        """Trains a few batches to learn the step's speed and habits. Says whether there were any.

        The first also fills lazy layers, and raises what PyTorch raises.
        """
        state, step, batches = self._state, self._step, self._plain_batches()
        is_new = not self._knows_habits()
        before = step.reached() if is_new and not self._call.is_strict else []
        with scheduler_calls.intercepted(step.schedulers * is_new) as calls:
            if not self._train_plainly(islice(batches, 1)):
                return False
            earlier = state.replication
            timing = earlier and earlier.key == self._key() and earlier.planner.timing(kind)
            if not timing:
                timing = self._time_plain_loop(batches)
            elif before:  # A counter shows only in two steps.
                self._train_plainly(islice(batches, 1))
        step.toggled |= self.watch.toggled()
        if not step.trained_parameters():
            return False
        planner = self._replication().planner
        planner.begin_epoch(kind)
        planner.plain_batch_seconds, planner.cpu_share = timing
        if is_new:
            count = self.metrics.batches
            rates = [n / count for n in count_plain_calls(calls, len(step.schedulers))]
            state.habits = _Habits(self._habits_key(), counters.advanced_by(count, before), rates)
        return True

    def _knows_habits(self) -> bool:
        return bool(self._state.habits and self._state.habits.key == self._habits_key())

    def _habits_key(self) -> object:
        step = self._step
        return name_of(step.function), [id(item) for item in (*step.optimizers, *step.schedulers)]

    def _key(self) -> object:
        trained = self._step.trained_parameters()
        forms = [(id(p), p.device, p.dtype, nn.parameter.is_lazy(p) or p.shape) for p in trained]
        return self._registry.queue.id, forms

    def _replication(self) -> _Replication:
        """Returns the model's replication. Other parameters or another cluster get a new one."""
        state, key = self._state, self._key()
        if state.replication and state.replication.key != key:
            state.replication.group.drop_all()
            state.replication, state.warnings = None, WarningLog(self._call.name)
        if not state.replication:
            trained = self._step.trained_parameters()
            group = ReplicaGroup(self._registry.queue, trained, state.warnings)
            state.replication = _Replication(key, group, EpochPlanner(group), ModelSync(group))
        return state.replication

    def _spread(
        self, replication: _Replication, workload: EpochWork, data: DataPayload | None
    ) -> str | None:
        """Trains the rest of the epoch on the workers, or else may say why that would not pay."""
        _, group, planner, sync = replication
        planner.probe_new_workers(workload)
        if (objection := planner.objection(workload)) or planner.is_too_early(workload):
            return objection
        # Packing takes time, so it comes after that check. What it reveals calls for a second one.
        started = time.perf_counter()
        group.use_data(data := data or self._pack_data())
        model = self._pack_step(data)
        planner.needs_same_python = model.has_bytecode or data.has_bytecode
        workload = workload._replace(start_bytes=sum(b.size for b in (*model.blobs, *data.blobs)))
        if objection := planner.objection(workload):
            return objection
        group.use_files(file_supply(data, self._step.reached(), group.files))
        modules = self._registry.codec.modules(is_idle=True)
        builder = RoundBuilder(group, self._step, model, data, modules, workload)
        fallback = LocalFallback(self._loader, self._step, self.metrics, self.watch)
        with contextlib.closing(fallback.loader), contextlib.ExitStack() as stack:
            if group.files:
                stack.callback(group.files.server.close)
            profiler = profiler_of(self._registry.queue)
            profiler.leave_room()
            coordinator = Coordinator(builder, planner, sync, self.metrics, fallback)
            trained = self._train_while_starting(coordinator)
            if self._key() != replication.key:  # The step has frozen or unfrozen parameters.
                return None
            if trained > _STALE_BATCHES:
                builder.model = self._pack_step(data)
                coordinator.set_up_again()
            self._state.was_plain, self._state.was_spread = False, True
            profiler.leave_room(if_scarce=False)  # The center's replica needs as much again.
            if coordinator.run(self._queue_the_rest(replication)):
                planner.note_epoch((time.perf_counter() - started) / workload.batches)
        assert self._state.habits
        self._state.habits.counter_names.difference_update(builder.counting.stray_names())
        return None

    def _train_while_starting(self, coordinator: Coordinator) -> int:
        """Goes on with the plain loop until a replica is ready. Returns for how many batches."""
        before = self.metrics.batches
        if self._batches and current_policy().trains_while_starting:
            while coordinator.is_starting() and self._train_plainly(islice(self._batches, 1)):
                pass
        return self.metrics.batches - before

    def _queue_the_rest(self, replication: _Replication) -> BatchQueue:
        """Ends the plain loop. The sampler runs once, as it would have there."""
        step, loader, done = self._step, self._loader, self.metrics.batches
        indices = self._batches.stop() if self._batches else indices_of(loader)
        replication.sync.read_weights()
        replication.group.outer.batches += done
        assert self._state.habits
        rates = self._state.habits.scheduler_rates
        schedule = Schedule(step, replication.sync.learning_rates(step), rates)
        return BatchQueue(indices, done, schedule, may_regroup(loader))

    def _pack_step(self, data: DataPayload) -> StepPayload:
        step, reached, habits = self._step, self._step.reached(), self._state.habits
        step.counters = counters.named(habits.counter_names if habits else (), reached)
        payload = StepPayload(step, reached, data, self._call.subject)
        payload.describe()
        return payload

    def _pack_data(self) -> DataPayload:
        state = self._state
        try:
            state.data = DataPayload(self._loader, self._registry.queue)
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

    def _time_plain_loop(self, batches: Iterator[Any]) -> tuple[float, float]:
        """Trains a few batches, and returns the seconds for one and how busy they keep the CPU.

        The first is the lower median, because noise only ever slows.
        """
        self.metrics.mean_loss()  # Waits for the device, as it does below.
        times, cpu_started, cpu_share = list[float](), time.process_time(), 1.0
        while len(times) < _TIMED_BATCHES or sum(times) < current_policy().timing_seconds:
            started = time.perf_counter()
            if not self._train_plainly(islice(batches, 1)):
                break
            self.metrics.mean_loss()
            times.append(time.perf_counter() - started)
        if times and self._step.device.type == "cpu":
            cpu_seconds = time.process_time() - cpu_started
            cpu_share = min(cpu_seconds / sum(times) / torch.get_num_threads(), 1)
        return statistics.median_low(times or [0.0]), cpu_share

    def _train_plainly(self, batches: Iterable[Any]) -> int:
        """Runs the plain loop, and returns the number of its batches."""
        before = self.metrics.batches
        for batch in batches:
            self.metrics.add_step(self._step.run(batch))
            self.watch.note_batch()
        return self.metrics.batches - before
