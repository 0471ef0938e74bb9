"""A worker's job loop: the next jobs are fetched, and the last results sent, while one computes.

fetching thread   claim -> download -> to the device
main thread                              -> compute
sending thread                                 -> from the device -> upload -> commit
"""

import logging
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from add_package.broker.connection import CommandRefused
from add_package.broker.worker_queue import Claim, ClaimLost, WorkerQueue
from add_package.errors import Malformed, RedisUnavailable
from add_package.worker.handler import TASK, Compute, Finish, Prepare, Sweepable
from add_package.worker.prefetch import PrefetchPolicy
from add_package.worker.status_page import StatusPage

log = logging.getLogger(__name__)
_T = TypeVar("_T")

_SWEEP_SECONDS = 0.5
# A Redis that restarts is back sooner, and is not worth a line in the log.
_QUIET_SECONDS = 10.0
_RETURNED = {"type": "returned"}


class _Fetched(NamedTuple):
    claim: Claim
    compute: Compute
    # The first two of its `Times`.
    times: tuple[float, float]
    # Its share of the claim's round trip, in seconds.
    trip: float
    # When the claim began, if this was its first job.
    claiming: float | None


class _Computed(NamedTuple):
    finish: Finish
    # The first four of its `Times`.
    times: tuple[float, ...]
    claiming: float | None


# What makes a result, or else a message that is ready.
_Outcome = _Computed | dict[str, Any]


