"""A worker's job loop: the next job is fetched, and the last result sent, while one computes.

fetching thread   claim -> download -> to the device
main thread                              -> compute
sending thread                                 -> from the device -> upload -> commit
"""

import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from add_package.broker.worker_queue import Claim, ClaimLost, WorkerQueue
from add_package.errors import Malformed, RedisUnavailable
from add_package.worker.cache import Cache
from add_package.worker.kits import Fetch
from add_package.worker.pulse import Pulse
from add_package.worker.tiles import Compute, Finish

log = logging.getLogger(__name__)
_T = TypeVar("_T")

_SWEEP_SECONDS = 0.5
# A fetched job that has waited this long for its turn goes back if another worker is idle.
_PATIENCE_SECONDS = 1.0


class JobLoop:
    def __init__(
        self,
        connect: Callable[[], WorkerQueue],
        handlers: dict[str, Callable[[Claim, Fetch], Compute]],
        caches: list[Cache],
        pulse: Pulse,
        check_health: Callable[[], None],
    ) -> None:
        """`check_health` raises if a job's error has left the process unusable."""
        self._handlers, self._caches, self._pulse = handlers, caches, pulse
        self._check_health = check_health
        self._inward, self._outward = connect(), connect()
        self._changed = threading.Condition()
        self._next: tuple[Claim, Compute] | None = None
        self._computing = False
        self._waits_for_bell = False
        self._next_sweep = 0.0
        self._outgoing: queue.Queue[tuple[Claim, Finish]] = queue.Queue(maxsize=2)

    def run(self) -> NoReturn:
        for work in (self._fetch_one, self._send_one):
            threading.Thread(target=_forever, args=[work], daemon=True).start()
        _forever(self._compute_one)

    def _fetch_one(self) -> None:
        _patiently(self._sweep)
        # Set before looking, so that a job that ends in between rings the bell.
        self._waits_for_bell = True
        claim = _patiently(lambda: self._inward.claim(idle=not self._computing))
        if claim is None:
            _patiently(self._inward.wait_for_bell)
            return
        self._waits_for_bell = False
        self._pulse.set_claim("fetching", claim)
        try:
            if claim.kind not in self._handlers:
                raise Malformed(f"this worker knows no job of the kind {claim.kind!r}")
            compute = self._handlers[claim.kind](claim, partial(self._inward.fetch, claim))
        except (ClaimLost, RedisUnavailable):
            _patiently(partial(self._inward.give_back, claim))
            return
        except Exception:
            _patiently(partial(self._inward.fail, claim, traceback.format_exc()))
            return
        finally:
            self._pulse.set_claim("fetching", None)
        self._hand_over(claim, compute)

    def _hand_over(self, claim: Claim, compute: Compute) -> None:
        with self._changed:
            self._next = claim, compute
            self._changed.notify_all()
        while not self._wait_until(lambda: self._next is None, _PATIENCE_SECONDS):
            if _patiently(self._inward.another_is_idle):
                with self._changed:
                    untouched, self._next = self._next, None
                if untouched:
                    _patiently(partial(self._inward.give_back, claim))
                    self._wait_until(lambda: not self._computing, None)

    def _wait_until(self, condition: Callable[[], bool], seconds: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, seconds)

    def _sweep(self) -> None:
        if time.monotonic() >= self._next_sweep:
            for cache in self._caches:
                cache.sweep(self._inward.live_digests)
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS

    def _compute_one(self) -> None:
        with self._changed:
            while self._next is None:
                self._changed.wait()
            (claim, compute), self._next, self._computing = self._next, None, True
            self._changed.notify_all()
        self._pulse.set_claim("running", claim)
        failed = False
        try:
            finish = compute()
        except Exception:
            finish, failed = partial(_fail, traceback.format_exc()), True
        self._pulse.set_claim("running", None)
        self._pulse.count_job()
        with self._changed:
            self._computing = False
            self._changed.notify_all()
        self._outgoing.put((claim, finish))
        if failed:
            self._outgoing.join()
            self._check_health()

    def _send_one(self) -> None:
        claim, finish = self._outgoing.get()
        if self._waits_for_bell and not self._computing:
            _patiently(self._outward.ring_own_bell)  # Now idle, it may take what it left before.
        try:
            _patiently(partial(self._outward.succeed, claim, *finish()))
        except ClaimLost:
            _patiently(partial(self._outward.give_back, claim))
        except Exception as error:
            text = str(error) if isinstance(error, _JobFailed) else traceback.format_exc()
            _patiently(partial(self._outward.fail, claim, text))
        finally:
            self._outgoing.task_done()


class _JobFailed(Exception):
    """Carries a traceback as text, so that its frames and their tensors are freed."""


def _fail(text: str) -> NoReturn:
    raise _JobFailed(text)


def _forever(work: Callable[[], None]) -> NoReturn:
    while True:
        work()


def _patiently(action: Callable[[], _T]) -> _T:
    """Tries until Redis is back. It is the supervisor that decides when to give up."""
    pause = 0.05
    while True:
        try:
            return action()
        except RedisUnavailable as error:
            log.debug("%s", error)
            time.sleep(pause)
            pause = min(2 * pause, 1.0)
