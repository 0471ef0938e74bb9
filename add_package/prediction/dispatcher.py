"""The thread that gives workers the batches of one `predict`, and deals with their faults.

It runs apart from the reader, so the workers go on while the body of the user's loop does.
"""

import contextlib
import math
import queue
import statistics
import threading
import time
from collections import Counter
from functools import partial
from typing import Any

import numpy

from add_package.broker.lanes import PYTHON
from add_package.broker.submission import Completions, Reply, Submission
from add_package.broker.transport import Transport
from add_package.data.folders.sample_files import SampleTexts
from add_package.errors import Error, NoWorkers, RedisUnavailable, ShutDown, WorkerLost
from add_package.planning.profiler import WorkerProfile, profiler_of
from add_package.prediction.batch_board import BatchBoard, Done, Redo
from add_package.prediction.job_builder import JobBuilder
from add_package.prediction.messages import Declined
from add_package.prediction.sessions import History, Session
from add_package.prediction.worker_handle import PendingJob, WorkerHandle
from add_package.replication.dealing import fair_share
from add_package.replication.messages import CopyFailed
from add_package.replication.warning_log import WarningLog, listed
from add_package.wire import pickling

# How often the workers are looked at between two results. Their jobs leave some way ahead.
_TICK_SECONDS = 0.05
# How often in a call one worker may lose its copy. Each further try sends the weights again.
_MAX_DROPS = 3
# A batch is taken to last this long until anybody has finished one.
_UNKNOWN_PACE = 10.0
# A worker that is free, on the master's own host, has its copy within about this long.
_START_SECONDS = 2.0
# A host has the link to itself until it has the weights, or would have at this rate. It may be
# busy, so the others wait for at most so many seconds.
_WIFI_BYTES_PER_SECOND, _MAX_TURN_SECONDS = 1e7, 10.0


