"""How fast a cluster's workers and links are: probed when first needed, corrected by real tiles."""

import contextlib
import math
import os
import queue
import statistics
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from add_package.broker.jobs import PROBE, Job, Result
from add_package.broker.keys import PROTOCOL
from add_package.broker.master_queue import MasterQueue
from add_package.broker.roster import Worker
from add_package.errors import Error
from add_package.master.foreign import Transport
from add_package.master.interrupts import shielded
from add_package.tiling import cost
from add_package.wire.blob import Blob
from add_package.worker.devices import Device
from add_package.worker.probe import measure_speed

# What was measured of a worker is forgotten when it has had no work for this long.
_FRESH_SECONDS = 120.0
# For how long a worker counts as short of memory, and as slow once it has been overtaken.
_TIGHT_SECONDS, _STRAGGLING_SECONDS = 300.0, 10.0
_PROBE_WAIT_SECONDS = 3.0
# A link is timed with ever more bytes, until they take this long.
_LINK_SECONDS, _BALLAST_BYTES = 0.1, (128 << 10, 1 << 20, 6 << 20)
# For each byte: what hashing, encrypting and copying add to a probe.
_STATIONS_SECONDS = 1e-8
# Shorter timings are mostly noise.
_MIN_TIMING_SECONDS = 0.25
# Until there is a measurement.
_CPU_FLOPS, _GPU_FLOPS, _BYTES_PER_SECOND, _LATENCY = 4e10, 4e12, 5e7, 0.003


class Member(NamedTuple):
    """A worker, as the planner sees it."""

    id: str
    name: str
    host: str
    is_gpu: bool
    # Whether its traffic crosses the link that the center's other remote workers share.
    is_remote: bool
    memory: int
    flops: float
    bytes_per_second: float
    # Of a job that does nothing.
    latency: float

    @property
    def seconds_per_weight_byte(self) -> float:
        """Less than a probe's: weights flow through all stations at once, or through a file."""
        probed = 1 / self.bytes_per_second
        return max(probed - _STATIONS_SECONDS, probed / 2) if self.is_remote else probed / 3

    @property
    def machine(self) -> cost.Machine:
        return cost.GPU if self.is_gpu else cost.CPU_WORKER


# Stands in while there is no worker, so that the jobs are sent and wait for one.
ANYBODY = Member("", "a worker", "", False, False, 1 << 62, _CPU_FLOPS, _BYTES_PER_SECOND, _LATENCY)


