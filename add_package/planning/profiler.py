"""How fast a cluster's workers and links are: probed when first needed, corrected by real tiles."""

import contextlib
import math
import statistics
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch

from add_package.broker.jobs import Reply
from add_package.broker.keys import PROTOCOL
from add_package.broker.roster import Worker
from add_package.broker.transport import Transport
from add_package.interrupts import shielded
from add_package.tiling import cost
from add_package.worker.devices import Device
from add_package.worker.probe import measure_link, probe
from add_package.worker.probe_handler import measure_speed

# What was measured of a worker is forgotten when it has had no work for this long.
_FRESH_SECONDS = 120.0
# For how long a worker counts as short of memory, and as slow once it has been overtaken.
_TIGHT_SECONDS, _STRAGGLING_SECONDS = 300.0, 10.0
_PROBE_WAIT_SECONDS = 3.0
# For each byte: what hashing, encrypting and copying add to a probe.
_STATIONS_SECONDS = 1e-8
# Shorter timings are mostly noise.
_MIN_TIMING_SECONDS = 0.25
# Less effort than this is done on any CPU before a job would be back.
_TRIVIAL_EFFORT = 5e8
# The master's own effort, for each node that it records and each byte of weights that it compares.
_RECORDING_EFFORT, _COMPARING_EFFORT = 1e7, 8
_ALIKE_RATIO = 1.5
_SILENT_SECONDS = 1.0
_SLOW_BYTES_PER_SECOND = 2e6
# Until there is a measurement.
_CPU_FLOPS, _GPU_FLOPS, _BYTES_PER_SECOND, _LATENCY = 4e10, 4e12, 5e7, 0.003


class WorkerProfile(NamedTuple):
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
NOMINAL_WORKER = WorkerProfile(
    "", "a worker", "", False, False, 1 << 62, _CPU_FLOPS, _BYTES_PER_SECOND, _LATENCY
)


