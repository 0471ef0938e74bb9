"""Keeps the speeds of a cluster's workers and links: probed at first, corrected by real tiles."""

import contextlib
import math
import statistics
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from typing import NamedTuple

import torch

from add_package import system
from add_package.broker.keys import PROTOCOL
from add_package.broker.roster import Worker
from add_package.broker.submission import Reply
from add_package.broker.transport import Transport
from add_package.planning import master_speed
from add_package.tiling import cost
from add_package.worker.devices.memory import empty_cache, free_memory, usage
from add_package.worker.probe import LinkSpeed, is_shared_medium, measure_link, probe

# A worker's speed is forgotten after this long without work, in which a laptop may have cooled
# down or gone on battery. Probing again costs a fraction of a second.
_FRESH_SECONDS = 120.0
# A worker that ran out of memory counts as short of it for this long. Another program may hold the
# memory for minutes, and each try with large tiles that fails costs a pass.
_LOW_MEMORY_SECONDS = 300.0
# A worker that was overtaken counts as this many times slower, for this long: enough to keep the
# next few calls from waiting for it, and short because the cause has often passed.
_STRAGGLER_SLOWDOWN, _STRAGGLER_SECONDS = 4, 10.0
# A probe takes a fraction of this, so a worker that has not answered by then is busy.
_PROBE_WAIT_SECONDS = 3.0
# A faster link is taken to be a cable, whose two directions do not slow each other.
_FASTEST_WIFI = 7e7
# The links are timed again after a call that they seem to have slowed, but no more often than this.
_RECHECK_SECONDS = 15.0
# Shorter timings are mostly noise.
_MIN_TIMING_SECONDS = 0.25
# A timing moves a speed by a share of their difference, to damp noise. That share falls from
# `_FIRST_WEIGHT` to `_LEAST_WEIGHT`. A ratio whose logarithm exceeds `_REAL_CHANGE` (1.65 times) is
# no noise, and counts in full.
_FIRST_WEIGHT, _LEAST_WEIGHT, _REAL_CHANGE = 0.6, 0.25, 0.5
# A core of `_CPU_FLOPS` does this much in 12 ms, of which a round trip would leave little to gain.
_TRIVIAL_EFFORT = 5e8
# The master's own effort for each node that it records, and each byte of weights that it compares.
# On a core of `_CPU_FLOPS`, they come to 0.25 ms a node and 5 GB/s.
_RECORDING_EFFORT, _COMPARING_EFFORT = 1e7, 8
# Workers within this ratio share one list. With more, the slowest one's last tile delays the end.
_ALIKE_RATIO = 1.5
# So many workers elsewhere keep a core of the master busy, and all wait whenever that is taken.
_MANY_WORKERS = 8
# A job is raced after this much silence. Wi-Fi alone makes pauses of some tenths of a second.
_SILENT_SECONDS = 1.0
# A link that was not measured is assumed to be poor Wi-Fi, so that no job is raced too early.
_SLOW_BYTES_PER_SECOND = 2e6
# Round figures that stand until there is a measurement: one core, a laptop's GPU, and good Wi-Fi.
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
    # The seconds that a job takes which does nothing.
    latency: float
    # Whether its link carries one direction at a time, as Wi-Fi does.
    is_half_duplex: bool = False

    @property
    def seconds_per_weight_byte(self) -> float:
        """The time for a byte of weights, which reach the master's own host more quickly."""
        return 1 / self.bytes_per_second / (1 if self.is_remote else 3)

    @property
    def machine(self) -> cost.Machine:
        """The cost model's figures for this kind of worker."""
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
        # These six are keyed by, or hold, the ids of workers.
        self._flops: dict[str, float] = {}
        self._measured_at: dict[str, float] = {}
        self._slow_until: dict[str, float] = {}
        self._allowed: set[str] = set()
        self._probed: set[str] = set()
        self._timings: Counter[str] = Counter()
        # By worker name: the memory that it has turned out to have, and until when that counts.
        self._memory: dict[str, tuple[int, float]] = {}
        # By host.
        self._links: dict[str, LinkSpeed] = {}
        self._is_medium_shared = self.doubts_links = False
        # A slow link, with its worker's id, that `probe_medium` has yet to test for sharing.
        self._untested: tuple[str, LinkSpeed] | None = None
        self._links_measured_at = 0.0
        self._probing = threading.Lock()

    def profiles(self) -> list[WorkerProfile]:
        """Returns the profiles of the workers that are ready, or else of those that start."""
        transport = self._transport()
        assert transport
        workers = [w for w in transport.workers if w.protocol == PROTOCOL and not w.is_relief]
        workers = [worker for worker in workers if worker.ready] or workers
        listed = {worker.id for worker in workers}
        for known, measured_at in list(self._measured_at.items()):
            if known not in listed or time.monotonic() - measured_at > _FRESH_SECONDS:
                self._measured_at.pop(known, None)
                self._flops.pop(known, None)
                self._timings.pop(known, None)
                self._probed.discard(known)
        allowed = self._allowed or listed - _in_the_masters_way(workers, transport.is_at_center)
        return [
            self._profile(worker, workers, transport.is_at_center)
            for worker in workers
            if worker.id in allowed
        ]

    @contextlib.contextmanager
    def restricted_to(self, worker_ids: set[str]) -> Iterator[None]:
        """Hides all other workers from the planner, so that `bench` can time a part of them."""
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
        memory = self._lowered_memory(worker.name) or worker.memory or NOMINAL_WORKER.memory
        is_remote = not (is_at_center and worker.is_at_center)
        rate, latency, _ = self._links.get(worker.host, (_BYTES_PER_SECOND, _LATENCY, 0))
        link = rate, latency, is_remote and self._is_medium_shared and rate < _FASTEST_WIFI
        flops = self._flops.get(worker.id, nominal)
        flops /= _STRAGGLER_SLOWDOWN if time.monotonic() < self._slow_until.get(worker.id, 0) else 1
        return WorkerProfile(
            worker.id, worker.name, worker.host, is_gpu, is_remote, memory, flops, *link
        )

    def note(self, timings: dict[WorkerProfile, tuple[float, float]]) -> None:
        """Corrects the workers' speeds, from the seconds that each was expected to take, and took.

        Only differences between workers count. An error that they share is the cost model's, and
        `Calibration` corrects that.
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
            self._timings[profile.id] += 1
            weight = max(_FIRST_WEIGHT / self._timings[profile.id], _LEAST_WEIGHT)
            weight = 1 if abs(error - usual) > _REAL_CHANGE else weight
            self._set(profile.id, profile.flops * math.exp(weight * (usual - error)))

    def note_straggler(self, worker_id: str) -> None:
        """Counts a worker as slow for a while, because a backup has overtaken its job."""
        self._slow_until[worker_id] = time.monotonic() + _STRAGGLER_SECONDS

    def doubt_links(self, *, at_once: bool = False) -> None:
        """Has the next `probe` time the links again, because a call has not matched them."""
        is_due = at_once or time.monotonic() - self._links_measured_at > _RECHECK_SECONDS
        self.doubts_links |= is_due and bool(self._links)

    def limit_memory(self, name: str, size: int) -> None:
        """Lowers a worker's memory for a while, or every worker's if none has that name."""
        profiles, until = self.profiles(), time.monotonic() + _LOW_MEMORY_SECONDS
        for profile in [p for p in profiles if p.name == name] or profiles:
            self._memory[profile.name] = min(size, profile.memory), until

    def knows_link(self, profile: WorkerProfile) -> bool:
        """Whether the link to this worker's host has been measured."""
        return profile.host in self._links

    def master_flops(self, device: torch.device, threads: int) -> float:
        """Returns the FLOP per second of the master itself."""
        return master_speed.master_flops(device, threads)

    def master_memory(self, device: torch.device) -> int:
        """Returns the bytes that the master could still get on a device."""
        return free_memory(device)

    def beside_master(
        self, profiles: list[WorkerProfile], device: torch.device, master_needs: int
    ) -> list[WorkerProfile]:
        """Returns the profiles, with the memory that the master leaves to those on its own GPU.

        Their own figure is from before the master gave back what it had cached.
        """
        sharers = {w.id: w for w in self._workers_here() if w.device == _name_of(device)}
        if device.type == "cpu" or not sharers:
            return profiles
        # A cached block that holds one live tensor cannot be given back, so none counts as free.
        self.leave_room()
        free = usage(device).free
        # Outputs may also go to the host's memory, as those of `infer_into` do.
        each = max(free - master_needs, free // 4, 1) // len(sharers)

        def shared(profile: WorkerProfile) -> WorkerProfile:
            limit = self._lowered_memory(profile.name) or sharers[profile.id].memory_limit
            # It has three significant bits, so that small changes leave the plan as it is.
            unit = 1 << max(each.bit_length() - 3, 0)
            return profile._replace(memory=min(each // unit * unit or 1, limit or each))

        return [shared(profile) if profile.id in sharers else profile for profile in profiles]

    def leave_room(self, *, if_scarce: bool = True) -> None:
        """Gives back the master's cached memory on each GPU that a worker here uses too."""
        for name in {worker.device for worker in self._workers_here()} - {"cpu", ""}:
            with contextlib.suppress(RuntimeError):  # This torch may not know that kind of GPU.
                empty_cache(torch.device(name), if_scarce=if_scarce)

    def _workers_here(self) -> list[Worker]:
        transport = self._transport()
        workers = transport.workers if transport and transport.is_at_center else []
        return [worker for worker in workers if worker.is_at_center and not worker.is_relief]

    def _lowered_memory(self, name: str) -> int:
        """Returns the memory that a worker has lately turned out to have, or else 0."""
        memory, until = self._memory.get(name, (0, 0))
        return memory if time.monotonic() < until else 0

    def is_trivial(self, effort: float) -> bool:
        """Whether any CPU is done with this effort before a job would be back."""
        return effort < _TRIVIAL_EFFORT

    def recording_seconds(self, nodes: int, weight_bytes: int) -> float:
        """Estimates the master's time for recording a graph and comparing its weights."""
        return (nodes * _RECORDING_EFFORT + weight_bytes * _COMPARING_EFFORT) / self.core_flops()

    def core_flops(self) -> float:
        """Returns the FLOP per second of one of the master's cores."""
        threads = torch.get_num_threads()
        return self.master_flops(torch.device("cpu"), threads) / threads

    def are_alike(self, seconds: Collection[float]) -> bool:
        """Whether workers that take these times for a tile may share one list of jobs."""
        return bool(seconds) and max(seconds) < _ALIKE_RATIO * min(seconds)

    def straggler_seconds(self, profiles: Iterable[WorkerProfile], weight_bytes: int) -> float:
        """Returns for how long these workers may be silent before their jobs are raced.

        That includes the time in which they may still be fetching the weights.
        """
        rates = (
            profile.bytes_per_second if self.knows_link(profile) else _SLOW_BYTES_PER_SECOND
            for profile in profiles
            if profile.is_remote
        )
        return _SILENT_SECONDS + sum(weight_bytes / rate for rate in rates)

    def _set(self, worker_id: str, flops: float) -> None:
        self._flops[worker_id], self._measured_at[worker_id] = flops, time.monotonic()

    def probe(self, *, again: bool = False) -> None:
        """Measures the workers that it has not, or `again` all. One that is busy stays as it is."""
        transport = self._transport()
        with self._probing:
            new = [p for p in self.profiles() if again or p.id not in self._probed]
            if not (transport and transport.keeps_state):
                return
            if self.doubts_links:
                self._measure_links({p.host: p for p in self.profiles() if p.is_remote})
            if not new:
                return
            # They are probed at once, as they will compute, because they may share cores.
            outcomes = probe(transport, [p.id for p in new], _PROBE_WAIT_SECONDS, computes=True)
            by_host = {}
            for profile in new:
                flops = profile.flops
                if isinstance(reply := outcomes.get(profile.id), Reply):
                    flops, by_host[profile.host] = reply.result.gflops * 1e9, profile
                self._set(profile.id, flops)
                self._probed.add(profile.id)
            self._measure_links(by_host)

    def _measure_links(self, by_host: dict[str, WorkerProfile]) -> None:
        """Times the link to each of these workers."""
        transport, slow, last = self._transport(), [], None
        assert transport
        for host, profile in by_host.items():
            if link := measure_link(transport, profile.id, _PROBE_WAIT_SECONDS, last):
                self._links[host], last = link, link if profile.is_remote else last
                if profile.is_remote and link.bytes_per_second < _FASTEST_WIFI:
                    slow.append((profile.id, link))
        self._untested = next(iter(slow), self._untested)
        self._links_measured_at, self.doubts_links = time.monotonic(), False

    def probe_medium(self) -> None:
        """Finds out whether the slow links that `probe` has met carry one direction at a time."""
        with self._probing:
            if (untested := self._untested) and (transport := self._transport()):
                self._is_medium_shared = is_shared_medium(transport, *untested, _PROBE_WAIT_SECONDS)
                self._untested = None

    def recheck_links(self) -> None:
        """Times the links again, and keeps the better figures, because noise only ever slows."""
        transport = self._transport()
        assert transport
        for host, worker in {p.host: p.id for p in self.profiles() if self.knows_link(p)}.items():
            if link := measure_link(transport, worker, _PROBE_WAIT_SECONDS):
                rate, latency, trip = self._links[host]
                rate, latency = max(rate, link.bytes_per_second), min(latency, link.latency)
                self._links[host] = LinkSpeed(rate, latency, min(trip, link.round_trip))


def _in_the_masters_way(workers: list[Worker], is_at_center: bool) -> set[str]:
    """Returns the ids of the workers that would take the one core which a busy master needs."""
    is_busy = is_at_center and sum(not w.is_at_center for w in workers) >= _MANY_WORKERS
    if not (is_busy and _usable_cores() == 1):
        return set()
    return {worker.id for worker in workers if worker.is_at_center and worker.device == "cpu"}


_usable_cores = cache(system.usable_cores)


def _name_of(device: torch.device) -> str:
    """Returns what a worker on this device calls it."""
    return "mps" if device.type == "mps" else str(device)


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
