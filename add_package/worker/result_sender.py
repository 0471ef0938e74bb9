"""Sends what a worker has computed to its masters, and outlasts the outages of Redis."""

import logging
import math
import time
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from msgspec import Raw

from add_package.broker.connection import CommandRefused
from add_package.broker.messages import (
    Done,
    Failed,
    InFile,
    InParts,
    InStream,
    Outcome,
    Returned,
    Times,
)
from add_package.broker.worker_queue import Claim, ClaimLost, WorkerQueue
from add_package.errors import RedisUnavailable
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import Blob
from add_package.wire.packing import pack
from add_package.wire.pickling import Pickled
from add_package.worker.handler import Handler, Output

log = logging.getLogger(__name__)
_T = TypeVar("_T")

# A Redis that restarts is back sooner than this, and is not worth a line in the log.
_QUIET_SECONDS = 10.0
# A task's result up to this size is copied, which then takes a few milliseconds at most.
_COPIED_BYTES = 4 << 20


class Computed(NamedTuple):
    """A job's output, before it is encoded."""

    handler: Handler[Any, Any]
    output: Output
    # The first four of its `Times`, and its `claiming`.
    times: tuple[float, float, float, float]
    claiming: float | None


class ResultSender:
    """Uploads and commits the outcomes of one thread, over a connection of its own."""

    def __init__(self, queue: WorkerQueue, host_cache: HostCache) -> None:
        self.queue, self._host_cache = queue, host_cache
        # What each of the latest results took before its commit.
        self.upload_seconds = 0.0
        # The link's round trip, which each result tells its master.
        self.round_trip = 0.0
        # The start and end of the latest commit, until a result has reported them.
        self._last_commit: tuple[float, float] | None = None

    def send(self, batch: Sequence[tuple[Claim, Computed | Outcome]]) -> None:
        """Uploads these outcomes, and commits them together as far as it can."""
        started, outcomes = time.perf_counter(), list[tuple[Claim, Outcome]]()
        encoded = [(claim, _encoded(waiting)) for claim, waiting in batch]
        payloads = ((c, w.output.payload) for c, w in encoded if isinstance(w, Computed))
        arrived = self.queue.put([pair for pair in payloads if isinstance(pair[1], Blob)])
        sending, has_parts = started, False
        for claim, waiting in encoded:
            if has_parts:  # A batch has one token, and the master files parts by that.
                until_redis_answers(partial(self.queue.commit, outcomes))
                outcomes.clear()
            if isinstance(waiting, Computed):
                is_there = (claim.job_id, claim.token) in arrived
                waiting, sending = (
                    self._upload(claim, waiting, sending, is_there),
                    time.perf_counter(),
                )
            outcomes.append((claim, waiting))
            has_parts = isinstance(waiting, Done) and isinstance(waiting.payload, InParts)
        committing = time.perf_counter()
        until_redis_answers(partial(self.queue.commit, outcomes))
        self._last_commit = committing, time.perf_counter()
        self.upload_seconds = (committing - started) / len(batch)

    def frozen(self, claim: Claim, output: Output) -> Output:
        """Keeps the next task from changing a pickled result while that is being sent."""
        if not isinstance(pickled := output.payload, Pickled):
            return output
        if file := self._save(claim, pickled):
            return Output(output.result, file)
        if pickled.size < _COPIED_BYTES:
            return Output(output.result, pickled.snapshot())
        blob = Blob(pickled.buffers)
        assert blob.ref  # It is hashed now. If it does change, the task runs again.
        return Output(output.result, blob)

    def _upload(self, claim: Claim, computed: Computed, started: float, is_there: bool) -> Outcome:
        result, payload = computed.output
        try:
            if is_there:
                payload = InStream()
            elif isinstance(payload, Blob):
                upload = partial(self.queue.upload, claim, payload)
                payload = self._save(claim, payload) or until_redis_answers(upload)
            packed = Raw(pack(result))
        except ClaimLost:
            return Returned()
        except Exception:
            return failure()
        last_commit, self._last_commit = self._last_commit, None
        times = Times(*computed.times, started, time.perf_counter(), computed.claiming, last_commit)
        return Done(packed, times, payload, self.round_trip)

    def _save(self, claim: Claim, payload: Blob | Pickled) -> InFile | None:
        """Leaves a large result in the host's cache, if its master reads that too."""
        if claim.record.host_cache != str(self._host_cache.folder):
            return None
        path = self._host_cache.save(f"{claim.job_id}{claim.token}.result", payload)
        return InFile(str(path)) if path else None


def _encoded(waiting: Computed | Outcome) -> Computed | Outcome:
    """Turns an output's payload into a blob."""
    if not isinstance(waiting, Computed) or isinstance(waiting.output.payload, InFile | None):
        return waiting
    try:
        result, payload = waiting.output
        return waiting._replace(output=Output(result, waiting.handler.encode(payload)))
    except Exception:
        return failure()


def failure() -> Failed:
    """Returns the exception in hand as text, so that its frames and their tensors are freed."""
    return Failed(traceback.format_exc()[-20_000:])


def until_redis_answers(action: Callable[[], _T]) -> _T:
    """Retries with backoff, unless Redis refuses for good. The supervisor decides when to stop."""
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
