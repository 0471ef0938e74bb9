"""Loads batches whose indices are given ahead of time, in this process or in several others.

One thread may call `begin` and `request` while another takes batches.
"""

import contextlib
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from add_package.data import messages, rng
from add_package.data.loader_handle import Exchange, LoaderHandle, Patience
from add_package.data.messages import LoadBatch, LoadError, Setup, StartEpoch
from add_package.data.source import Available, DatasetCopy, Source
from add_package.data.tables import NotArrived, Tables
from add_package.errors import Error
from add_package.wire import pickling

# How many processes may die or hang on one batch. Each gets this many times the last one's time,
# so that a sample which is merely slow gets through.
_ATTEMPTS, _PATIENCE_GROWTH = 3, 3
# A process is checked this often while it is waited for, and a shorter wait costs no check.
_TICK_SECONDS = 0.25

# Returns a context that encloses a long wait, so that the supervisor does not blame the worker.
Waiting = Callable[[], AbstractContextManager[Any]]


class LoadingFailed(Error):
    """A loader process raised, or one after another died on the same batch."""

    def __init__(self, text: str, file: str = "") -> None:
        """`file` is the one that was not found, if that was the error."""
        super().__init__(text)
        self.file = file


@dataclass(eq=False)
class _LoaderEpoch:
    """What a process needs to begin an epoch."""

    source: Source
    tables: Tables
    setup: Setup
    # How often each process, or its replacement, has been started with it.
    starts: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False)
class _Request:
    """One batch, from its `request` until it is taken."""

    epoch: _LoaderEpoch
    # The id of the process that loads it.
    process: int
    # None asks only that the process be started.
    load: LoadBatch | None
    exchange: Exchange | None = None
    failures: int = 0


@dataclass
class _LoaderSlot:
    """The process that has one id, and what it was last started with."""

    handle: LoaderHandle
    epoch: _LoaderEpoch | None = None
    # Whether it has served an earlier epoch, and has loaded nothing in this one yet.
    may_be_stale: bool = False


class Batches:
    """The batches of one `request`. They end early where one needs rows that have not arrived."""

    def __init__(self, take: Callable[[Any], Any], items: list[Any]) -> None:
        """`take` returns the batch for one of the `items`."""
        self._take, self._items = take, items

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(NotArrived):
            for item in self._items:
                yield self._take(item)

    def wait_for_start(self) -> None:
        """Waits until the loader's processes, if it has any, have begun the epoch."""

    def cancel(self) -> None:
        """Drops the batches that have not been taken."""

    def was_interrupted(self) -> bool:
        """Says whether a process had to be replaced for one of the batches."""
        return False


class _ProcessBatches(Batches):
    """The batches of a `ProcessLoader`. The first of an epoch also hold its processes' `starts`."""

    def __init__(self, loader: "ProcessLoader", starts: list[_Request], loads: list[_Request]):
        super().__init__(lambda request: pickling.loads(loader._take(request)), loads)
        self._loader, self._starts, self._requests = loader, starts, starts + loads

    def wait_for_start(self) -> None:
        while self._starts:
            with contextlib.suppress(NotArrived):
                self._loader._take(self._starts.pop(0))

    def cancel(self) -> None:
        self._loader._cancel(self._requests)

    def was_interrupted(self) -> bool:
        return any(request.failures for request in self._items)


class InProcessLoader:
    """Loads each batch in the thread that takes it, as a DataLoader with `num_workers=0` does."""

    def __init__(self) -> None:
        self._copy: DatasetCopy | None = None
        self._in_use: DatasetCopy | None = None

    @property
    def has_lent_tables(self) -> bool:
        """Says whether the user's code could have written to the tables since `begin`."""
        return bool(self._copy and self._copy.has_lent_tables)

    def begin(self, source: Source, tables: Tables) -> None:
        """Begins an epoch: later requests are loaded from a new copy of this data set."""
        self._copy = DatasetCopy(source, lambda is_complete: tables.memory)

    def request(self, batches: Iterable[Any], available: Available) -> Batches:
        """Returns the batches with these indices, which are loaded as they are taken."""
        assert self._copy
        copy = self._copy
        return Batches(lambda indices: self._use(copy).load(indices, available), list(batches))

    def _use(self, copy: DatasetCopy) -> DatasetCopy:
        """Closes the copy of the epoch before, at the first batch of the next."""
        if copy is not self._in_use:
            self.close_files()
            self._in_use = copy
        return copy

    def close_files(self) -> None:
        """Frees the copy of the data set. The next batch makes a new one."""
        if self._in_use:
            self._in_use.close()


