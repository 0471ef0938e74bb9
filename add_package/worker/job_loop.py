"""A worker's job loop: the next jobs are fetched, and the last results sent, while one computes.

fetching thread   claim -> Handler.prepare
main thread                                -> Handler.compute
sending thread                                                -> Handler.encode -> commit

Two more threads prepare and send those jobs whose large transfers must not hold up the others.
"""

import contextlib
import logging
import math
import operator
import os
import queue
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple, NoReturn

from add_package.broker.connection import CommandRefused
from add_package.broker.messages import Failed, Job, Outcome, Returned
from add_package.broker.worker_queue import Claim, ClaimLost, WorkerQueue
from add_package.errors import RedisUnavailable
from add_package.storage.host_cache import HostCache
from add_package.wire.packing import unpack
from add_package.worker.claim_inputs import ClaimInputs
from add_package.worker.devices import Device
from add_package.worker.handler import Handler
from add_package.worker.memory_share import CHECK_SECONDS, MemoryShare
from add_package.worker.prefetch import PrefetchPolicy
from add_package.worker.result_sender import Computed, ResultSender, failure, until_redis_answers
from add_package.worker.status_page import StatusPage

log = logging.getLogger(__name__)

# A sweep costs a round trip for each master. This is often enough to free memory between calls.
_SWEEP_SECONDS = 0.5
# While so many tasks are ready, which only quick ones are, a result waits this long for theirs.
_QUICK_TASKS, _GATHERING_SECONDS = 16, 0.002

_Transfers = queue.SimpleQueue[Callable[[], object]]


class _Fetched(NamedTuple):
    claim: Claim
    job: Job
    prepared: Any
    # The first two of its `Times`, and its `claiming`.
    fetching: float
    fetched: float
    claiming: float | None


