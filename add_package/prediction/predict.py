"""`predict`, and the loop of its reader."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from typing import Any, Literal

from add_package.api.backends import refuse_other_backends
from add_package.api.wrapper import unwrap
from add_package.cluster.connect import default_cluster
from add_package.errors import BadOption, BadType, CannotTravel, kind_of
from add_package.execution.executor_transport import as_executor
from add_package.planning.profiler import profiler_of
from add_package.prediction.backends import Backend, backend_for
from add_package.prediction.batch_board import BatchBoard, Done, Redo
from add_package.prediction.dispatcher import Dispatcher, describe_side_effects
from add_package.prediction.executor_dispatcher import ExecutorDispatcher
from add_package.prediction.job_builder import JobBuilder
from add_package.prediction.local_batches import LocalBatches
from add_package.prediction.local_function import BatchFunction, PurityCheck, WeightsCheck
from add_package.prediction.messages import Computed
from add_package.prediction.predict_policy import current_policy
from add_package.replication.arguments import check_iterable
from add_package.replication.local_loading import (
    indices_of,
    length_of,
    unwrapped,
    why_not_by_index,
)
from add_package.replication.observation import called_weights
from add_package.replication.reachable import outermost_modules
from add_package.replication.warning_log import as_reason
from add_package.reporting.progress import MASTER, Progress
from add_package.tasks.futures import POLL_SECONDS
from add_package.tasks.task_codec import name_of

# The workers are started during the master's first batch once that has lasted this long, and the
# whole pass thus looks long. A first batch is often slow only because it is the first.
_FIRST_BATCH_SECONDS = 0.2


def predict(
    function: Callable[[Any], Any],
    loader: Iterable[Any],
    cluster: Executor | None = None,
    *,
    on_error: Literal["raise", "skip"] = "raise",
) -> Iterator[Any]:
    """Stands for `(function(batch) for batch in loader)` under `no_grad`. Exact, and in order.

    The workers load the batches, and only the results travel. Their tensors are on the CPU. Leaving
    the loop cancels the rest. Where the workers would be slower, it is the plain loop.

    Args:
        function: It gets the batch on the device. An `nn.Module` gets the batch's input, which is
            the first item of a tuple or a list, and runs in eval mode.
        cluster: By default the running one, or else a new local one. Any other `Executor`,
            such as Dask's, also serves.
        on_error: "skip" leaves out the samples that cannot be loaded, and names them in a warning.
    """
    refuse_other_backends(function)
    if not callable(function) or isinstance(function, type):
        raise BadType(f"function is {kind_of(function)}. The call is predict(function, loader).")
    check_iterable(loader, "predict(function, loader)")
    if on_error not in ("raise", "skip"):
        raise BadOption(f'on_error is {on_error!r}. Give "raise" or "skip".')
    function, cluster = unwrap(function, cluster)
    cluster = as_executor(cluster)
    loader = unwrapped(loader)
    if on_error == "skip" and (reason := why_not_by_index(loader)):
        raise BadOption(f'on_error="skip" must load samples one by one, and {reason}.')
    backend = backend_for(cluster or default_cluster())
    return _Pass(function, loader, backend, on_error == "skip").results()


class _Pass:
    """One call. Nothing happens before its first result is asked for."""

    def __init__(self, function: Any, loader: Any, backend: Backend, may_skip: bool) -> None:
        self._function, self._loader, self._may_skip = BatchFunction(function), loader, may_skip
        self._backend = backend
        self._queue, self._sessions = backend.transport, backend.sessions
        self._length = length_of(loader)
        self._board = BatchBoard()
        self._dispatcher: Dispatcher | ExecutorDispatcher | None = None
        # The time that the reader has spent in this object, and the batches that it has computed.
        self._seconds, self._own_seconds = 0.0, list[float]()

    def results(self) -> Iterator[Any]:
        loader = self._loader
        with contextlib.ExitStack() as self._cleanup:
            progress = Progress(
                self._queue.status, "predict", self._length, "batch", key=self._kind()
            )
            self._cleanup.enter_context(progress)
            if reason := why_not_by_index(loader):
                self._sessions.warnings.warn_of_plain_loop(reason)
                for result in map(self._function, loader):
                    progress.add(worker=MASTER)
                    progress.show()
                    yield result
                return
            self._local = LocalBatches(self._function, loader, self._board, self._may_skip)
            self._cleanup.callback(self._local.close, self._sessions.warnings)
            started = time.perf_counter()
            self._begin()
            while not self._board.is_over:
                if computed := self._next():
                    self._seconds += time.perf_counter() - started
                    progress.add()
                    self._show(progress)
                    yield from computed.result
                    self._check_weights()
                    started = time.perf_counter()
                else:
                    self._show(progress)
            self._remember()

    def _check_weights(self) -> None:
        """Makes the rest the plain loop if the reader has changed the model, as by training it."""
        if self._dispatcher and (changed := self._weights.changed()):
            self._give_up(f"your loop changes {changed[0]} between two results")
            self._board.forget_results()

    def _show(self, progress: Progress) -> None:
        shares = progress.shares
        shares.update(self._dispatcher.batches_by_worker.copy() if self._dispatcher else {})
        shares[MASTER] = len(self._own_seconds)
        total, workers = sum(shares.values()), sorted(shares.items())[1:]
        progress.show(", ".join(f"{name} {n / total:.0%}" for name, n in workers if n))

    def _kind(self) -> object:
        """Identifies the calls that do the same work, such as each epoch's validation."""
        function = self._function.function
        code = getattr(function, "__code__", None) or name_of(function)
        return code, type(getattr(self._loader, "dataset", None)), self._length

    def _begin(self) -> None:
        """Starts the workers, unless they are known not to pay, and watches a first batch here."""
        loader, policy = self._loader, current_policy()
        kind = self._kind(), loader.batch_size, loader.num_workers
        history = self._history = self._sessions.history(kind)
        plain = (history.plain_seconds or math.inf) * (self._length or math.inf)
        workers = sum(worker.is_available for worker in self._queue.workers)
        is_useful = workers >= (policy.fewest_local_workers if self._backend.is_local else 1)
        is_worth_it = plain >= policy.shortest_pass_seconds and self._length != 1
        builder = self._pack() if is_useful and is_worth_it and not history.objects() else None
        if not builder:
            self._local.begin()
            return
        session = self._cleanup.enter_context(self._sessions.borrowed(kind))
        profiler_of(self._queue).leave_room()
        dispatcher = self._backend.dispatcher(builder, self._board, history, self._length)
        self._dispatcher = dispatcher
        self._weights = WeightsCheck(outermost_modules(self._function.reached()))
        self._cleanup.callback(dispatcher.close)
        self._board.result_bytes = history.result_bytes
        if history.is_pure:
            self._board.begin(indices_of(loader))
            dispatcher.start(session, 0)
            return
        dispatcher.is_master_busy = True
        self._local.begin()
        delay = max(policy.shortest_pass_seconds / (self._length or math.inf), _FIRST_BATCH_SECONDS)
        dispatcher.start(session, delay)
        self._watch_first_batch(builder)

    def _pack(self) -> JobBuilder | None:
        try:
            data, modules = self._backend.pack(self._loader)
            return JobBuilder(self._function, data, modules, self._may_skip)
        except CannotTravel as error:
            self._give_up(as_reason(error))
            return None

    def _watch_first_batch(self, builder: JobBuilder) -> None:
        """Computes one batch, and lets the workers go on if their copies will give the same."""
        assert self._dispatcher
        purity = PurityCheck(self._function)
        with called_weights(self._function.reached()) as used:
            self._compute_here()
        seconds = self._history.plain_seconds = min(self._own_seconds, default=0.0)
        if changed := purity.changed():
            self._give_up(describe_side_effects(changed))
        elif not builder.function.carried.issuperset(map(id, used)):
            self._give_up(
                "the function calls a module that it reaches by no variable or attribute, so the "
                "workers would not get its weights"
            )
        elif seconds * (self._length or math.inf) < current_policy().shortest_pass_seconds:
            self._give_up(None)
        else:
            self._history.is_pure = True
            self._dispatcher.hurry()

    def _give_up(self, reason: str | None) -> None:
        """Makes the rest the plain loop."""
        if reason:
            self._sessions.warnings.warn_of_plain_loop(reason)
        if dispatcher := self._dispatcher:
            self._dispatcher, self._history.is_pure = None, False
            dispatcher.close()
            self._board.start_over()

    def _next(self) -> Computed | None:
        """Returns the next batch's result, or else does something to get it."""
        dispatcher = self._dispatcher
        if dispatcher and dispatcher.error:
            raise dispatcher.error
        if dispatcher and dispatcher.objection:
            self._give_up(dispatcher.objection)
        elif ready := self._board.pop():
            if dispatcher:
                dispatcher.wake()
            return self._checked(*ready)
        elif not (self._should_compute() and self._compute_here()):
            if dispatcher:
                dispatcher.is_master_busy = False
                dispatcher.wake()
            self._board.wait(POLL_SECONDS)
        return None

    def _should_compute(self) -> bool:
        """Says whether the master computes batches. It leaves that to a worker on its own host."""
        if not (dispatcher := self._dispatcher):
            return True
        if current_policy().master_computes:
            is_wanted = not (dispatcher.has_worker(here=True) or dispatcher.is_about_to_start)
        else:
            is_wanted = not (dispatcher.has_worker(here=False) or dispatcher.is_starting)
        if not is_wanted:
            self._local.stop()
        return is_wanted

    def _compute_here(self) -> bool:
        started = time.perf_counter()
        if self._dispatcher:
            self._dispatcher.is_master_busy = True
        if has_computed := self._local.compute_next():
            self._own_seconds.append(time.perf_counter() - started)
        if self._dispatcher:
            profiler_of(self._queue).leave_room()
        return has_computed

    def _checked(self, indices: Any, done: Done) -> Computed:
        """Returns a batch's result. Only the master decides that a sample is at fault."""
        outcome = done.outcome
        if isinstance(outcome, Exception):
            raise outcome
        if isinstance(outcome, Redo):
            skipped, computed = self._local.skipped, self._local.compute(indices)
            if self._local.skipped == skipped or self._backend.skips_samples:
                outcome.blame()
            return computed
        if done.blame and outcome.skipped and not self._local.confirms(outcome.skipped):
            done.blame()
            return self._local.compute(indices)
        return outcome

    def _remember(self) -> None:
        """Notes the speeds of a pass that was read to its end."""
        if self._own_seconds and not self._dispatcher:
            self._history.plain_seconds = sum(self._own_seconds) / len(self._own_seconds)
        elif self._dispatcher and self._board.head:
            self._history.result_bytes = self._board.result_bytes
            self._history.note_pass(self._seconds / self._board.head)
