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
from add_package.master.choice import Choice, Lessons, Step, total_seconds
from add_package.master.forecast import TRY_TRAIN_EPOCH, Conditions, forecast, limit_of
from add_package.master.report import readable_size
from add_package.master.speeds import ANYBODY, Member, Speeds, masters_flops
from add_package.tiling import cost
from add_package.tiling.axes import Split
from add_package.tiling.graph import WEIGHT, Node
from add_package.tiling.plan import Request, Segment, plan
from add_package.tiling.rule import RULES
from add_package.tiling.sizing import Crew

# Less effort than this is done on any CPU before a job would be back. No probe is needed to know.
_TRIVIAL_EFFORT = 5e8
_TOO_LIGHT = "its run of layers has too little arithmetic to be worth sending"
# Spreading must promise to take less than this share of the time, and so must a new plan.
_WORTH_SPREADING, _WORTH_CHANGING = 0.9, 0.95
# The share of a worker's memory that one tile may need. The rest is for caches and prefetching.
_TILE_MEMORY = 0.5
# The master's own effort, for each node that it records and each byte of weights that it compares.
_RECORDING_EFFORT, _COMPARING_EFFORT = 1e7, 8


class Search:
    def __init__(
        self,
        request: Request,
        speeds: Speeds,
        device: torch.device,
        wire: torch.dtype | None,
        last: Choice | None,
        measure: bool,
    ) -> None:
        self._request, self._last, self._keeps_tiles = request, last, speeds.is_own_cluster
        self._lessons = lessons = last.lessons if last else Lessons()
        graph, values = request.graph, range(len(request.graph))
        self._machine = cost.CPU_PLAIN if device.type == "cpu" else cost.GPU
        self._efforts = [cost.node_effort(graph, value, self._machine).total for value in values]
        self._may_stay = request.split is None and not request.all_remote
        on_cpu = sum(cost.node_effort(graph, value, cost.CPU_PLAIN).total for value in values)
        self._is_trivial = self._may_stay and on_cpu < _TRIVIAL_EFFORT
        self._local_flops = self._cpu_flops = math.inf
        if measure or (request.split is None and not self._is_trivial):
            speeds.probe()
            threads = torch.get_num_threads()
            self._local_flops = masters_flops(device, threads) / lessons.local_factor
            self._cpu_flops = masters_flops(torch.device("cpu"), threads) / threads
        self._members = speeds.members()
        size = max(
            (node.dtype.itemsize for node in graph if node.dtype.is_floating_point), default=4
        )
        self._conditions = Conditions(
            lessons.compute_factor,
            min(wire.itemsize / size, 1) if wire else 1,
            # Weights that do not change travel once, and a model is seldom called only once.
            1 / (8 + lessons.calls),
        )

    def run(self) -> Choice:
        request, local_seconds = self._request, sum(self._efforts) / self._local_flops
        weights = sum(node.nbytes for node in request.graph if node.op == WEIGHT)
        overhead = len(request.graph) * _RECORDING_EFFORT + weights * _COMPARING_EFFORT
        overhead /= self._cpu_flops
        choice = partial(
            Choice,
            lessons=self._lessons,
            basis=self._lessons.basis,
            members=self._members,
            overhead=overhead,
            local_seconds=local_seconds,
        )
        if self._is_trivial:
            return choice(self._at_home(_TOO_LIGHT))
        if request.split:
            return choice(self._steps(request, _evened(self._members)))
        try:
            best = self._best()
        except OutOfMemory as error:
            if (
                not self._may_stay
                or sum(n.nbytes for n in request.graph) > system.available_memory()
            ):
                raise
            return choice(self._at_home(f"no worker can hold it ({error})"))
        forecasts, seconds = (
            [s.forecast for s in best if s.forecast],
            overhead + total_seconds(best),
        )
        margin = 1 if self._last and not self._last.is_local else _WORTH_SPREADING
        if not self._may_stay or (forecasts and seconds < margin * local_seconds):
            return choice(best)
        if not forecasts:
            return choice(self._at_home(_TOO_LIGHT))
        reason = (
            f"the workers would take {seconds:.3g} s, against {local_seconds:.3g} s here, "
            f"{'too small a gain to rely on, ' * (seconds < local_seconds)}"
            f"limited by {limit_of(forecasts)}"
        )
        is_training = any(step.segment.program.has_backward for step in best)
        if is_training and "link" in limit_of(forecasts):
            reason += f". {TRY_TRAIN_EPOCH}"
        return choice(self._at_home(reason), refused=best)

    def _at_home(self, reason: str) -> list[Step]:
        return [self._local(s, reason) for s in plan(self._request._replace(home=0))]

    def _local(self, segment: Segment, reason: str) -> Step:
        seconds = cost.effort(segment.program, self._machine).total / self._local_flops
        return Step(segment.at_home(reason), None, seconds)

    def _best(self) -> list[Step]:
        found, failure = [], None
        for request, members in self._candidates():
            try:
                found.append(self._steps(request, members))
            except OutOfMemory as error:
                failure = error
        if failure and not found:
            raise failure
        if self._may_stay:
            found += [
                steps
                for steps in map(self._without_losers, found)
                if any(s.forecast for s in steps)
            ]
        best, last = min(found, key=total_seconds), self._last_steps()
        return (
            last if last and _WORTH_CHANGING * total_seconds(last) < total_seconds(best) else best
        )

    def _without_losers(self, steps: list[Step]) -> list[Step]:
        pairs = ((step, self._local(step.segment, _TOO_LIGHT)) for step in steps)
        return [min(pair, key=lambda step: step.seconds) for pair in pairs]

    def _last_steps(self) -> list[Step]:
        """With new forecasts. New shapes of tiles cost the workers new kernels."""
        last = self._last
        if not last or last.is_local:
            return []
        now = {(member.id, member.memory): member for member in self._members}
        used = {(m.id, m.memory) for s in last.steps if s.forecast for m in s.forecast.tiles}
        members = [member for key, member in now.items() if key in used]
        return [self._step(s.segment, members) for s in last.steps] if used <= now.keys() else []

    def _candidates(self) -> Iterator[tuple[Request, Sequence[Member]]]:
        for members in self._subsets():
            for home in {None, self._home(members) if self._may_stay else None}:
                for split, scale in _cuts(self._request, len(members)):
                    crew = Crew(scale=scale)
                    yield self._request._replace(split=split, home=home, crew=crew), members

    def _subsets(self) -> list[Sequence[Member]]:
        """All workers; those at the center; and the fastest few, if the weights' journeys cost
        more than further workers bring."""
        ranked = sorted(self._members, key=lambda member: (member.is_remote, -member.flops))
        fastest = sorted(ranked, key=lambda member: -member.flops)
        trained = sum(node.nbytes for node in self._request.graph if _is_trained(node))

        def seconds(members: Sequence[Member]) -> float:
            journeys = sum(1.5 * trained * member.seconds_per_weight_byte for member in members)
            return journeys + sum(self._efforts) / sum(member.flops for member in members)

        prefixes = [order[:n] for order in (ranked, fastest) for n in range(1, len(ranked) + 1)]
        near = [member for member in ranked if not member.is_remote]
        subsets = [ranked, near, min(prefixes, key=seconds, default=[])]
        return list({frozenset(s): s for s in subsets if s}.values()) or [[ANYBODY]]

    def _home(self, members: Sequence[Member]) -> int | None:
        """The value from which on the master should compute: late layers may be mostly weights."""
        graph, whole = self._request.graph, sum(self._efforts)
        per_byte = sum(member.seconds_per_weight_byte for member in members)
        loss = 1 / self._local_flops - 1 / sum(member.flops for member in members)
        crossing, trained = set(self._request.wanted), set[int]()

        def traffic() -> float:
            nodes = (graph[value] for value in crossing if not graph[value].is_leaf)
            return sum(n.nbytes * (1 + n.grad) for n in nodes) * per_byte / len(members)

        best, saved, effort = (0.0, -1), traffic(), 0.0
        for value in reversed(range(len(graph))):
            if not graph[value].is_leaf and (effort := effort + self._efforts[value]) < whole / 2:
                new = {arg for arg in graph[value].args if _is_trained(graph[arg])} - trained
                trained |= new
                saved += sum(1.2 * graph[weight].nbytes * per_byte for weight in new)
                crossing = crossing - {value} | set(graph[value].args)
                best = max(best, (saved - effort * loss - traffic(), value))
        return best[1] if best[0] > 0.03 * whole / self._local_flops else None

    def _steps(self, request: Request, members: Sequence[Member]) -> list[Step]:
        """With tiles that fit these workers' memory."""
        members = members or [ANYBODY]
        poorest, speed = min(members, key=lambda m: m.memory), sum(m.flops for m in members)
        shares = (max(round(16 * len(members) * member.flops / speed), 1) for member in members)
        is_even = max(m.flops for m in members) < 1.08 * min(m.flops for m in members)
        crew = request.crew._replace(
            size=len(members),
            all_gpus=all(member.is_gpu for member in members),
            shares=() if self._request.split or is_even else tuple(shares),
            keeps_tiles=self._keeps_tiles,
        )
        # A power of two, so that plans are found again in the cache.
        memory, before = 2 ** int(math.log2(poorest.memory * _TILE_MEMORY + 1)), math.inf
        while True:
            segments = plan(request._replace(crew=crew._replace(memory=memory)))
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
        return [self._step(segment, members) for segment in segments]

    def _step(self, segment: Segment, members: Sequence[Member]) -> Step:
        if not segment.split:
            return self._local(segment, segment.reason)
        expected = forecast(segment.program, members, self._conditions)
        excess = self._lessons.excess(Step(segment, expected)) * expected.seconds
        return Step(segment, expected._replace(excess=excess))


def _is_trained(node: Node) -> bool:
    return node.op == WEIGHT and node.grad


def _evened(members: Sequence[Member]) -> list[Member]:
    """An explicit split gives equal work to workers that differ by little more than noise."""
    fastest = max((member.flops for member in members), default=0)
    like = {
        "flops": fastest,
        "bytes_per_second": max((m.bytes_per_second for m in members), default=0),
    }
    return [m._replace(**like) if m.flops > fastest / 2.2 else m for m in members]  # type: ignore[arg-type]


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
