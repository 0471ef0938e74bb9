"""Shortens the search for a graph like one that has been searched.

Searching a deep network takes seconds. So a new size takes the choice that won for a similar
graph, a graph that could not gain even on perfect workers is not searched until it repeats, and a
search that is repeated tries only the candidates that came close.
"""

import math
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from add_package.errors import OutOfMemory
from add_package.planning.plan import Calibration, Placement, Plan, total_seconds
from add_package.planning.profiler import Profiler
from add_package.planning.search import Search, Workers
from add_package.planning.track_record import TrackRecord
from add_package.tiling import cost
from add_package.tiling.graph import INPUT, WEIGHT, Graph, Node
from add_package.tiling.partition import Request, partition

# Graphs are similar if the bytes of their values are within this ratio. The sizes of tile that a
# search tries are as far apart.
_SIMILAR_RATIO = 4
# A choice is followed for this long. Its forecast is made anew each time, so only the ranking of
# the candidates ages, and a search of some seconds costs about 1%.
_CHOICE_SECONDS = 300.0
# A graph with fewer nodes is searched in about a tenth of a second, and gets the better reason.
_DEEP_NODES = 300
# A candidate that took more than this many times the winner's seconds is not tried again.
_CLOSE_RATIO = 1.5

Candidate = tuple[Request, Workers]


class Choice(NamedTuple):
    """The candidate that won a whole search, and then those that came close."""

    candidates: list[Candidate]
    # The calibration and conditions of the plan that came of it, without its placements.
    plan: Plan

    def suits(self, request: Request, profiles: Workers) -> bool:
        """Says whether a request with the same `structure` may follow it, on these workers."""
        ratio = _value_bytes(request.graph) / _value_bytes(self.candidates[0][0].graph)
        is_fresh = time.monotonic() - self.plan.made_at < _CHOICE_SECONDS
        is_same_cluster = identities(profiles) == identities(self.plan.profiles)
        return is_fresh and is_same_cluster and 1 / _SIMILAR_RATIO <= ratio <= _SIMILAR_RATIO


@dataclass(frozen=True)
class UnsearchedPlan(Plan):
    """A plan to stay local that was made without a search. It serves for one call."""

    # The least that the workers could take.
    ideal_seconds: float = 0.0

    @property
    def is_settled(self) -> bool:
        return False


def plan_without_search(
    request: Request, profiler: Profiler, device: torch.device
) -> UnsearchedPlan | None:
    """Returns a plan to stay local, for a deep graph that could not gain on perfect workers."""
    graph = request.graph
    if not is_deep(graph) or request.split or request.all_remote or not profiler.profiles():
        return None
    effort = sum(cost.node_efforts(graph, cost.CPU_PLAIN))
    if profiler.is_trivial(effort) or cost.plain_peak(graph) > profiler.master_memory(device):
        return None
    effort = effort if device.type == "cpu" else sum(cost.node_efforts(graph, cost.GPU))
    local = effort / profiler.master_flops(device, torch.get_num_threads())
    weights = sum(node.nbytes for node in graph if node.op == WEIGHT)
    overhead = profiler.recording_seconds(len(graph), weights)
    if overhead < local:  # Otherwise no speed of the workers matters.
        profiler.probe()
    profiles = profiler.profiles()
    ideal = _ideal_seconds(graph, profiles)
    if overhead + ideal < local:
        return None
    reason = f"recording it and the workers' arithmetic would take {overhead + ideal:.3g} s, "
    reason += f"against {local:.3g} s here"
    segments, calibration = partition(request._replace(local_from=0)), Calibration()
    placements = [Placement(segment.on_master(reason)) for segment in segments]
    conditions = calibration, calibration.basis, TrackRecord(), profiles
    return UnsearchedPlan(placements, *conditions, overhead, local, ideal_seconds=ideal)


def _ideal_seconds(graph: Graph, profiles: Workers) -> float:
    """Returns the time of all workers together, with no halos, no link and no cache misses."""
    machines = {profile.machine for profile in profiles}
    cached = {machine: machine._replace(per_byte=machine.per_cached_byte) for machine in machines}
    efforts = {machine: sum(cost.node_efforts(graph, cached[machine])) for machine in machines}
    rate = sum(profile.flops / efforts[profile.machine] for profile in profiles)
    return 1 / rate if rate else math.inf


class ShortSearch(Search):
    """A search that tries only the candidates of an earlier `choice`, if it is given one.

    A new graph takes over that choice's calibration, and tries only its winner.
    """

    def __init__(
        self,
        request: Request,
        profiler: Profiler,
        device: torch.device,
        wire: torch.dtype | None,
        last: Plan | None,
        measure: bool,
        inputs: Sequence[torch.Tensor],
        choice: Choice | None,
    ) -> None:
        if choice and not last:
            last = replace(choice.plan, record=TrackRecord())  # Those seconds were of another size.
            choice = choice._replace(candidates=choice.candidates[:1])
        super().__init__(request, profiler, device, wire, last, measure, inputs)
        self._choice = choice
        self._tried: list[tuple[list[Placement], Candidate]] = []

    @property
    def contenders(self) -> list[Candidate]:
        """Lists the best candidates of a whole search, fastest first. A short one has none."""
        rivals = [placements for placements, _ in self._tried]
        timed = [
            (total_seconds(p), c) for p, c in self._tried if not self._wastes_memory(p, rivals)
        ]
        ranked = sorted(timed, key=lambda tried: tried[0])
        close = [found for seconds, found in ranked if seconds <= _CLOSE_RATIO * ranked[0][0]]
        return [] if self._choice or self._request.split else close

    def _fastest(self) -> list[Placement]:
        try:
            return super()._fastest()
        except OutOfMemory:
            if not self._choice:
                raise
        self._choice = None  # Another candidate may fit.
        return super()._fastest()

    def _candidates(self) -> Iterator[Candidate]:
        if not self._choice:
            yield from super()._candidates()
            return
        current = {profile.id: profile for profile in self._profiles}
        for request, earlier in self._choice.candidates:
            workers = [current.get(profile.id, profile) for profile in earlier]
            yield request._replace(graph=self._request.graph), workers

    def _fitted(self, request: Request, profiles: Workers) -> list[Placement]:
        placements = super()._fitted(request, profiles)
        self._tried.append((placements, (request, profiles)))
        return placements


def is_deep(graph: Graph) -> bool:
    """Says whether a graph takes long to search, and its programs take megabytes."""
    return len(graph) >= _DEEP_NODES


def structure(request: Request) -> Hashable:
    """Returns a request without the sizes of its images. A wrong match costs only speed.

    The size of the batch is a part of it, because it decides which splits there are.
    """

    def form(node: Node) -> Hashable:
        sizes = node.shape if node.op == WEIGHT else node.shape[:1] if node.op == INPUT else ()
        return node.op, node.args, node.dtype, node.grad, len(node.shape), sizes

    return request._replace(graph=()), *map(form, request.graph)


def identities(profiles: Workers) -> list[tuple[str, int]]:
    """Returns what a plan needs to stay the same in its workers."""
    return [(profile.id, profile.memory) for profile in profiles]


def _value_bytes(graph: Graph) -> int:
    return max(sum(node.nbytes for node in graph if node.op != WEIGHT), 1)