class ProcessLoader:
    """Loads batches in `num_workers` processes, which it keeps from one epoch to the next.

    As in PyTorch, the processes take turns, and each is at most `prefetch_factor` batches ahead.
    One that dies or hangs is replaced, its batches are loaded again, and `take_incidents` names it.
    """

    def __init__(self, folder: Path, waiting: Waiting = contextlib.nullcontext) -> None:
        """`folder` is a private one for large batches. `waiting` encloses each long wait."""
        self._folder, self._waiting = folder, waiting
        self._changed = threading.Condition()
        self._slots: dict[int, _LoaderSlot] = {}
        self._epoch: _LoaderEpoch | None = None
        # The requests, in order, until they are taken: those that a process has, and the rest.
        self._sent: deque[_Request] = deque()
        self._queued: deque[_Request] = deque()
        self._starting: list[_Request] = []
        self._next_process, self._is_closed = 0, False
        self._incidents: list[str] = []
        self._longest_silence = 0.0

    def begin(self, source: Source, tables: Tables, setup: Setup, patience: Patience) -> None:
        """Begins an epoch: later requests are loaded from new copies of this data set."""
        with self._changed:
            self._epoch = _LoaderEpoch(source, tables, setup)
            self._patience, self._next_process = patience, 0
            count = source.options.num_workers
            self._starting = [_Request(self._epoch, process, None) for process in range(count)]

    def request(self, batches: Iterable[Any], available: Available) -> Batches:
        """Begins to load the batches with these indices, behind those of earlier requests."""
        with self._changed:
            epoch, requests = self._epoch, list[_Request]()
            assert epoch
            for indices in batches:
                load = LoadBatch(b"".join(pickling.dumps(indices).buffers), available)
                requests.append(_Request(epoch, self._next_process, load))
                self._next_process = (self._next_process + 1) % epoch.source.options.num_workers
            starts, self._starting = self._starting, []
            self._queued += starts + requests
            self._dispatch()
        return _ProcessBatches(self, starts, requests)

    def take_incidents(self) -> list[str]:
        """Returns a sentence for each process that was replaced since the last call."""
        with self._changed:
            incidents, self._incidents = self._incidents, []
        return incidents

    def close(self) -> None:
        """Kills the processes and removes the folder. A thread that waits gets `LoadingFailed`."""
        with self._changed:
            self._is_closed, self._epoch = True, None
            self._queued.clear()
            self._sent.clear()
            while self._slots:
                self._slots.popitem()[1].handle.kill()
            self._changed.notify_all()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _cancel(self, requests: list[_Request]) -> None:
        with self._changed:
            self._queued = deque(r for r in self._queued if r not in requests)
            self._sent = deque(r for r in self._sent if r not in requests)
            self._dispatch()

    def _dispatch(self) -> None:
        """Sends queued requests to their processes, as far as `prefetch_factor` allows."""
        while self._queued and not self._is_closed:
            options = self._queued[0].epoch.source.options
            ahead = sum(request.load is not None for request in self._sent)
            if ahead >= options.prefetch_factor * options.num_workers:
                return
            self._send(self._queued[0])
            self._sent.append(self._queued.popleft())

    def _send(self, request: _Request) -> None:
        """Sends a request. It first starts the process, or its epoch, if that is needed."""
        if request.process not in self._slots:
            self._slots[request.process] = _LoaderSlot(LoaderHandle(self._changed))
        slot, epoch = self._slots[request.process], request.epoch
        if slot.epoch is not epoch:
            slot.epoch, slot.may_be_stale = epoch, slot.epoch is not None
            request.exchange = Exchange(self._start_message(epoch, request.process))
            slot.handle.send(request.exchange)
        if request.load:
            request.exchange = Exchange(request.load)
            slot.handle.send(request.exchange)

    def _start_message(self, epoch: _LoaderEpoch, process: int) -> StartEpoch:
        """Gives a process a base seed plus its id, as PyTorch does. A replacement's base is new."""
        earlier = epoch.starts.get(process, 0)
        epoch.starts[process] = earlier + 1
        seed = rng.derive_seed(epoch.source.seed, -2, earlier) + process
        source, tables = epoch.source._replace(seed=seed), epoch.tables
        return StartEpoch(source, epoch.setup, process, tables.path, tables.arrived, self._folder)

    def _take(self, request: _Request) -> Any:
        """Waits for a request's answer, and returns its pickled batch."""
        with self._changed:
            answer = self._wait(request)
            while isinstance(answer, LoadError) and self._slots[request.process].may_be_stale:
                # An earlier epoch may have left something behind in a library. A new process, as
                # PyTorch would have used, shows whether the error is real.
                self._replace(request)
                answer = self._wait(request)
            if request.load:
                self._slots[request.process].may_be_stale = False
            self._sent.remove(request)
            self._dispatch()
        if isinstance(answer, LoadError):
            text = f"{answer.text} (in loader process {request.process})"
            raise LoadingFailed(text, answer.file)
        if answer == messages.NOT_ARRIVED:
            raise NotArrived
        return answer.batch

    def _wait(self, request: _Request) -> Any:
        def is_over() -> bool:
            return self._is_closed or bool(request.exchange and request.exchange.answer)

        if not is_over():
            self._slots[request.process].handle.begin_wait()
        if not self._changed.wait_for(is_over, _TICK_SECONDS):
            with self._waiting():
                while not is_over():
                    self._check_health(request)
                    self._changed.wait_for(is_over, _TICK_SECONDS)
        if self._is_closed:
            raise LoadingFailed("the loader was closed")
        assert request.exchange
        return request.exchange.answer

    def _check_health(self, request: _Request) -> None:
        """Replaces the request's process if it has died or hangs, and gives up after several."""
        handle = self._slots[request.process].handle
        self._longest_silence = max(self._longest_silence, handle.longest_silence)
        growth, least = _PATIENCE_GROWTH**request.failures, _PATIENCE_GROWTH * self._longest_silence
        patience = Patience(*(max(seconds * growth, least) for seconds in self._patience))
        if not (cause := handle.check_health(request.epoch.source.options.timeout, patience)):
            return
        incident = f"loader process {request.process} (pid {handle.pid}) {cause}"
        request.failures += 1
        if request.failures == _ATTEMPTS:
            raise LoadingFailed(f"{incident}. {_ATTEMPTS} processes have failed on that batch")
        self._incidents.append(incident)
        self._replace(request)

    def _replace(self, failed: _Request) -> None:
        """Gives a new process all that the old one was sent, and that has not been taken."""
        self._slots.pop(failed.process).handle.kill()
        for request in self._sent:
            if request.process == failed.process:
                self._send(request)
