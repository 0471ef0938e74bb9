"""What lasts between the calls of one distributed model, and the ways to make a call."""

import contextlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from add_package.cluster.open import default_cluster
from add_package.cluster.tasks.executor import TaskExecutor
from add_package.master import internals
from add_package.master.context import Context
from add_package.master.evaluation import evaluate
from add_package.master.foreign import Foreign, Transport
from add_package.master.options import Options
from add_package.master.planner import Planner
from add_package.master.recorder import recording, run_recorded
from add_package.master.report import LastRun
from add_package.master.speeds import speeds_of
from add_package.master.staying import Staying
from add_package.master.weights import Weights


@dataclass(eq=False)
class Distribution:
    model: nn.Module
    options: Options
    cluster: Executor | None
    weights: Weights = field(default_factory=Weights)
    last_run: LastRun = field(default_factory=LastRun)
    staying: Staying = field(default_factory=Staying)
    _transport: Transport | None = None
    _planner: Planner | None = None

    def forward(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        report = self.last_run = LastRun()
        if reason := self._reason_to_stay():
            report.on_master["forward"] = reason
        else:
            context, signature = (
                self._context(report),
                Staying.signature(self.model, (args, kwargs)),
            )
            if (reasons := self.staying.reasons(signature, context)) is None:
                result = run_recorded(context, function, args, kwargs)
                self.staying.note(signature, context)
                return result
            report.on_master = reasons
        with report._timing():
            return function(*args, **kwargs)

    def record(
        self, instead: Callable[..., Any], function: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Context, Any]:
        """A call whose graphs go to `instead` of being evaluated."""
        context = replace(self._context(LastRun()), evaluate=instead)
        return context, run_recorded(context, function, args, kwargs)

    def call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each forward pass in it is a call of its own. So is the rest, which may use layers."""
        if self._reason_to_stay():
            return method(*args, **kwargs)
        rest = LastRun()
        hooked = _around_each_forward(self.model, self._recording)(method)
        result = run_recorded(self._context(rest), hooked, args, kwargs)
        if rest._flops:
            self.last_run = rest
        return self._step_by_step(result) if inspect.isgenerator(result) else result

    def _step_by_step(self, generator: Any) -> Any:
        sent = None
        with contextlib.closing(generator):
            while True:
                try:
                    item = self.call_method(generator.send, sent)
                except StopIteration as end:
                    return end.value
                sent = yield item

    def _recording(self, arguments: Any) -> contextlib.AbstractContextManager[Any]:
        self.last_run = LastRun()
        return recording(self._context(self.last_run), arguments)

    def _reason_to_stay(self) -> str | None:
        return "split is 'none'" if self.options.split == "none" else internals.active_transform()

    def _context(self, report: LastRun) -> Context:
        self.cluster = self.cluster or default_cluster()
        if not (self._transport and self._planner):
            own = isinstance(self.cluster, TaskExecutor) and self.cluster._ledger.queue
            self._transport = own or Foreign(self.cluster)
            self._planner = Planner(speeds_of(self._transport), self.options.wire)
        return Context(self._transport, self._planner, self.options, self.weights, report, evaluate)


@contextlib.contextmanager
def _around_each_forward(
    model: nn.Module, manager: Callable[[Any], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """With hooks for all modules, because one on the model would be saved and copied with it."""
    caller = os.getpid(), threading.get_ident()
    entered: list[contextlib.AbstractContextManager[Any]] = []

    def before(module: nn.Module, args: Any) -> None:
        if module is model and (os.getpid(), threading.get_ident()) == caller:
            entered.append(manager(args))
            entered[-1].__enter__()

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if module is model and (os.getpid(), threading.get_ident()) == caller and entered:
            entered.pop().__exit__(None, None, None)

    try:
        with (
            register_module_forward_pre_hook(before),
            register_module_forward_hook(after, always_call=True),
        ):
            yield
    finally:
        while entered:  # After Ctrl-C, which skips the hook.
            entered.pop().__exit__(*sys.exc_info())
