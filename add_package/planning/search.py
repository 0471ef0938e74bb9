"""Finds the fastest way to run a recorded graph.

For `split="auto"` it forecasts a few ways to cut the graph, each on a few sets of workers, against
leaving it on the master. For an explicit split it only fits the tiles into memory.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from add_package import system
from add_package.errors import OutOfMemory
from add_package.planning.forecast import TRY_TRAIN_EPOCH, Conditions, forecast, limit_of
from add_package.planning.plan import Calibration, Placement, Plan, total_seconds
from add_package.planning.profiler import NOMINAL_WORKER, Profiler, WorkerProfile
from add_package.reporting.last_run import readable_size
from add_package.tiling import cost
from add_package.tiling.axes import Split
from add_package.tiling.graph import WEIGHT, Node
from add_package.tiling.partition import Request, Segment, partition
from add_package.tiling.rule import RULES
from add_package.tiling.sizing import TileSizing

_TOO_LIGHT = "its run of layers has too little arithmetic to be worth sending"
# Spreading must promise to take less than this share of the time, and so must a new plan.
_WORTH_SPREADING, _WORTH_CHANGING = 0.9, 0.95
# The share of a worker's memory that one tile may need. The rest is for caches and prefetching.
_TILE_MEMORY = 0.5


class Search:
    def __init__(
        self,
        request: Request,
        profiler: Profiler,
        device: torch.device,
        wire: torch.dtype | None,
        last: Plan | None,
        measure: bool,
    ) -> None:
        self._request, self._last, self._keeps_tiles = request, last, profiler.workers_keep_state
        self._calibration = calibration = last.calibration if last else Calibration()
        graph, values = request.graph, range(len(request.graph))
        self._machine = cost.CPU_PLAIN if device.type == "cpu" else cost.GPU
        self._efforts = [cost.node_effort(graph, value, self._machine).total for value in values]
        self._may_stay = request.split is None and not request.all_remote
        on_cpu = sum(cost.node_effort(graph, value, cost.CPU_PLAIN).total for value in values)
        self._is_trivial = self._may_stay and profiler.is_trivial(on_cpu)
        self._local_flops, self._overhead = math.inf, 0.0
        if measure or (request.split is None and not self._is_trivial):
            profiler.probe()
            flops = profiler.master_flops(device, torch.get_num_threads())
            self._local_flops = flops / calibration.local_factor
            weights = sum(node.nbytes for node in graph if node.op == WEIGHT)
            self._overhead = profiler.recording_seconds(len(graph), weights)
        self._profiles = profiler.profiles()
        size = max(
            (node.dtype.itemsize for node in graph if node.dtype.is_floating_point), default=4
        )
        self._conditions = Conditions(
            calibration.compute_factor,
            min(wire.itemsize / size, 1) if wire else 1,
            # Weights that do not change travel once, and a model is seldom called only once.
            1 / (8 + calibration.calls),
        )

    def run(self) -> Plan:
        request, local_seconds = self._request, sum(self._efforts) / self._local_flops
        plan = partial(
            Plan,
            calibration=self._calibration,
            basis=self._calibration.basis,
            profiles=self._profiles,
            overhead=self._overhead,
            local_seconds=local_seconds,
        )
        if self._is_trivial:
            return plan(self._at_home(_TOO_LIGHT))
        if request.split:
            return plan(self._placements(request, _evened(self._profiles)))
        try:
            best = self._best()
        except OutOfMemory as error:
            if (
                not self._may_stay
                or sum(n.nbytes for n in request.graph) > system.available_memory()
            ):
                raise
            return plan(self._at_home(f"no worker can hold it ({error})"))
        forecasts, seconds = (
            [s.forecast for s in best if s.forecast],
            self._overhead + total_seconds(best),
        )
        margin = 1 if self._last and not self._last.is_local else _WORTH_SPREADING
        if not self._may_stay or (forecasts and seconds < margin * local_seconds):
            return plan(best)
        if not forecasts:
            return plan(self._at_home(_TOO_LIGHT))
        reason = (
            f"the workers would take {seconds:.3g} s, against {local_seconds:.3g} s here, "
            f"{'too small a gain to rely on, ' * (seconds < local_seconds)}"
            f"limited by {limit_of(forecasts)}"
        )
        is_training = any(placement.segment.program.has_backward for placement in best)
        if is_training and "link" in limit_of(forecasts):
            reason += f". {TRY_TRAIN_EPOCH}"
        return plan(self._at_home(reason), refused=best)

    def _at_home(self, reason: str) -> list[Placement]:
        return [self._local(s, reason) for s in partition(self._request._replace(home=0))]

    def _local(self, segment: Segment, reason: str) -> Placement:
        seconds = cost.effort(segment.program, self._machine).total / self._local_flops
        return Placement(segment.at_home(reason), None, seconds)

    def _best(self) -> list[Placement]:
        found, failure = [], None
        for request, profiles in self._candidates():
            try:
                found.append(self._placements(request, profiles))
            except OutOfMemory as error:
                failure = error
        if failure and not found:
            raise failure
        if self._may_stay:
            found += [
                placements
                for placements in map(self._without_losers, found)
                if any(s.forecast for s in placements)
            ]
        best, last = min(found, key=total_seconds), self._last_placements()
        return (
            last if last and _WORTH_CHANGING * total_seconds(last) < total_seconds(best) else best
        )

    def _without_losers(self, placements: list[Placement]) -> list[Placement]:
        pairs = (
            (placement, self._local(placement.segment, _TOO_LIGHT)) for placement in placements
        )
        return [min(pair, key=lambda placement: placement.seconds) for pair in pairs]

    def _last_placements(self) -> list[Placement]:
        """With new forecasts. New shapes of tiles cost the workers new kernels."""
        last = self._last
        if not last or last.is_local:
            return []
        now = {(profile.id, profile.memory): profile for profile in self._profiles}
        used = {(m.id, m.memory) for s in last.placements if s.forecast for m in s.forecast.tiles}
        profiles = [profile for key, profile in now.items() if key in used]
        return (
            [self._placement(s.segment, profiles) for s in last.placements]
            if used <= now.keys()
            else []
        )

    def _candidates(self) -> Iterator[tuple[Request, Sequence[WorkerProfile]]]:
        for profiles in self._subsets():
            for home in {None, self._home(profiles) if self._may_stay else None}:
                for split, scale in _cuts(self._request, len(profiles)):
                    sizing = TileSizing(scale=scale)
                    yield self._request._replace(split=split, home=home, sizing=sizing), profiles

    def _subsets(self) -> list[Sequence[WorkerProfile]]:
        """All workers; those at the center; and the fastest few, if the weights' journeys cost
        more than further workers bring."""
        ranked = sorted(self._profiles, key=lambda profile: (profile.is_remote, -profile.flops))
        fastest = sorted(ranked, key=lambda profile: -profile.flops)
        trained = sum(node.nbytes for node in self._request.graph if _is_trained(node))

        def seconds(profiles: Sequence[WorkerProfile]) -> float:
            journeys = sum(1.5 * trained * profile.seconds_per_weight_byte for profile in profiles)
            return journeys + sum(self._efforts) / sum(profile.flops for profile in profiles)

        prefixes = [order[:n] for order in (ranked, fastest) for n in range(1, len(ranked) + 1)]
        near = [profile for profile in ranked if not profile.is_remote]
        subsets = [ranked, near, min(prefixes, key=seconds, default=[])]
        return list({frozenset(s): s for s in subsets if s}.values()) or [[NOMINAL_WORKER]]

    def _home(self, profiles: Sequence[WorkerProfile]) -> int | None:
        """The value from which on the master should compute: late layers may be mostly weights."""
        graph, whole = self._request.graph, sum(self._efforts)
        per_byte = sum(profile.seconds_per_weight_byte for profile in profiles)
        loss = 1 / self._local_flops - 1 / sum(profile.flops for profile in profiles)
        crossing, trained = set(self._request.wanted), set[int]()

        def traffic() -> float:
            nodes = (graph[value] for value in crossing if not graph[value].is_leaf)
            return sum(n.nbytes * (1 + n.grad) for n in nodes) * per_byte / len(profiles)

        best, saved, effort = (0.0, -1), traffic(), 0.0
        for value in reversed(range(len(graph))):
            if not graph[value].is_leaf and (effort := effort + self._efforts[value]) < whole / 2:
                new = {arg for arg in graph[value].args if _is_trained(graph[arg])} - trained
                trained |= new
                saved += sum(1.2 * graph[weight].nbytes * per_byte for weight in new)
                crossing = crossing - {value} | set(graph[value].args)
                best = max(best, (saved - effort * loss - traffic(), value))
        return best[1] if best[0] > 0.03 * whole / self._local_flops else None

    def _placements(self, request: Request, profiles: Sequence[WorkerProfile]) -> list[Placement]:
        """With tiles that fit these workers' memory."""
        profiles = profiles or [NOMINAL_WORKER]
        poorest, speed = min(profiles, key=lambda m: m.memory), sum(m.flops for m in profiles)
        shares = (max(round(16 * len(profiles) * profile.flops / speed), 1) for profile in profiles)
        is_even = max(m.flops for m in profiles) < 1.08 * min(m.flops for m in profiles)
        sizing = request.sizing._replace(
            size=len(profiles),
            all_gpus=all(profile.is_gpu for profile in profiles),
            shares=() if self._request.split or is_even else tuple(shares),
            keeps_tiles=self._keeps_tiles,
        )
        # A power of two, so that plans are found again in the cache.
        memory, before = 2 ** int(math.log2(poorest.memory * _TILE_MEMORY + 1)), math.inf
        while True:
            segments = partition(request._replace(sizing=sizing._replace(memory=memory)))
            need = max((cost.peak_bytes(s.program) for s in segments if s.split), default=0)
            is_smallest = need >= before and memory < need / 16
            if need <= poorest.memory * _TILE_MEMORY or is_smallest:
                break
            memory, before = memory / 2, need
        if need > poorest.memory:
            raise OutOfMemory(
                f"Even the smallest tile needs {readable_size(need)}, and {poorest.name} has "
                f"{readable_size(poorest.memory)}. Free some memory there, or try another split."
            )
        return [self._placement(segment, profiles) for segment in segments]

    def _placement(self, segment: Segment, profiles: Sequence[WorkerProfile]) -> Placement:
        if not segment.split:
            return self._local(segment, segment.reason)
        expected = forecast(segment.program, profiles, self._conditions)
        excess = self._calibration.excess(Placement(segment, expected)) * expected.seconds
        return Placement(segment, expected._replace(excess=excess))