class Profiler:
    """Answers every question of the planner and the scheduler about how fast things are."""

    def __init__(self, transport: Transport) -> None:
        self._transport = weakref.ref(transport)
        self.workers_keep_state = transport.keeps_state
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

    def profiles(self) -> list[WorkerProfile]:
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
        allowed = self._allowed or listed
        return [
            self._profile(worker, workers, transport.is_at_center)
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

    def _profile(self, worker: Worker, everyone: list[Worker], is_at_center: bool) -> WorkerProfile:
        is_gpu = worker.device not in ("cpu", "")
        nominal = _GPU_FLOPS if is_gpu else _CPU_FLOPS * worker.threads
        # One that has restarted, or been forgotten, is taken to be like the others of its kind.
        alike = (w for w in everyone if (w.device, w.threads) == (worker.device, worker.threads))
        known = [flops for other in alike if (flops := self._flops.get(other.id))]
        nominal = statistics.median(known or [nominal])
        memory, until = self._memory.get(worker.name, (0, 0))
        memory = memory if time.monotonic() < until else worker.memory or NOMINAL_WORKER.memory
        is_remote = not (is_at_center and worker.is_at_center)
        link = self._links.get(worker.host, (_BYTES_PER_SECOND, _LATENCY))
        flops = self._flops.get(worker.id, nominal)
        flops /= 4 if time.monotonic() < self._straggling.get(worker.id, 0) else 1
        return WorkerProfile(
            worker.id, worker.name, worker.host, is_gpu, is_remote, memory, flops, *link
        )

    def note(self, timings: dict[WorkerProfile, tuple[float, float]]) -> None:
        """From the seconds that each was expected to compute, and those that it took.

        Only their differences say something about the workers. The rest is the model's.
        """
        errors = {
            profile: math.log(took / expected)
            for profile, (expected, took) in timings.items()
            if expected > 0 and took > 0
        }
        if max((took for _, took in timings.values()), default=0) < _MIN_TIMING_SECONDS:
            return
        usual = statistics.median(errors.values()) if errors else 0
        for profile, error in errors.items():
            trust = 1 if abs(error - usual) > 0.5 else 0.6
            self._set(profile.id, profile.flops * math.exp(trust * (usual - error)))

    def note_straggler(self, worker_id: str) -> None:
        self._straggling[worker_id] = time.monotonic() + _STRAGGLING_SECONDS

    def limit_memory(self, name: str, size: int) -> None:
        """Of one worker, for a while; or of all, if it is not one that we know."""
        profiles = self.profiles()
        for profile in [m for m in profiles if m.name == name] or profiles:
            self._memory[profile.name] = (
                min(size, profile.memory),
                time.monotonic() + _TIGHT_SECONDS,
            )

    def knows_link(self, profile: WorkerProfile) -> bool:
        return profile.host in self._links

    def master_flops(self, device: torch.device, threads: int) -> float:
        """Returns the FLOP per second of the master itself."""
        return _measure_master(device, threads)

    def is_trivial(self, effort: float) -> bool:
        """Whether any CPU is done with this effort before a job would be back."""
        return effort < _TRIVIAL_EFFORT

    def recording_seconds(self, nodes: int, weight_bytes: int) -> float:
        """Estimates the master's time for recording a graph and comparing its weights."""
        threads = torch.get_num_threads()
        one_thread = self.master_flops(torch.device("cpu"), threads) / threads
        return (nodes * _RECORDING_EFFORT + weight_bytes * _COMPARING_EFFORT) / one_thread

    def are_alike(self, seconds: Collection[float]) -> bool:
        """Whether workers that take these times for a tile may share one list of jobs."""
        return bool(seconds) and max(seconds) < _ALIKE_RATIO * min(seconds)

    def straggler_seconds(self, profiles: Iterable[WorkerProfile], weight_bytes: int) -> float:
        """Returns for how long these workers may be silent before their jobs are raced. They may
        still be fetching the weights."""
        rates = (
            profile.bytes_per_second if self.knows_link(profile) else _SLOW_BYTES_PER_SECOND
            for profile in profiles
            if profile.is_remote
        )
        return _SILENT_SECONDS + sum(weight_bytes / rate for rate in rates)

    def _set(self, worker_id: str, flops: float) -> None:
        self._flops[worker_id], self._heard[worker_id] = flops, time.monotonic()

    def probe(self) -> None:
        """Measures the workers that it has not. One that is busy keeps its nominal figures."""
        transport = self._transport()
        with self._probing:
            new = [profile for profile in self.profiles() if profile.id not in self._probed]
            if not (new and transport and transport.keeps_state):
                return
            # They are probed at once, as they will compute, because they may share cores.
            outcomes = probe(transport, [p.id for p in new], _PROBE_WAIT_SECONDS, computes=True)
            by_host = {}
            for profile in new:
                flops = profile.flops
                if isinstance(reply := outcomes.get(profile.id), Reply):
                    flops, by_host[profile.host] = reply.result.gflops * 1e9, profile.id
                self._set(profile.id, flops)
                self._probed.add(profile.id)
            for host, worker in by_host.items():
                if link := measure_link(transport, worker, _PROBE_WAIT_SECONDS):
                    self._links[host] = link.bytes_per_second, link.latency


@cache
@shielded
def _measure_master(device: torch.device, threads: int) -> float:
    """Kept for each number of threads."""
    with torch.autocast(device.type, enabled=False):
        return measure_speed(Device(str(device))) * 1e9


_make_profiler: Callable[[Transport], Profiler] = Profiler
_profilers: weakref.WeakKeyDictionary[Transport, Profiler] = weakref.WeakKeyDictionary()


def profiler_of(transport: Transport) -> Profiler:
    """Returns the profiler that all models on one cluster share."""
    return _profilers.get(transport) or _profilers.setdefault(transport, _make_profiler(transport))


@contextlib.contextmanager
def profiled_by(make: Callable[[Transport], Profiler]) -> Iterator[None]:
    """Within this, each cluster has a new profiler from `make`, and earlier plans do not count.

    A profiler that gives fixed answers pins the plan. Tests that count jobs do that.
    """
    global _make_profiler, _profilers
    before = _make_profiler, _profilers
    _make_profiler, _profilers = make, weakref.WeakKeyDictionary()
    try:
        yield
    finally:
        _make_profiler, _profilers = before