class Speeds:
    def __init__(self, transport: Transport) -> None:
        self._transport = weakref.ref(transport)
        self.is_own_cluster = isinstance(transport, MasterQueue)
        # By worker id.
        self._flops: dict[str, float] = {}
        self._heard: dict[str, float] = {}
        self._straggling: dict[str, float] = {}
        self._allowed: set[str] = set()
        self._probed: set[str] = set()
        # By worker name: the memory that it has turned out to have, and until when that counts.
        self._memory: dict[str, tuple[int, float]] = {}
        # By host: bytes per second, and latency.
        self._links: dict[str, tuple[float, float]] = {}
        self._probing = threading.Lock()

    def members(self) -> list[Member]:
        """The workers that are ready; or else those that are starting."""
        transport = self._transport()
        assert transport
        workers = [w for w in transport.workers if w.protocol == PROTOCOL and not w.is_relief]
        workers = [worker for worker in workers if worker.ready] or workers
        listed = {worker.id for worker in workers}
        for known, heard in list(self._heard.items()):
            if known not in listed or time.monotonic() - heard > _FRESH_SECONDS:
                self._heard.pop(known, None)
                self._flops.pop(known, None)
                self._probed.discard(known)
        is_at_center = not isinstance(transport, MasterQueue) or transport.address.is_loopback
        allowed = self._allowed or listed
        return [
            self._member(worker, workers, is_at_center)
            for worker in workers
            if worker.id in allowed
        ]

    @contextlib.contextmanager
    def restricted_to(self, worker_ids: set[str]) -> Iterator[None]:
        """For benchmarks of a part of the cluster."""
        self._allowed = worker_ids
        try:
            yield
        finally:
            self._allowed = set()

    def _member(self, worker: Worker, everyone: list[Worker], is_at_center: bool) -> Member:
        is_gpu = worker.device not in ("cpu", "")
        nominal = _GPU_FLOPS if is_gpu else _CPU_FLOPS * worker.threads
        # One that has restarted, or been forgotten, is taken to be like the others of its kind.
        alike = (w for w in everyone if (w.device, w.threads) == (worker.device, worker.threads))
        known = [flops for other in alike if (flops := self._flops.get(other.id))]
        nominal = statistics.median(known or [nominal])
        memory, until = self._memory.get(worker.name, (0, 0))
        memory = memory if time.monotonic() < until else worker.memory or ANYBODY.memory
        is_remote = not (is_at_center and worker.is_at_center)
        link = self._links.get(worker.host, (_BYTES_PER_SECOND, _LATENCY))
        flops = self._flops.get(worker.id, nominal)
        flops /= 4 if time.monotonic() < self._straggling.get(worker.id, 0) else 1
        return Member(worker.id, worker.name, worker.host, is_gpu, is_remote, memory, flops, *link)

    def note(self, timings: dict[Member, tuple[float, float]]) -> None:
        """From the seconds that each was expected to compute, and those that it took.

        Only their differences say something about the workers. The rest is the model's.
        """
        errors = {
            member: math.log(took / expected)
            for member, (expected, took) in timings.items()
            if expected > 0 and took > 0
        }
        if max((took for _, took in timings.values()), default=0) < _MIN_TIMING_SECONDS:
            return
        usual = statistics.median(errors.values()) if errors else 0
        for member, error in errors.items():
            trust = 1 if abs(error - usual) > 0.5 else 0.6
            self._set(member.id, member.flops * math.exp(trust * (usual - error)))

    def note_straggler(self, worker_id: str) -> None:
        self._straggling[worker_id] = time.monotonic() + _STRAGGLING_SECONDS

    def limit_memory(self, name: str, size: int) -> None:
        """Of one worker, for a while; or of all, if it is not one that we know."""
        members = self.members()
        for member in [m for m in members if m.name == name] or members:
            self._memory[member.name] = min(size, member.memory), time.monotonic() + _TIGHT_SECONDS

    def knows_link(self, member: Member) -> bool:
        return member.host in self._links

    def _set(self, worker_id: str, flops: float) -> None:
        self._flops[worker_id], self._heard[worker_id] = flops, time.monotonic()

    def probe(self) -> None:
        """Measures the workers that it has not. One that is busy keeps its nominal figures."""
        master = self._transport()
        with self._probing:
            new = [member for member in self.members() if member.id not in self._probed]
            if not (new and isinstance(master, MasterQueue)):
                return
            # All at once, as they will compute: they may share cores.
            answers = _ask(master, new, compute=True)
            for member in new:
                result = answers.get(member)
                self._set(member.id, result.body["gflops"] * 1e9 if result else member.flops)
                self._probed.add(member.id)
            for host, member in {member.host: member for member in answers}.items():
                if link := _time_link(master, member):
                    self._links[host] = link


def _ask(
    master: MasterQueue, members: Sequence[Member], size: int = 1, *, compute: bool = False
) -> dict[Member, Result]:
    outcomes: queue.SimpleQueue[tuple[Job, Result | Error]] = queue.SimpleQueue()
    ballast = Blob([os.urandom(min(size, 4096)) * max(size // 4096, 1)])
    body = {"ballast": ballast.ref, "compute": compute}
    jobs = {
        Job(PROBE, body, lambda *outcome: outcomes.put(outcome), [ballast], pin=member.id): member
        for member in members
    }
    answers, deadline = {}, time.monotonic() + _PROBE_WAIT_SECONDS
    try:
        for job in list(jobs):
            master.submit(job)
        while jobs:
            job, outcome = outcomes.get(timeout=max(deadline - time.monotonic(), 0))
            member = jobs.pop(job)
            if isinstance(outcome, Result) and outcome.worker_id == member.id:
                answers[member] = outcome
    except queue.Empty:
        pass
    finally:
        if jobs:
            master.cancel(jobs)
    return answers


def _time_link(master: MasterQueue, member: Member) -> tuple[float, float] | None:
    """From end to end, so that hashing and encrypting count."""

    def seconds(size: int) -> float:
        started = time.perf_counter()
        is_answered = _ask(master, [member], size)
        return time.perf_counter() - started if is_answered else math.inf

    latency = seconds(1)
    if (
        latency == math.inf
        or (latency := statistics.median([latency, seconds(1), seconds(1)])) == math.inf
    ):
        return None
    rate = _BALLAST_BYTES[0] / _PROBE_WAIT_SECONDS
    for size in _BALLAST_BYTES:
        if (took := seconds(size) - latency) < math.inf:
            rate = size / max(took, 1e-3)
        if took > _LINK_SECONDS:
            break
    return rate, latency


@cache
@shielded
def masters_flops(device: torch.device, threads: int) -> float:
    """Kept for each number of threads."""
    with torch.autocast(device.type, enabled=False):
        return measure_speed(Device(str(device))) * 1e9


_by_transport: weakref.WeakKeyDictionary[Transport, Speeds] = weakref.WeakKeyDictionary()


def speeds_of(transport: Transport) -> Speeds:
    """Shared by all models on one cluster."""
    return _by_transport.get(transport) or _by_transport.setdefault(transport, Speeds(transport))