def _is_trained(node: Node) -> bool:
    return node.op == WEIGHT and node.grad


def _evened(profiles: Sequence[WorkerProfile]) -> list[WorkerProfile]:
    """An explicit split gives equal work to workers that differ by little more than noise."""
    fastest = max((profile.flops for profile in profiles), default=0)
    like = {
        "flops": fastest,
        "bytes_per_second": max((m.bytes_per_second for m in profiles), default=0),
    }
    return [m._replace(**like) if m.flops > fastest / 2.2 else m for m in profiles]  # type: ignore[arg-type]


def _cuts(request: Request, workers: int) -> Iterator[tuple[Split, float]]:
    """The splits that may win, each with how many times the usual size its tiles are."""
    graph = request.graph
    if request.norm_group:
        yield "batch", 1
        return
    roles = ((node, RULES[node.op].roles(node)) for node in graph if not node.is_leaf)
    unknown = next((node.shape[0] for node in graph if not node.is_leaf and node.shape[1:]), 1)
    samples = next(
        (1 if r.batch is None else n.shape[r.batch] for n, r in roles if r.space), unknown
    )
    largest = max(node.nbytes for node in graph if node.op != WEIGHT)
    if samples > 1:
        yield "batch", 1
        if any(node.grad for node in graph):
            yield "batch", math.inf
    if samples < 4 * workers or largest / samples > 16 << 20:
        yield from (("space", scale) for scale in (1, 4, 16) if scale == 1 or largest > scale << 22)
    if max(node.nbytes for node in graph) > largest and not request.all_remote:
        yield "channel", 1