class JobLoop:
    def __init__(
        self,
        connect: Callable[[], WorkerQueue],
        handlers: dict[str, Prepare],
        caches: Sequence[Sweepable],
        status_page: StatusPage,
        check_health: Callable[[], None],
    ) -> None:
        """`check_health` raises if a job has left the process unusable."""
        self._handlers, self._caches, self._status_page = handlers, caches, status_page
        self._check_health = check_health
        self._inward, self._outward = connect(), connect()
        _check_server(self._inward)
        self._pace = PrefetchPolicy()
        self._next_sweep = self._send_seconds = 0.0
        self._waits_for_bell = False
        # The start and end of the latest commit, until a result has told them.
        self._untold_commit: tuple[float, float] | None = None

        lock = threading.Lock()
        self._may_fetch, self._may_compute, self._may_send = (
            threading.Condition(lock) for _ in range(3)
        )
        self._ready: deque[_Fetched] = deque()
        # More is claimed once no more than this many are ready. -1: once the worker is idle.
        self._low_water = 0
        self._running: Claim | None = None
        self._started = 0.0
        # Until they are committed.
        self._outgoing: list[tuple[Claim, _Outcome]] = []

    def run(self, on_failure: Callable[[BaseException], None]) -> NoReturn:
        def guarded(work: Callable[[], None]) -> None:
            try:
                _forever(work)
            except BaseException as error:
                on_failure(error)

        for work in (self._fetch_some, self._send_some):
            threading.Thread(target=guarded, args=[work], daemon=True).start()
        _forever(self._compute_one)

    @property
    def _is_idle(self) -> bool:
        return not (self._running or self._ready)

    def _fetch_some(self) -> None:
        self._wait_for_room()
        _patiently(self._sweep)
        # Set before looking, so that a job that ends in between rings the bell.
        self._waits_for_bell = not (idle := self._is_idle)
        started = time.perf_counter()
        claims, more = _patiently(partial(self._inward.claim, self._pace.wishes(idle=idle)))
        if not claims:
            self._low_water = 0
            if not self._ready:
                _patiently(self._inward.wait_for_bell)
            return
        self._waits_for_bell = False
        # The last of some quick tasks: asking again before it is done would only delay its result.
        is_last = claims[0].kind == TASK and not more
        self._low_water = -1 if is_last else len(claims) // 2
        trip = (time.perf_counter() - started) / len(claims)
        claiming: float | None = started
        for claim in claims:
            started = time.perf_counter()
            if compute := self._prepare(claim):
                times = started, time.perf_counter()
                with self._may_compute:
                    self._ready.append(_Fetched(claim, compute, times, trip, claiming))
                    self._may_compute.notify()
                claiming = None

    def _prepare(self, claim: Claim) -> Compute | None:
        self._status_page.set_claim("fetching", claim)
        try:
            if claim.kind not in self._handlers:
                raise Malformed(f"this worker knows no job of the kind {claim.kind!r}")
            return self._handlers[claim.kind](claim, partial(self._inward.fetch, claim))
        except CommandRefused:
            message = _failure()
        except (ClaimLost, RedisUnavailable):
            message = _RETURNED
        except Exception:
            message = _failure()
        finally:
            self._status_page.set_claim("fetching", None)
        with self._may_send:
            self._send(claim, message)
        return None

    def _has_room(self) -> bool:
        last = self._ready[-1].claim if self._ready else self._running
        return not last or (len(self._ready) <= self._low_water and self._pace.batch(last) > 0)

    def _wait_for_room(self) -> None:
        """Meanwhile, it gives back what waits behind a task that takes too long."""
        with self._may_fetch:
            while True:
                current = self._running or (self._ready[0].claim if self._ready else None)
                patience = current and self._pace.patience(current)
                if self._running and patience and time.perf_counter() - self._started > patience:
                    self._give_back()
                    self._may_fetch.wait()
                elif self._has_room():
                    return
                else:
                    self._may_fetch.wait(patience or _SWEEP_SECONDS)

    def _give_back(self) -> None:
        self._low_water = -1
        while self._ready:
            self._send(self._ready.pop().claim, _RETURNED)

    def _sweep(self) -> None:
        if time.monotonic() >= self._next_sweep:
            for cache in self._caches:
                cache.sweep(self._inward.live_digests)
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS

    def _may_start(self) -> bool:
        """A task may hold the GIL, so results leave first unless it is known to be harmless."""
        return bool(self._ready) and len(self._outgoing) <= 2 * self._pace.batch(
            self._ready[0].claim
        )

    def _compute_one(self) -> None:
        with self._may_compute:
            self._may_compute.wait_for(self._may_start)
            claim, compute, (fetching, fetched), trip, claiming = self._ready.popleft()
            self._running, self._started = claim, time.perf_counter()
            if len(self._ready) == self._low_water:
                self._may_fetch.notify()
        self._status_page.set_claim("running", claim)
        outcome: _Outcome
        try:
            outcome = _Computed(
                compute(), (fetching, fetched, self._started, time.perf_counter()), claiming
            )
        except Exception:
            outcome = _failure()
        del compute  # With it go the job's inputs.
        self._status_page.set_claim("running", None)
        self._status_page.count_job()
        seconds = time.perf_counter() - self._started
        was_late = seconds > (self._pace.patience(claim) or seconds)
        self._pace.note(claim, seconds, trip + fetched - fetching + self._send_seconds)
        with self._may_send:
            self._running = None
            self._send(claim, outcome)
            if was_late:
                self._give_back()  # If it held the GIL, the supervisor has taken them away.
            if not self._ready:
                self._may_fetch.notify()
        if claim.kind == TASK or isinstance(outcome, dict):
            self._end_if_unhealthy()

    def _end_if_unhealthy(self) -> None:
        try:
            self._check_health()
        except Exception:
            with self._may_compute:
                self._may_compute.wait_for(lambda: not self._outgoing)
            raise

    def _send(self, claim: Claim, outcome: _Outcome) -> None:
        self._outgoing.append((claim, outcome))
        self._may_send.notify()

    def _send_some(self) -> None:
        with self._may_send:
            self._may_send.wait_for(lambda: self._outgoing)
            batch = list(self._outgoing)
        started = time.perf_counter()
        if self._waits_for_bell and self._is_idle:
            self._waits_for_bell = False
            _patiently(self._outward.ring_own_bell)  # Now idle, it may take what it left before.
        messages: list[tuple[Claim, dict[str, Any]]] = []
        for claim, outcome in batch:
            message = outcome if isinstance(outcome, dict) else self._upload(claim, outcome)
            messages.append((claim, message))
            if "parts" in message:  # A batch has one token, and the master files parts by that.
                break
        committing = time.perf_counter()
        _patiently(partial(self._outward.commit, messages))
        committed = time.perf_counter()
        self._untold_commit = committing, committed
        self._send_seconds = (committed - started) / len(messages)
        with self._may_compute:
            del self._outgoing[: len(messages)]
            self._may_compute.notify()

    def _upload(self, claim: Claim, computed: _Computed) -> dict[str, Any]:
        started = time.perf_counter()
        try:
            body, payload = computed.finish()
            named = _patiently(partial(self._outward.stream, claim, payload)) if payload else {}
        except ClaimLost:
            return _RETURNED
        except Exception:
            return _failure()
        body = {**body, "times": (*computed.times, started, time.perf_counter())}
        if computed.claiming is not None:
            body["claiming"] = computed.claiming
        if self._untold_commit:
            body["last_commit"], self._untold_commit = self._untold_commit, None
        return {"type": "done", "body": body, **named}


def _failure() -> dict[str, Any]:
    """As text, so that the traceback's frames and their tensors are freed."""
    return {"type": "failed", "traceback": traceback.format_exc()[-20_000:]}


def _forever(work: Callable[[], None]) -> NoReturn:
    while True:
        work()


def _check_server(queue: WorkerQueue) -> None:
    """Keeps a worker that Redis would refuse from starting. Its supervisor tells the masters."""
    try:
        queue.check_commands()
    except CommandRefused:
        raise
    except RedisUnavailable as error:
        log.debug("%s", error)  # The loop waits for it.


def _patiently(action: Callable[[], _T]) -> _T:
    """Tries until Redis is back, unless it refuses the command for good.

    It is the supervisor that decides when to give up.
    """
    pause, warn_at = 0.05, time.monotonic() + _QUIET_SECONDS
    while True:
        try:
            return action()
        except CommandRefused:
            raise
        except RedisUnavailable as error:
            if time.monotonic() > warn_at:
                log.warning("%s Trying again.", error)
                warn_at = math.inf
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