class Dispatcher:
    """Sets a copy up on each worker, and keeps each busy with the batches that suit it."""

    def __init__(
        self,
        transport: Transport,
        builder: JobBuilder,
        board: BatchBoard,
        history: History,
        warnings: WarningLog,
        length: int | None,
    ) -> None:
        self._transport, self._builder, self._board = transport, builder, board
        self._history, self._warnings, self._length = history, warnings, length
        self._profiler, self._completions = profiler_of(transport), Completions()
        # By worker id. Only this thread changes it, and the reader's calls hold the lock.
        self._handles: dict[str, WorkerHandle] = {}
        self._lock = threading.RLock()
        # The ids of workers, and the names of hosts.
        self._left_out: set[str] = set()
        self._drops: Counter[str] = Counter()
        self.batches_by_worker: Counter[str] = Counter()
        # Why the rest must be the plain loop, or the exception that has ended this thread.
        self.objection: str | None = None
        self.error: BaseException | None = None
        # Whether the reader is computing a batch, and so needs the master's own processor.
        self.is_master_busy = False
        self._is_prepared = False
        self._go, self._stop = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, session: Session, delay: float) -> None:
        """Begins after `delay` seconds, or at `hurry`, unless it is closed first."""
        arguments, self._started = (session, delay), time.monotonic()
        self._thread = threading.Thread(target=self._run, args=arguments, daemon=True)
        self._thread.name = "add_package predict"
        self._thread.start()

    def hurry(self) -> None:
        self._go.set()

    def close(self) -> None:
        """Cancels all jobs, and ends the thread."""
        self._stop.set()
        self._go.set()
        if self._thread and self._thread is not threading.current_thread():
            self.wake()
            self._thread.join()

    def wake(self) -> None:
        """Has the thread look at the board now."""
        self._completions.put(None)  # type: ignore[arg-type]

    def has_worker(self, *, here: bool) -> bool:
        """Says whether a worker is taking batches, on the master's own host or on any."""
        with self._lock:
            handles = (h for h in self._handles.values() if h.takes_batches)
            return any(not (here and handle.worker.is_remote) for handle in handles)

    @property
    def is_starting(self) -> bool:
        """Whether some worker is still getting its copy, or may be about to."""
        with self._lock:
            waits = any(not (h.is_ready or h.is_late) for h in self._handles.values())
            return (waits or not self._is_prepared) and not self._stop.is_set()

    @property
    def is_about_to_start(self) -> bool:
        """Whether a worker on this host will be ready before the master could finish a batch."""
        plain, waited = self._history.plain_seconds or 0, time.monotonic() - self._started
        with self._lock:
            is_coming = any(not (h.worker.is_remote or h.is_ready) for h in self._handles.values())
            return (is_coming or not self._is_prepared) and waited < min(plain, _START_SECONDS)

    def _run(self, session: Session, delay: float) -> None:
        try:
            self._go.wait(delay)
            if not self._stop.is_set():
                self._builder.prepare(session)
            while not (self._stop.is_set() or self.objection):
                with self._lock:
                    self._update_members()
                    self._is_prepared = True
                    self._deal()
                with contextlib.suppress(queue.Empty):
                    if completion := self._completions.get(timeout=_TICK_SECONDS):
                        with self._lock:
                            self._receive(*completion)
        except BaseException as error:
            self.error = error
        finally:
            self._stop.set()
            with self._lock:
                for handle in list(self._handles.values()):
                    self._drop(handle)
            if self._builder.files:
                self._builder.files.server.close()

    def _update_members(self) -> None:
        """Drops the workers that are gone, and gives a copy to each new one."""
        live = {worker.id: worker for worker in self._transport.workers if worker.ready}
        for handle in list(self._handles.values()):
            if handle.worker.id not in live:
                self._drop(handle)
        known = self._handles.keys() | self._left_out
        for worker in self._profiler.profiles() if live.keys() - known else ():
            is_out = {worker.id, worker.host} & known or self._drops[worker.name] >= _MAX_DROPS
            if is_out or worker.id not in live:
                continue
            if self._builder.has_bytecode and (python := live[worker.id].python) != PYTHON:
                self._left_out.add(worker.id)
                self._warnings.warn_of_other_python(worker.host, python)
                continue
            if self._must_queue(worker):
                continue
            handle = self._handles[worker.id] = WorkerHandle(
                worker, self._history.paces.get(worker.name)
            )
            layout = self._history.may_use_channels_last
            self._submit(handle, self._builder.setup_job(worker, self._start_bytes(worker), layout))

    def _must_queue(self, worker: WorkerProfile) -> bool:
        """Says whether another host is getting the weights, over the link that all share.

        One after another, the last has them no later, and the others can begin sooner.
        """
        size = 0 if self._builder.is_repeat else sum(b.size for b in self._builder.function.blobs)
        since = time.monotonic() - min(size / _WIFI_BYTES_PER_SECOND, _MAX_TURN_SECONDS)
        others = (h for h in self._handles.values() if h.worker.host != worker.host)
        return worker.is_remote and any(
            h.worker.is_remote and not h.is_ready and h.created_at > since for h in others
        )

    def _start_bytes(self, worker: WorkerProfile) -> float:
        """Returns what a worker's link carries in the time that the pass would take without it."""
        plain, workers = self._history.plain_seconds, self._profiler.profiles()
        if not (worker.is_remote and self._profiler.knows_link(worker) and plain and self._length):
            return math.inf
        return (
            0.5 * plain * self._length * worker.bytes_per_second / sum(w.is_remote for w in workers)
        )

    def _pace(self, handle: WorkerHandle) -> float:
        """Returns a worker's seconds per batch. One that is not measured is like the others."""
        known = [other.pace for other in self._handles.values() if other.pace]
        usual = statistics.median(known) if known else self._history.plain_seconds
        return handle.pace or usual or _UNKNOWN_PACE

    def _deal(self) -> None:
        """Gives a job to each worker that needs one. Others may have the batches of late ones."""
        board, handles = self._board, list(self._handles.values())
        processes = self._builder.data.options.num_workers
        for handle in handles:
            if handle.is_overdue(self._pace(handle)):
                for job in (job for job in handle.jobs if not job.is_late):
                    job.is_late = True
                    board.give_back(job.positions)
        for handle in sorted(handles, key=lambda h: h.busy_seconds(self._pace(h)) + self._pace(h)):
            # Two batches on one processor would only make both late.
            must_wait = self.is_master_busy and not (handle.worker.is_remote or processes)
            if must_wait or not handle.wants_job(self._pace(handle), processes > 0):
                continue
            count = handle.job_batches(processes, board.result_bytes)
            in_flight = sum(other.pending_batches for other in handles)
            offered = board.offer(2 * count * len(handles), in_flight)
            count = min(count, self._share(handle)) if offered else 0
            if positions := board.take(self._chosen(handle, offered, count)):
                batches = {position: board.indices[position] for position in positions}
                self._submit(handle, self._builder.batch_job(handle.worker, batches))

    def _share(self, handle: WorkerHandle) -> int:
        """Returns how many of the last batches a worker should do, for all to end together.

        Asking also advances the `Retrial` of an idle worker that seems too slow for any.
        """

        def load(h: WorkerHandle) -> tuple[float, float]:
            return (pace := self._pace(h)), h.busy_seconds(pace)

        others = (h for h in self._handles.values() if h.takes_batches and h is not handle)
        loads = list(map(load, others))
        if self.is_master_busy and (plain := self._history.plain_seconds):
            loads += [] if self.has_worker(here=True) else [(plain, plain / 2)]
        share = fair_share(self._board.batches_left(self._length), *load(handle), loads)
        retrial = self._history.retrials[handle.worker.name]
        return share if handle.jobs else retrial.revise(share, self._pace(handle))

    def _chosen(self, handle: WorkerHandle, offered: list[int], count: int) -> list[int]:
        """Returns the batches whose files suit a worker's host best, and of those the first."""
        worker, files = handle.worker, self._builder.files
        if count and offered and files and files.is_by_sample:
            batches = [numpy.atleast_1d(self._board.indices.get(p, 0)) for p in offered]
            if all(batch.dtype.kind in "iu" and len(batch) for batch in batches):
                sizes = numpy.array(list(map(len, batches)))
                ranks = files.rank(
                    worker.host if worker.is_remote else None, numpy.concatenate(batches)
                )
                means = numpy.add.reduceat(ranks, sizes.cumsum() - sizes, dtype=float) / sizes
                order = numpy.argsort(means.round(1), kind="stable")
                return sorted(offered[number] for number in order[:count])
        return offered[:count]

    def _submit(self, handle: WorkerHandle, job: PendingJob) -> None:
        handle.start(job)
        self._transport.submit(job.submission, self._completions)

    def _receive(self, submission: Submission, outcome: Reply | Error) -> None:
        jobs = ((h, job) for h in self._handles.values() for job in h.jobs)
        if not (found := next((pair for pair in jobs if pair[1].submission is submission), None)):
            return
        handle, job = found
        result = outcome if isinstance(outcome, Error) else outcome.result
        self._warnings.warn_of_incidents(handle.worker.name, getattr(result, "incidents", []))
        if isinstance(result, Declined):
            self._left_out.add(handle.worker.id)
            self._drop(handle)
        elif isinstance(result, Error | CopyFailed):
            self._handle_failure(handle, result)
        elif result.side_effects:
            self.objection = describe_side_effects(result.side_effects)
        elif job.positions:
            assert isinstance(outcome, Reply)
            self._take_results(handle, job, outcome)
        else:
            handle.finish(job)
            files, host = self._builder.files_for(handle.worker), handle.worker.host
            if files and result.held_files:
                others = (h for h in self._handles.values() if h.worker.host == host)
                files.note_held(host, result.held_files, (j.files for h in others for j in h.jobs))
            handle.is_ready = not any(not other.positions for other in handle.jobs)
            self._board.give_back([])  # It wakes the reader, who may leave the work to this worker.

    def _take_results(self, handle: WorkerHandle, job: PendingJob, reply: Reply) -> None:
        assert reply.payload
        try:
            results = pickling.loads(reply.payload)
        except Exception as error:
            self.objection = f"a result cannot be unpickled here ({error!r}). Return plain data"
            return
        handle.finish(job, reply, len(results))
        name, failure = handle.worker.name, reply.result.failure
        self.batches_by_worker[name] += len(results)
        if handle.pace:
            self._history.paces[name] = handle.pace
            self._history.retrials[name].note_work()
        if reply.result.has_drawn:
            self._warnings.warn_once("random", DRAWS_RANDOM_NUMBERS)
        for position, computed in zip(job.positions, results, strict=False):
            blame = partial(self._blame, handle, job, self._failure_to_load(computed.skipped))
            self._board.finish(position, Done(computed, len(reply.payload) // len(results), blame))
        if left := job.positions[len(results) :]:
            # Until the master has tried that batch, this worker would only fail on more.
            handle.is_on_hold = self._board.finish(
                left[0], Done(Redo(partial(self._blame, handle, job, failure)), 1)
            )
            self._board.give_back(left[1:])

    def _failure_to_load(self, skipped: list[Any]) -> CopyFailed | None:
        """Returns the failure that a skipped sample stands for, if its file is not shared."""
        data, samples = self._builder.data, [sample for sample in skipped if type(sample) is int]
        texts = SampleTexts(data.dataset).of(samples[0]) if samples else []
        files = data.unshared_among(texts)
        return next((CopyFailed("files", f"it cannot load {file}", file) for file in files), None)

    def _blame(self, handle: WorkerHandle, job: PendingJob, failure: CopyFailed | None) -> None:
        """Deals with a worker that has failed where the master has not. The reader calls it."""
        with self._lock:
            files = self._builder.files_for(handle.worker)
            if self._handles.get(handle.worker.id) is not handle:
                return
            handle.is_on_hold = False
            is_unshared = bool(
                failure and failure.file and not self._builder.data.is_shared(failure.file)
            )
            if files and job.files is not None and not is_unshared:
                files.was_wrong = True
                for other in self._handles.values():
                    if other.worker.is_remote:
                        other.is_ready = False
                        self._submit(other, self._builder.batch_job(other.worker, {}))
            else:
                skipped = "it cannot load a sample that this computer can"
                self._handle_failure(handle, failure or CopyFailed("error", skipped))

    def _handle_failure(self, handle: WorkerHandle, failure: Error | CopyFailed) -> None:
        worker = handle.worker
        self._drops[worker.name] += 1
        self._drop(handle)
        match failure:
            case NoWorkers() | RedisUnavailable():
                self.objection = str(failure)
            case ShutDown():
                raise failure
            case WorkerLost():
                self._history.may_use_channels_last = False  # Such a kernel may have crashed.
                self._warnings.warn_once(f"crash {worker.name}", str(failure))
            case Error():
                self._leave_out(worker.id, worker.name, str(failure).strip().splitlines()[-1])
            case CopyFailed(cause="files", text=text, file=file):
                advice = f" {self._builder.data.advice_on_missing(file)}" if file else ""
                self._leave_out(worker.host, worker.host, f"{text}.{advice}")
            case CopyFailed(cause="layout") if self._drops[worker.name] == 1:
                self._history.may_use_channels_last = False
            case CopyFailed(cause="error" | "layout", text=text):
                self._leave_out(worker.id, worker.name, f"{text}. `add-package logs` has more.")

    def _leave_out(self, key: str, name: str, why: str) -> None:
        self._left_out.add(key)
        self._warnings.warn_of_leaving_out(name, why)

    def _drop(self, handle: WorkerHandle) -> None:
        """Cancels a worker's jobs, and lets others have their batches."""
        del self._handles[handle.worker.id]
        if handle.jobs:
            self._transport.cancel(job.submission for job in handle.jobs)
        self._board.give_back([p for job in handle.jobs if not job.is_late for p in job.positions])


DRAWS_RANDOM_NUMBERS = (
    "The function or the data set draws random numbers, and each worker draws its own. So the "
    "results are not those of the plain loop with your seed."
)


def describe_side_effects(objects: list[str]) -> str:
    """Returns why a function that changes these objects is not spread."""
    return (
        f"the function changes {listed(objects)}, which each worker would do to its own copy. "
        "Return the values instead, and put the model in eval mode. If that is only a cache, call "
        "the function once beforehand"
    )
