"""Gives the batches of one `predict` to another system's Executor, such as Dask's.

That system schedules them, and deals with its lost workers. No thread of ours runs: the reader
hands out more batches whenever it looks for a result.
"""

from collections import Counter
from concurrent.futures import Future
from functools import partial
from typing import Any

from add_package import torch_compat
from add_package.execution.executor_transport import ExecutorTransport
from add_package.execution.executor_worker import own_process
from add_package.prediction.batch_board import BatchBoard, Done, Redo
from add_package.prediction.dispatcher import DRAWS_RANDOM_NUMBERS, describe_side_effects
from add_package.prediction.executor_worker import Answer, InMastersProcess, Parcel, compute_batch
from add_package.prediction.job_builder import JobBuilder
from add_package.prediction.messages import Computed
from add_package.prediction.sessions import Session
from add_package.replication.warning_log import WarningLog
from add_package.wire import pickling
from add_package.wire.blob import Blob
from add_package.wire.signing import new_id

# Each of the system's threads has one batch to compute, and one that waits.
_BATCHES_PER_SLOT = 2
# After so many batches that only the master could compute, it computes the rest too.
_MOST_FAILURES = 3


class ExecutorDispatcher:
    """Does for such an executor what `Dispatcher` does for a cluster, and has its interface."""

    is_master_busy = is_starting = is_about_to_start = False

    def __init__(
        self,
        transport: ExecutorTransport,
        builder: JobBuilder,
        board: BatchBoard,
        warnings: WarningLog,
    ) -> None:
        self._transport, self._board, self._warnings = transport, board, warnings
        self._call, self._parcel = new_id(), _packed(builder)
        self._futures: dict[int, Future[Any]] = {}
        # The batches whose worker has said that it lacks the parcel.
        self._bounced: set[int] = set()
        self._is_running, self._failures = False, 0
        self.batches_by_worker: Counter[str] = Counter()
        self.objection: str | None = None
        self.error: BaseException | None = None

    def start(self, session: Session, delay: float) -> None:
        """Begins at once, or with a `delay` at `hurry`."""
        self._is_running = not delay

    def hurry(self) -> None:
        self._is_running = True

    def has_worker(self, *, here: bool) -> bool:
        return self._is_running

    def close(self) -> None:
        """Cancels the batches that have no result."""
        with self._board.changed:
            futures, self._futures, self._is_running = self._futures, {}, False
        for future in futures.values():
            future.cancel()

    def wake(self) -> None:
        """Hands out batches until the executor has enough."""
        board, window = self._board, _BATCHES_PER_SLOT * len(self._transport.workers)
        while self._is_running and len(self._futures) < window:
            if not (taken := board.take(board.offer(window, len(self._futures))[:1])):
                return
            (position,) = taken
            try:
                indices = b"".join(pickling.dumps(board.indices[position]).buffers)
                parcel = self._transport.argument(self._parcel, position in self._bounced)
                future = self._transport.executor.submit(
                    compute_batch, self._call, position, indices, parcel
                )
            except Exception as error:
                self.objection = f"the executor takes no batch ({error!r})"
                return
            self._futures[position] = future
            future.add_done_callback(partial(self._receive, position))

    def _receive(self, position: int, future: Future[Answer | None]) -> None:
        """Puts a batch's outcome on the board. It runs on a thread of the executor."""
        done = None
        try:
            if answer := future.result():
                done = self._done(answer)
        except InMastersProcess:
            self.objection = "the executor's workers are threads of this process. Use processes"
        except BaseException as error:
            done = Done(Redo(partial(self._blame, error)), 1)
        with self._board.changed:
            if self._futures.pop(position, None) is None or self.objection:
                self._board.changed.notify_all()
            elif done:
                self._board.finish(position, done)
            else:
                self._bounced.add(position)
                self._board.give_back([position])

    def _done(self, answer: Answer) -> Done:
        if answer.side_effects:
            self.objection = describe_side_effects(answer.side_effects)
        if answer.has_drawn:
            self._warnings.warn_once("random", DRAWS_RANDOM_NUMBERS)
        computed = Computed((pickling.loads(bytearray(answer.result)),), [])
        self.batches_by_worker[answer.worker] += 1
        return Done(computed, len(answer.result), lambda: None)

    def _blame(self, error: BaseException) -> None:
        """Counts a batch that a worker has failed on, and the master has computed."""
        self._failures += 1
        if self._failures >= _MOST_FAILURES:
            self.objection = (
                f"the executor's workers fail where this computer does not ({error!r}). They need "
                "add_package, your own modules, and your files at the same absolute paths"
            )


def _packed(builder: JobBuilder) -> Blob:
    function, data = builder.function, builder.data
    tables = torch_compat.map_tensors(lambda table: table.cpu(), list(data.arrays.values()))
    code, tensors, dataset = (b"".join(p.buffers) for p in (*function.pickles, data.pickle))
    parcel = Parcel(
        function=code,
        tensors=tensors,
        dataset=dataset,
        tables=tables,
        is_batched=data.options.is_batched,
        required=data.unshared,
        precision=function.precision,
        dtypes=function.dtypes,
        autocast=function.autocast,
        master_device=function.device,
        master_process=own_process(),
    )
    return pickling.dumps(parcel).snapshot()
