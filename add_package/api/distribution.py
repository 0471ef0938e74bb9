"""Runs each call of a distributed model, and keeps what lasts from one call to the next."""

import contextlib
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from add_package import torch_compat
from add_package.api.generators import generator_states
from add_package.api.local_cache import LocalCache
from add_package.broker.transport import Transport
from add_package.cluster.connect import default_cluster
from add_package.execution.context import Context
from add_package.execution.evaluation import Evaluation
from add_package.execution.executor_transport import ExecutorTransport
from add_package.interrupts import guarded, interruptible, shielded
from add_package.planning.options import Options
from add_package.planning.planner import Planner
from add_package.planning.profiler import profiler_of
from add_package.recording.scope import recording, run_recorded
from add_package.recording.snapshots import WeightSnapshots
from add_package.reporting.last_run import LastRun
from add_package.tasks.executor import TaskExecutor

log = logging.getLogger(__name__)

_NO_SPLIT = "split is 'none'"

_F = TypeVar("_F")
_C = TypeVar("_C", bound=Context)
_hidden_from_dynamo: Callable[[_F], _F] = torch.compiler.disable


class Distribution:
    """The state behind one wrapper. A call starts in `forward` or in `call_method`."""

    def __init__(self, model: nn.Module, options: Options, cluster: Executor | None) -> None:
        """A `cluster` of None stands for whichever is the default one at the time of each call."""
        self.model, self.options, self.cluster = model, options, cluster
        self.weights = WeightSnapshots()
        self.last_run = LastRun()
        self.local_cache = LocalCache(model)
        # The cluster of the latest call, and what belongs to it.
        self._executor: Executor | None = None
        self._transport: Transport | None = None
        self._planner: Planner | None = None
        self._lock = threading.Lock()
        self._warned_of: set[str] = set()

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs a forward pass: plainly if it is known to stay local, and otherwise recorded."""
        if self.options.split == "none":  # Nothing need be hidden from torch.compile then.
            return self._run_plainly({"forward": _NO_SPLIT}, function, args, kwargs)
        return self._forward(function, args, kwargs)

    @_hidden_from_dynamo
    def _forward(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if reason := self.reason_to_stay():
            self._warn_of_no_job(reason)
            return self._run_plainly({"forward": reason}, function, args, kwargs)
        _cluster, transport, planner = self._current_cluster()
        signature = self.local_cache.signature((args, kwargs))
        reasons = self.local_cache.lookup(signature, planner, transport)
        # In a checkpoint, a call is always recorded. See `recording/checkpointing.py`.
        if reasons is not None and torch_compat.saved_tensor_hooks() is None:
            result = self._run_plainly(reasons, function, args, kwargs)
            self.local_cache.note_plain(signature, self.last_run.seconds)
            return result
        context = self.new_context(Evaluation)
        self.last_run, before = context.report, generator_states()
        result = guarded(run_recorded, context, function, args, kwargs)
        self.local_cache.remember(signature, context, has_drawn=generator_states() != before)
        self._warn_of_ignored_options(context)
        return result

    def _run_plainly(
        self, reasons: dict[str, str], function: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        report = self.last_run = LastRun(on_master=reasons)
        with report._timing():
            return function(*args, **kwargs)

    @_hidden_from_dynamo
    def record(
        self, context: Context, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        """Records a call whose graphs go to a context of the caller's own."""
        guarded(run_recorded, context, function, args, kwargs)

    @_hidden_from_dynamo
    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls another method of the model, such as `predict`.

        Each forward pass in it is recorded as a call of its own. So is the rest of the method,
        which may use layers directly.
        """
        if reason := self.reason_to_stay():
            self._warn_of_no_job(reason)
            return method(*args, **kwargs)
        rest = self.new_context(Evaluation)
        hooked = partial(self._record_each_forward, method)
        result = guarded(run_recorded, rest, hooked, args, kwargs)
        if rest.report._flops:
            self.last_run = rest.report
            self._warn_of_ignored_options(rest)
        return self._drive_generator(result) if inspect.isgenerator(result) else result

    def _drive_generator(self, generator: Any) -> Any:
        """Yields the items of a method that is a generator, and computes each in `call_method`."""
        sent = None
        with contextlib.closing(generator):
            while True:
                try:
                    item = self.call_method(generator.send, sent)
                except StopIteration as end:
                    return end.value
                sent = yield item

    @shielded
    def _record_each_forward(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `method`, and records each forward pass of the model in it.

        It uses hooks for all modules, because one on the model would be saved and copied with it.
        """
        caller = os.getpid(), threading.get_ident()
        entered: list[contextlib.AbstractContextManager[Any]] = []

        @shielded
        def before(module: nn.Module, args: Any) -> None:
            if module is self.model and (os.getpid(), threading.get_ident()) == caller:
                entered.append(self._recording(args))
                entered[-1].__enter__()

        @shielded
        def after(module: nn.Module, args: Any, output: Any) -> None:
            if module is self.model and (os.getpid(), threading.get_ident()) == caller and entered:
                entered.pop().__exit__(None, None, None)

        try:
            with (
                register_module_forward_pre_hook(before),
                register_module_forward_hook(after, always_call=True),
            ):
                return interruptible(method, *args, **kwargs)
        finally:
            while entered:  # Ctrl-C skips the hook.
                entered.pop().__exit__(*sys.exc_info())

    @contextlib.contextmanager
    def _recording(self, arguments: Any) -> Iterator[None]:
        context = self.new_context(Evaluation)
        self.last_run = context.report
        with recording(context, arguments):
            yield
        self._warn_of_ignored_options(context)

    def reason_to_stay(self) -> str | None:
        """Says why a call made now would be the plain model's, whatever the planner thinks."""
        if self.options.split == "none":
            return _NO_SPLIT
        if lack := torch_compat.lacking("distribute"):
            self._warn_once("no job", f"The model runs on this computer alone, because {lack}.")
            return lack
        return torch_compat.active_transform()

    def _warn_of_ignored_options(self, context: Context) -> None:
        for text in sorted(context.ignored_options):
            self._warn_once(text, text)
        if not context.report.jobs:
            reasons = (f"{op}: {why}" for op, why in context.report.on_master.items())
            nothing = "its inputs met no layer that the workers can compute"
            self._warn_of_no_job("; ".join(islice(reasons, 5)) or nothing)

    def _warn_of_no_job(self, reason: str) -> None:
        if (split := self.options.split) not in ("auto", "none"):
            self._warn_once(
                "no job",
                f"split={split!r} was asked for, but the call ran no job on the workers "
                f"({reason}). Its result is plain PyTorch's. `last_run` has the details.",
            )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning("distribute: %s", text)

    def new_context(self, kind: Callable[..., _C], **more: Any) -> _C:
        """Makes the context for one call, on the cluster that is current."""
        cluster, transport, planner = self._current_cluster()
        planner.profiler.leave_room()  # Before the call's own tensors settle in the cached blocks.
        is_checkpointed = torch_compat.saved_tensor_hooks() is not None
        # A checkpoint's recomputation counts as a part of the latest call's backward pass.
        is_repeat = is_checkpointed and torch_compat.backward_pass_id() != -1
        return kind(
            cluster=cluster,
            transport=transport,
            planner=planner,
            options=self.options,
            weights=self.weights,
            report=self.last_run if is_repeat else LastRun(),
            is_checkpointed=is_checkpointed,
            **more,
        )

    def _current_cluster(self) -> tuple[Executor, Transport, Planner]:
        """Returns the cluster for a call made now, with its transport and this model's planner."""
        cluster = self.cluster or default_cluster()
        with self._lock:
            if not (self._transport and cluster is self._executor):
                self._executor, self._transport = cluster, _transport_of(cluster)
            profiler = profiler_of(self._transport)
            if not (self._planner and self._planner.profiler is profiler):
                self._planner = Planner(profiler, self.options.wire)
            return cluster, self._transport, self._planner


def _transport_of(cluster: Executor) -> Transport:
    if isinstance(cluster, TaskExecutor):
        return cluster._registry.queue
    return cluster if isinstance(cluster, Transport) else ExecutorTransport(cluster)
