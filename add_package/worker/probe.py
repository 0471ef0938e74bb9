"""Probes: jobs that time or check a worker and its link, for the planner and for `doctor`.

This is the master's side, which needs no torch. The worker's is `probe_handler.py`.
"""

import contextlib
import os
import queue
import time
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from add_package.broker.messages import DEFAULT_REPLAYS, Job, Policy, Result, Times
from add_package.broker.submission import Completions, Reply, Submission
from add_package.broker.transport import Transport
from add_package.errors import Error
from add_package.wire.blob import Blob, Ref

# A link is timed with ever more bytes, until they take long enough to hide the timer's noise, and
# that many round trips. The sizes take that long at 4, 17, 70, 280 and 1,100 Mbit/s.
_LINK_SECONDS, _LINK_TRIPS = 0.06, 4
_PADDING_BYTES = 32 << 10, 128 << 10, 512 << 10, 2 << 20, 8 << 20
# Both directions at once take twice as long on a shared medium, and no longer on a cable.
_SHARED_RATIO = 1.5
_NOISE_BYTES = 128 << 10


class ProbeResult(Result, frozen=True):
    """The speed of a convolution on the worker's device, or 0 if none was asked for."""

    gflops: float


class ProbeJob(Job, frozen=True):
    """Asks a worker to fetch a blob of padding, and perhaps to check and time a convolution."""

    kind, result_type = "probe", ProbeResult
    policy = Policy(may_be_stolen=True, may_be_raced=False, replays=DEFAULT_REPLAYS)

    padding: Ref
    computes: bool
    # The bytes of padding that its result should bring.
    answer_bytes: int = 0


class ParityResult(Result, frozen=True):
    """What a worker's device is, and how its float32 results compare with exact ones."""

    device: dict[str, Any]
    # How often each check has run, and the largest error of each, as a share of the values' size.
    runs: int
    errors: dict[str, float]
    # The checks whose error is more than rounding.
    failed: list[str]


class ParityJob(Job, frozen=True):
    """Asks a worker to run the parity checks again and again, with new numbers and sizes."""

    kind, result_type = "parity", ParityResult
    policy = Policy(may_be_stolen=True, may_be_raced=False, replays=0)

    seconds: float
    first_seed: int


class LinkSpeed(NamedTuple):
    """What the probes have found of the link to one worker."""

    # From end to end, so that encrypting and copying count, and latency does not.
    bytes_per_second: float
    # The seconds that a job takes which does nothing.
    latency: float
    # The network's own part of that, there and back, which a job makes about twice.
    round_trip: float


def probe(
    transport: Transport, workers: Iterable[str], timeout: float, size: int = 1, *, computes: bool
) -> dict[str, Reply | Error]:
    """Probes these workers at once, and returns the outcomes by worker id.

    A worker that is busy, or does not answer within `timeout` seconds, is left out.
    """
    blob = padding(size)
    return ask_each(transport, workers, timeout, ProbeJob(blob.ref, computes), [blob])


def padding(size: int) -> Blob:
    """Returns about so many bytes, which no link can compress."""
    return Blob([_noise()[:size]] * max(size // _NOISE_BYTES, 1)).unhashed()


@cache
def _noise() -> bytes:
    return os.urandom(_NOISE_BYTES)


def ask_each(
    transport: Transport, workers: Iterable[str], timeout: float, job: Job, inputs: list[Blob]
) -> dict[str, Reply | Error]:
    """Gives each of these workers the same job, and returns the outcomes as `probe` does."""
    found = _ask(transport, [Submission(job, inputs, pin=worker) for worker in workers], timeout)
    return dict(found)


def _ask(
    transport: Transport, jobs: list[Submission], timeout: float
) -> list[tuple[str, Reply | Error]]:
    """Returns the outcomes of pinned jobs, each with its worker, unless another has stolen it."""
    waiting, completions = {job: job.pin or "" for job in jobs}, Completions()
    outcomes, deadline = list[tuple[str, Reply | Error]](), time.monotonic() + timeout
    try:
        for submission in waiting:
            transport.submit(submission, completions)
        with contextlib.suppress(queue.Empty):
            while waiting:
                submission, outcome = completions.get(timeout=max(deadline - time.monotonic(), 0))
                worker = waiting.pop(submission)
                if isinstance(outcome, Error) or outcome.worker_id == worker:
                    outcomes.append((worker, outcome))
    finally:
        if waiting:
            transport.cancel(waiting)
    return outcomes


def measure_link(
    transport: Transport, worker: str, timeout: float, like: LinkSpeed | None = None
) -> LinkSpeed | None:
    """Times the link to a worker, or returns None if the worker does not answer.

    If it may be `like` another, the sizes that were far too small for that one are skipped.
    """
    empty = []
    for _ in range(2):
        if not (trip := _timed(transport, worker, timeout, 1)):
            return None
        empty.append(trip)
    latency = min(seconds for seconds, _ in empty)
    claims = (times.fetching - times.claiming for _, times in empty if times.claiming)
    round_trip = min(claims, default=latency / 2)
    rate = _PADDING_BYTES[0] / timeout  # Unless even the smallest size arrives.

    def transfer(size: int) -> float | None:
        trip = _timed(transport, worker, timeout, size)
        # The worker's own clock leaves out the master's upload, which a job's time includes.
        spans = (trip[1].fetched - trip[1].fetching, trip[0] - latency) if trip else ()
        return max(max(spans) - round_trip, 1e-3) if spans else None

    enough = max(_LINK_SECONDS, _LINK_TRIPS * round_trip)
    least = min(like.bytes_per_second * _LINK_SECONDS / 16, _PADDING_BYTES[2]) if like else 0
    for index, size in enumerate(size for size in _PADDING_BYTES if size >= least):
        if not (seconds := transfer(size)):
            if like and not index:
                return measure_link(transport, worker, timeout)
            break
        # A connection's first bytes wait for its handshake, and later ones for TCP's slow start.
        is_last = seconds > enough or size == _PADDING_BYTES[-1]
        if is_last and (not index or seconds < 2 * _LINK_TRIPS * round_trip):
            seconds = min(seconds, transfer(size) or seconds)
        rate = size / seconds
        if seconds > enough:
            break
    return LinkSpeed(rate, latency, round_trip)


def is_shared_medium(transport: Transport, worker: str, link: LinkSpeed, timeout: float) -> bool:
    """Says whether the link's two directions slow each other, as on Wi-Fi."""
    seconds = 1.5 * max(_LINK_SECONDS, _LINK_TRIPS * link.round_trip)
    size = min(round(seconds * link.bytes_per_second), _PADDING_BYTES[-1])
    alone = padding(size).size / link.bytes_per_second

    def is_slow() -> bool:
        nothing, blob, started = padding(1), padding(size), time.perf_counter()
        up = Submission(ProbeJob(nothing.ref, False, size), [nothing], pin=worker)
        down = Submission(ProbeJob(blob.ref, False), [blob], pin=worker)
        _ask(transport, [up, down], timeout)
        both = time.perf_counter() - started - link.latency - 2 * link.round_trip
        return both > _SHARED_RATIO * alone

    # The first try also starts the upward connection.
    return is_slow() and is_slow()


def _timed(
    transport: Transport, worker: str, timeout: float, size: int
) -> tuple[float, Times] | None:
    """Returns the seconds of a job that only fetches so many bytes, and its worker's times."""
    started = time.perf_counter()
    reply = probe(transport, [worker], timeout, size, computes=False).get(worker)
    return (reply.arrived - started, reply.times) if isinstance(reply, Reply) else None