class JobLoop:
    """Runs the jobs of one worker, each by the handler for its kind."""

    def __init__(
        self,
        new_queue: Callable[[], WorkerQueue],
        handlers: Sequence[Handler[Any, Any]],
        device: Device,
        memory: MemoryShare,
        host_cache: HostCache,
        status_page: StatusPage,
    ) -> None:
        """`new_queue` makes the queue of one thread."""
        self._inward, self._handlers = new_queue(), handlers
        self._sender, self._aside_sender = (ResultSender(new_queue(), host_cache) for _ in range(2))
        self._aside_inward = new_queue()
        # The transfers that other jobs need not wait for, in each direction.
        self._aside_fetches, self._aside_sends = _Transfers(), _Transfers()
        self._device, self._host_cache, self._status_page = device, host_cache, status_page
        self._memory = memory
        self._handler_of = {kind: handler for handler in handlers for kind in handler.job_types}
        self._any_job = reduce(operator.or_, self._handler_of)
        self._prefetch = PrefetchPolicy()
        self._next_sweep = 0.0
        self._waits_for_work = False

        lock = threading.Lock()
        self._may_fetch, self._may_compute, self._may_send = (
            threading.Condition(lock) for _ in range(3)
        )
        self._ready: deque[_Fetched] = deque()
        # More is claimed once no more than this many are ready. -1 means once the worker is idle.
        self._low_water = 0
        self._running: Claim | None = None
        self._started = 0.0
        # Outcomes stay here until they are committed.
        self._outgoing: list[tuple[Claim, Computed | Outcome]] = []
        try:
            self._inward.connection.check_commands()
        except CommandRefused:
            raise  # The worker does not start, and its supervisor tells the masters why.
        except RedisUnavailable as error:
            log.debug("%s", error)  # The loop waits for it.

    def run(self) -> NoReturn:
        """Runs jobs until the process ends, which it does if one of its threads fails."""
        aside = (partial(_do_next, own) for own in (self._aside_fetches, self._aside_sends))
        for work in (self._fetch_some, self._send_some, *aside):
            threading.Thread(target=_repeat_or_exit, args=[work], daemon=True).start()
        _repeat_or_exit(self._compute_one)

    @property
    def _is_idle(self) -> bool:
        return not (self._running or self._ready)

    def _fetch_some(self) -> None:
        """Claims a batch of jobs once there is room for it, and prepares each."""
        self._wait_for_room()
        until_redis_answers(self._sweep)
        # This is set before looking, so that a job that ends in between wakes this thread.
        self._waits_for_work = not (idle := self._is_idle)
        started, request = time.perf_counter(), self._prefetch.request(idle=idle)
        claims, more = until_redis_answers(partial(self._inward.claim, request))
        if idle:  # A running task would lengthen it, by holding the GIL.
            self._prefetch.note_claim(time.perf_counter() - started)
            self._sender.round_trip = self._prefetch.round_trip
        if not claims:
            self._low_water = 0
            if not self._ready:
                until_redis_answers(self._inward.wait_for_work)
            return
        self._waits_for_work = False
        # After the last of some quick tasks, asking again would only delay their results.
        is_last = claims[0].is_task and not (more or self._prefetch.is_far)
        wanted = self._prefetch.batch_size(claims[0]) if self._prefetch.is_far else len(claims)
        self._low_water = -1 if is_last else wanted // 2
        claiming: float | None = started
        for claim in claims:
            self._inward.follow(claim, self._take_follow_up)
            self._status_page.set_claim("fetching", claim)
            if self._prepare(claim, self._inward, claiming):
                claiming = None
        self._status_page.set_claim("fetching", None)

    def _take_follow_up(self, claim: Claim) -> None:
        """Prepares a follow-up. Behind a task it goes back, so that an idle worker may steal it."""
        with self._may_send:
            held = [self._running, *(fetched.claim for fetched in self._ready)]
            if any(other and other.is_task for other in held):
                self._send(claim, Returned())
                return
        self._prepare(claim, self._inward, None)  # It never uses that queue's connection.

    def _prepare(self, claim: Claim, source: WorkerQueue, claiming: float | None) -> bool:
        """Makes a job ready and returns True, unless it sets it aside or ends its claim."""
        started = time.perf_counter()
        try:
            job = unpack(claim.record.job, self._any_job)
            if job.fetches_aside and source is self._inward:
                self._aside_fetches.put(partial(self._prepare, claim, self._aside_inward, None))
                return False
            inputs = ClaimInputs(claim, source, self._host_cache)
            self._device.limit_memory()  # A master makes room just before it sends a job.
            prepared = self._handler_of[type(job)].prepare(job, inputs)
        except Exception as error:
            is_lost = isinstance(error, ClaimLost | RedisUnavailable)
            outcome = Returned() if is_lost and not isinstance(error, CommandRefused) else failure()
            with self._may_send:
                self._send(claim, outcome)
            return False
        fetched = _Fetched(claim, job, prepared, started, time.perf_counter(), claiming)
        with self._may_compute:
            self._ready.append(fetched)
            self._may_compute.notify()
        return True

    def _has_room(self) -> bool:
        last = self._ready[-1].claim if self._ready else self._running
        is_low = len(self._ready) <= self._low_water
        return not last or (is_low and self._prefetch.batch_size(last) > 0)

    def _wait_for_room(self) -> None:
        """Waits until more may be claimed. It gives back what waits behind a task that is late."""
        with self._may_fetch:
            while True:
                current = self._running or (self._ready[0].claim if self._ready else None)
                limit = current and self._prefetch.late_after(current)
                if self._running and limit and time.perf_counter() - self._started > limit:
                    self._give_back()
                    self._may_fetch.wait()
                elif self._has_room():
                    return
                else:
                    self._may_fetch.wait(limit or _SWEEP_SECONDS)

    def _give_back(self) -> None:
        self._low_water = -1
        while self._ready:
            self._send(self._ready.pop().claim, Returned())

    def _sweep(self) -> None:
        if time.monotonic() >= self._next_sweep:
            for handler in self._handlers:
                handler.sweep(self._inward.live_digests)
            self._host_cache.sweep(self._inward.live_digests)
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS

    def _may_start(self) -> bool:
        """A task may hold the GIL, so results leave first unless it is known to be harmless."""
        if not self._ready:
            return False
        return len(self._outgoing) <= 2 * self._prefetch.batch_size(self._ready[0].claim)

    def _wait_for_job(self) -> None:
        """Waits until a job is ready, and meanwhile looks after the memory."""
        while not self._ready:
            with self._may_compute:
                if self._may_compute.wait_for(lambda: self._ready, CHECK_SECONDS):
                    break
            self._memory.rest()
        self._memory.check()

    def _compute_one(self) -> None:
        """Computes the next job that is ready, and hands its outcome to the sending thread."""
        self._wait_for_job()
        with self._may_compute:
            self._may_compute.wait_for(self._may_start)
            claim, job, prepared, fetching, fetched, claiming = self._ready.popleft()
            self._running, self._started = claim, time.perf_counter()
            if len(self._ready) == self._low_water:
                self._may_fetch.notify()
        self._status_page.set_claim("running", claim)
        handler = self._handler_of[type(job)]
        outcome: Computed | Outcome
        try:
            output = self._sender.frozen(claim, handler.compute(job, prepared))
            times = fetching, fetched, self._started, time.perf_counter()
            outcome = Computed(handler, output, times, claiming)
        except Exception:
            outcome = failure()
        del prepared  # The job's inputs go with it.
        if not (self._ready or isinstance(outcome, Failed)):
            with contextlib.suppress(RuntimeError):  # `_check_device` deals with a spoilt GPU.
                self._device.leave_room()
        self._status_page.set_claim("running", None)
        self._status_page.count_job()
        seconds = time.perf_counter() - self._started
        was_late = seconds > (self._prefetch.late_after(claim) or seconds)
        transfer = fetched - fetching + self._sender.upload_seconds
        self._prefetch.note(claim, seconds, transfer)
        if not claim.is_task:
            self._prefetch.note_tile(seconds if job.may_be_batched else math.inf)
        with self._may_send:
            self._running = None
            if job.sends_aside:
                self._aside_sends.put(partial(self._aside_sender.send, [(claim, outcome)]))
            else:
                self._send(claim, outcome)
            if was_late:
                self._give_back()  # If it held the GIL, the supervisor has taken them away.
            if not self._ready:
                self._may_fetch.notify()
        if claim.is_task or isinstance(outcome, Failed):
            self._check_device()

    def _check_device(self) -> None:
        """Raises, once all outcomes are sent, if a failed CUDA assertion has spoilt the process."""
        try:
            self._device.synchronize()
        except Exception:
            with self._may_compute:
                self._may_compute.wait_for(lambda: not self._outgoing)
            raise

    def _send(self, claim: Claim, outcome: Computed | Outcome) -> None:
        self._outgoing.append((claim, outcome))
        self._may_send.notify()

    def _send_some(self) -> None:
        """Uploads the results that wait, and commits them together."""
        with self._may_send:
            self._may_send.wait_for(lambda: self._outgoing)
            are_more_coming = len(self._ready) >= _QUICK_TASKS
        if are_more_coming:
            time.sleep(_GATHERING_SECONDS)
        with self._may_send:
            batch = list(self._outgoing)
        if self._waits_for_work and self._is_idle:
            self._waits_for_work = False
            until_redis_answers(
                self._sender.queue.wake
            )  # Now idle, it may take what it left before.
        self._sender.send(batch)
        with self._may_compute:
            del self._outgoing[: len(batch)]
            self._may_compute.notify()


def _do_next(transfers: _Transfers) -> None:
    transfers.get()()


def _repeat_or_exit(work: Callable[[], None]) -> NoReturn:
    try:
        while True:
            work()
    except BaseException:
        with contextlib.suppress(Exception):
            traceback.print_exc()
    os._exit(1)
