"""Finds the fastest way to run a recorded graph.

For `split="auto"` it forecasts a few ways to cut the graph, each on a few sets of workers, against
leaving it on the master. For an explicit split it only fits the tiles into memory.

A forecast needs a partition, which is costly. So the candidates are picked by rough estimates on
the uncut graph, and only the forecasts decide between them.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch

from add_package.errors import OutOfMemory
from add_package.planning import exchange_forecast, forecast, link_compression, master_speed
from add_package.planning.plan import Calibration, Placement, Plan, forecasts_of, total_seconds
from add_package.planning.profiler import NOMINAL_WORKER, Profiler, WorkerProfile
from add_package.planning.track_record import TrackRecord, have_other_links
from add_package.reporting.sizes import readable_size
from add_package.tiling import cost
from add_package.tiling.axes import Split
from add_package.tiling.graph import WEIGHT
from add_package.tiling.partition import Request, Segment, partition
from add_package.tiling.rule import RULES
from add_package.tiling.sizing import CPU_STATE_BYTES, CPU_TILE_BYTES, TileSizing

_TOO_LIGHT = "its run of layers has too little arithmetic to be worth sending"
# Spreading must promise to take less than this share of the time, and so must a new plan. Forecasts
# are rough, and without a margin the plan would change back and forth.
WORTH_SPREADING, _WORTH_CHANGING = 0.9, 0.95
# Training on the center's own workers alone gains only by their kernels, which the forecast knows
# too roughly, and the first call takes twice as long.
_WORTH_TRAINING_BESIDE = 0.65
# Other hosts get their weights in the background if the center's workers have this share of the
# master's speed.
_WARM_UP_SPEED = 0.5
# Leaving the last layers on the master must promise to save this share of the local time. Less is
# not worth forecasting every split twice.
_WORTH_A_LOCAL_TAIL = 0.03
# How often a trained weight counts as crossing the link, before it is known how much computing
# hides: between the 2 transfers of a forecast and the 0.8 that are left of them at best.
_TYPICAL_TRANSFERS = 1.5
# The share of a worker's memory that one tile may need. The rest is for caches and prefetching.
_TILE_MEMORY = 0.5
# Bands that keep more than a CPU worker keeps of tiles must be this many times as fast as those.
_WORTH_MEMORY = 1.5
# Tiles are as small as they get once their need has stopped falling, and is this many times what
# was asked for. One halving alone may change nothing, since tile counts are rounded.
_HOPELESS_RATIO = 16
# Workers whose speeds are within this ratio get tiles of one size. Otherwise an average worker's
# tile has this many units. Both are coarse, so that noise seldom changes the shapes of tiles.
_EVEN_RATIO, _SHARE_UNITS = 1.08, 16
# An explicit split treats workers within this ratio of the fastest as equal. It is just over 2
# because timings on a busy computer drift up to twofold.
_NOISE_RATIO = 2.2
# A space split adds halos. It is tried only if there are fewer samples than this for each worker,
# which share out unevenly, or if one sample's largest value is far beyond the cache.
_FEW_SAMPLES, _LARGE_SAMPLE_BYTES = 4, 16 << 20
# The sizes of tile that a space split tries, as multiples of the usual one. Each doubles the sides
# of the one before, and so has less halo but fits the cache less well.
_SPACE_SCALES = (1, 4, 16)
# An explicit split moves at most this many times the fewest bytes through the master that it could.
# The links are not timed for it, so its forecasts must not be trusted with a slow one.
_MOST_TRAFFIC_RATIO = 1.3
# Describing a run's stages to the workers takes about this much, so an exchange must save more.
_NEGLIGIBLE_BYTES, _NEGLIGIBLE_SECONDS = 16 << 10, 0.1

Workers = Sequence[WorkerProfile]


class Search:
    """One search for a plan. `last` is the same graph's previous plan, whose calibration it keeps.

    Workers and the master are timed only if the choice depends on it, or if `measure` is set.
    `inputs` are the graph's, which show how well they compress.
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
    ) -> None:
        self._request, self._last, self._keeps_tiles = request, last, profiler.workers_keep_state
        self._calibration = calibration = last.calibration if last else Calibration()
        self._record, graph = last.record if last else TrackRecord(), request.graph
        self._machine = cost.CPU_PLAIN if device.type == "cpu" else cost.GPU
        self._efforts = cost.node_efforts(graph, self._machine)
        self._may_stay = request.split is None and not request.all_remote
        on_cpu = self._efforts if device.type == "cpu" else cost.node_efforts(graph, cost.CPU_PLAIN)
        self._is_trivial = self._may_stay and profiler.is_trivial(sum(on_cpu))
        self._fits_here = self._is_trivial or cost.plain_peak(graph) <= profiler.master_memory(
            device
        )
        self._local_flops, self._overhead = math.inf, 0.0
        if measure or (request.split is None and not self._is_trivial):
            profiler.probe()
            if not any(node.grad for node in graph):  # In training, the directions take turns.
                profiler.probe_medium()
            if last and last.may_stay and not self._record.local:  # No call has tested the figure.
                master_speed.recheck(device, torch.get_num_threads())
            flops = profiler.master_flops(device, torch.get_num_threads())
            self._local_flops = flops / calibration.local_factor
            weights = sum(node.nbytes for node in graph if node.op == WEIGHT)
            self._overhead = profiler.recording_seconds(len(graph), weights)
        self._local_seconds = sum(self._efforts) / self._local_flops
        self._listed = profiler.profiles()
        # The master keeps the outputs, and later gets their gradients and those of the weights.
        needs = sum(graph[value].nbytes * (1 + graph[value].grad) for value in request.wanted)
        needs += sum(node.nbytes for node in graph if node.is_trained)
        self._profiles = profiler.beside_master(self._listed, device, needs)
        if last and have_other_links(last.profiles, self._listed):
            calibration.forget_links()
        if last and last.is_local and self._record.expire(self._local_seconds, self._listed):
            calibration.forget_workers()
        level = link_compression.level_for(self._listed, profiler)
        share = link_compression.share_left(inputs, level) if not self._is_trivial else 1
        self._conditions = forecast.Conditions(
            calibration.compute_factor, wire, 1 / calibration.expected_calls, False, level, share
        )

    def run(self) -> Plan:
        """Returns the plan. Raises `OutOfMemory` if no computer can hold the smallest tile."""
        request, local = self._request, self._local_seconds
        if self._is_trivial:
            return self._local_plan(_TOO_LIGHT)
        if request.split:
            return self._plan(self._as_asked())
        try:
            best = self._fastest()
        except OutOfMemory as error:
            if self._may_stay and self._fits_here:
                return self._local_plan(f"no worker can hold it ({error})")
            raise
        forecasts, seconds = forecasts_of(best), self._overhead + total_seconds(best)
        margin = 1 if self._last and not self._last.is_local else WORTH_SPREADING
        if self._trains_only_beside_master(best):
            margin *= _WORTH_TRAINING_BESIDE
        if not self._weighs_staying:
            return self._plan(best)
        if forecasts and seconds < margin * local:
            plan = self._plan(best)
            if not (objection := plan.current_objection()):
                return plan
            spread = min(self._record.spread)
            reason = objection.value.format(spread=spread, local=local)
            return replace(self._local_plan(reason, refused=best), objection=objection)
        if not forecasts:
            return self._local_plan(_TOO_LIGHT)
        return self._local_plan(self._why_no_gain(best, seconds), refused=best)

    def _why_no_gain(self, best: Sequence[Placement], seconds: float) -> str:
        """Tells the user why even the best plan, which takes `seconds`, is not worth following."""
        forecasts, local = forecasts_of(best), self._local_seconds
        reason = f"the workers would take {seconds:.3g} s, against {local:.3g} s here, "
        reason += "too small a gain to rely on, " * (seconds < local)
        uses_others = any(profile.is_remote for expected in forecasts for profile in expected.tiles)
        if not uses_others and any(profile.is_remote for profile in self._profiles):
            return f"{reason}and sending a share to the other computers would take longer still"
        reason += f"limited by {(limit := forecast.limit_of(forecasts))}"
        if "link" in limit and any(placement.segment.program.has_backward for placement in best):
            reason += f". {forecast.TRY_TRAIN_EPOCH}"
        return reason

    @property
    def _weighs_staying(self) -> bool:
        """Says whether staying on the master is a choice.

        What the master cannot hold goes to the workers, however slow, if there are any.
        """
        return self._may_stay and (self._fits_here or not self._profiles)

    def _trains_only_beside_master(self, placements: Sequence[Placement]) -> bool:
        """Says whether a training step would go to one of several workers, at the center."""
        used = {profile for expected in forecasts_of(placements) for profile in expected.tiles}
        is_alone = len(used) == 1 < len(self._profiles) and not any(p.is_remote for p in used)
        return is_alone and any(p.segment.program.has_backward for p in placements)

    def _plan(self, placements: list[Placement], refused: Sequence[Placement] = ()) -> Plan:
        conditions = self._calibration, self._calibration.basis, self._record, self._listed
        seconds = self._overhead, self._local_seconds
        return Plan(placements, *conditions, *seconds, refused, self._weighs_staying)

    def _local_plan(self, reason: str, refused: Sequence[Placement] = ()) -> Plan:
        segments = partition(self._request._replace(local_from=0))
        return self._plan([self._on_master(segment, reason) for segment in segments], refused)

    def _as_asked(self) -> list[Placement]:
        """Fits the user's own split.

        Tiles exchange their borders only if recomputing them would send activations or large halos
        through the master, or is clearly slower.
        """
        request, profiles = self._request, _evened(self._profiles) or [NOMINAL_WORKER]
        sizings = [request.sizing, *(self._exchanges(profiles) if request.split == "space" else ())]
        found = self._all_fitted((request._replace(sizing=sizing), profiles) for sizing in sizings)
        most = _MOST_TRAFFIC_RATIO * min(map(_bytes_through_master, found)) + _NEGLIGIBLE_BYTES
        lean = [placements for placements in found if _bytes_through_master(placements) <= most]
        simplest = min(lean, key=lambda placements: len(forecasts_of(placements)))
        quickest = min(lean, key=total_seconds)
        is_clear = (
            total_seconds(quickest)
            < WORTH_SPREADING * total_seconds(simplest) - _NEGLIGIBLE_SECONDS
        )
        return quickest if is_clear else simplest

    def _exchanges(self, profiles: Workers) -> list[TileSizing]:
        """Returns the ways to exchange borders: waiting for them, or with tiles to hide them."""
        if not self._keeps_tiles or self._request.norm_group:
            return []
        ways = [False]
        if any(profile.is_remote for profile in profiles) and not self._request.tile:
            ways.append(True)
        return [exchange_forecast.sizing(profiles, overlaps) for overlaps in ways]

    def _fastest(self) -> list[Placement]:
        """Returns the candidate with the best forecast, or the last plan if that is nearly as good.

        Each candidate also competes with its slow segments moved to the master.
        """
        found = self._all_fitted(self._candidates())
        if self._weighs_staying:
            mixed = [list(map(self._or_on_master, placements)) for placements in found]
            found += filter(forecasts_of, mixed)
        best, last = min(found, key=total_seconds), self._last_placements()
        is_last_good = last and _WORTH_CHANGING * total_seconds(last) < total_seconds(best)
        return last if is_last_good else best

    def _last_placements(self) -> list[Placement]:
        """Returns the last plan with new forecasts, if its workers are unchanged.

        It is worth keeping, because new shapes of tiles cost the workers new kernels.
        """
        last = self._last.placements if self._last else []
        used = {(p.id, p.memory) for expected in forecasts_of(last) for p in expected.tiles}
        profiles = [p for p in self._profiles if (p.id, p.memory) in used]
        if not used or len(profiles) < len(used):
            return []
        return [self._place(placement.segment, profiles) for placement in last]

    def _candidates(self) -> Iterator[tuple[Request, Workers]]:
        for profiles in self._worker_sets():
            tails = {None, self._local_tail(profiles) if self._weighs_staying else None}
            ways = [(s, TileSizing(scale=n)) for s, n in _splits(self._request, len(profiles))]
            if any(split == "space" for split, _ in ways):
                ways += [("space", sizing) for sizing in self._exchanges(profiles)]
            for tail, (split, sizing) in product(tails, ways):
                yield self._request._replace(split=split, local_from=tail, sizing=sizing), profiles

    def _worker_sets(self) -> list[Workers]:
        """Returns all workers; those at the center; and the fastest few, if sending the weights
        costs more than further workers bring."""
        ranked = sorted(self._profiles, key=lambda profile: (profile.is_remote, -profile.flops))
        fastest = sorted(ranked, key=lambda profile: -profile.flops)
        trained = sum(node.nbytes for node in self._request.graph if node.is_trained)

        def seconds(profiles: Workers) -> float:
            sending = forecast.weight_seconds(_TYPICAL_TRANSFERS * trained, profiles)
            return sending + sum(self._efforts) / sum(profile.flops for profile in profiles)

        prefixes = [order[:n] for order in (ranked, fastest) for n in range(1, len(ranked) + 1)]
        near = [profile for profile in ranked if not profile.is_remote]
        subsets = [ranked, near, min(prefixes, key=seconds, default=[])]
        return list({frozenset(s): s for s in subsets if s}.values()) or [[NOMINAL_WORKER]]

    def _local_tail(self, profiles: Workers) -> int | None:
        """Returns the value from which on the master should compute, if there is one.

        Late layers may be mostly weights. Going backwards, each layer that the master takes saves
        sending its weights, costs slower computing, and changes which values cross the link. The
        master takes less than half of the effort.
        """
        graph, whole = self._request.graph, sum(self._efforts)
        per_byte = forecast.weight_seconds(1, profiles)
        transfers = forecast.TRAINED_TRANSFERS * (1 - forecast.HIDDEN_SHARE)
        loss = 1 / self._local_flops - 1 / sum(profile.flops for profile in profiles)
        crossing, trained = set(self._request.wanted), set[int]()

        def traffic() -> float:
            nodes = (graph[value] for value in crossing if not graph[value].is_leaf)
            return sum(n.nbytes * (1 + n.grad) for n in nodes) * per_byte / len(profiles)

        best, saved, effort = (0.0, -1), traffic(), 0.0
        for value in reversed(range(len(graph))):
            if not graph[value].is_leaf and (effort := effort + self._efforts[value]) < whole / 2:
                new = {arg for arg in graph[value].args if graph[arg].is_trained} - trained
                trained |= new
                saved += sum(transfers * graph[weight].nbytes * per_byte for weight in new)
                crossing = crossing - {value} | set(graph[value].args)
                best = max(best, (saved - effort * loss - traffic(), value))
        return best[1] if best[0] > _WORTH_A_LOCAL_TAIL * self._local_seconds else None

    def _all_fitted(self, candidates: Iterable[tuple[Request, Workers]]) -> list[list[Placement]]:
        """Returns the candidates that fit in memory, or raises why the last of them does not."""
        found, failure = [], None
        for request, profiles in candidates:
            try:
                found.append(self._fitted(request, profiles))
            except OutOfMemory as error:
                failure = error
        if failure and not found:
            raise failure
        return [placements for placements in found if not self._wastes_memory(placements, found)]

    def _wastes_memory(self, placements: list[Placement], rivals: list[list[Placement]]) -> bool:
        """Says whether its bands fill CPUs' memory, though one run of tiles is nearly as fast.

        A band keeps its share of the whole image, between stages and for backward. A tile that
        recomputes its halo can be dropped and computed again.
        """
        if not any(map(_fills_cpu_memory, placements)):
            return False
        most = _WORTH_MEMORY * total_seconds(placements)
        if self._weighs_staying:
            most = min(most, WORTH_SPREADING * self._local_seconds - self._overhead)
        single = (rival[0] for rival in rivals if len(rival) == 1 and rival[0].forecast)
        return any(not run.segment.exchange and run.seconds < most for run in single)

    def _fitted(self, request: Request, profiles: Workers) -> list[Placement]:
        """Partitions the graph into tiles that fit these workers' memory, and places them."""
        profiles = (
            exchange_forecast.in_band_order(profiles) if request.sizing.exchange else profiles
        )
        smallest, speeds = min(profiles, key=lambda p: p.memory), [p.flops for p in profiles]
        units, limit = _SHARE_UNITS * len(profiles), smallest.memory * _TILE_MEMORY
        shares = tuple(max(round(units * speed / sum(speeds)), 1) for speed in speeds)
        is_even = self._request.split or max(speeds) < _EVEN_RATIO * min(speeds)
        sizing = request.sizing._replace(
            workers=len(profiles),
            all_gpus=all(profile.is_gpu for profile in profiles),
            shares=() if is_even else shares,
            keeps_tiles=self._keeps_tiles,
        )
        # The memory is a power of two, so that partitions are found again in their cache.
        memory, before = 2 ** int(math.log2(limit + 1)), math.inf
        while True:
            segments = partition(request._replace(sizing=sizing._replace(memory=memory)))
            programs = (program for segment in segments for program in segment.tiled_programs)
            need = max((cost.footprint(p, cost.typical_tile(p)).peak for p in programs), default=0)
            if need <= limit or (need >= before and need > _HOPELESS_RATIO * memory):
                break
            memory, before = memory / 2, need
        if need > smallest.memory:
            raise OutOfMemory(
                f"Even the smallest tile needs {readable_size(need)}, and {smallest.name} has "
                f"{readable_size(smallest.memory)}. Free some memory there, or try another split."
            )
        return [self._place(segment, profiles) for segment in segments]

    def _place(self, segment: Segment, profiles: Workers) -> Placement:
        if not segment.split:
            return self._on_master(segment, segment.reason)
        program, graph = segment.program, self._request.graph
        beside = sum(profile.flops for profile in profiles if not profile.is_remote)
        may_warm_up = segment.split != "channel" and beside > _WARM_UP_SPEED * self._local_flops
        conditions = self._conditions._replace(may_warm_up=self._may_stay and may_warm_up)
        if not all(graph[segment.origins[value]].is_leaf for value in program.inputs):
            conditions = conditions._replace(input_share=1.0)
        if segment.exchange:
            expected = exchange_forecast.forecast(program, segment.exchange, profiles, conditions)
        else:
            expected = forecast.forecast(program, profiles, conditions)
        return Placement(segment, self._calibration.corrected(segment, expected))

    def _on_master(self, segment: Segment, reason: str) -> Placement:
        seconds = cost.effort(segment.program, self._machine).total / self._local_flops
        return Placement(segment.on_master(reason), None, seconds)

    def _or_on_master(self, placement: Placement) -> Placement:
        """Moves a segment to the master if that is faster."""
        local = self._on_master(placement.segment, _TOO_LIGHT)
        return local if local.seconds < placement.seconds else placement


def _fills_cpu_memory(placement: Placement) -> bool:
    """Says whether its bands keep more than tiles would. With barriers, those keep all they can."""
    exchange, expected = placement.segment.exchange, placement.forecast
    if not exchange or not expected or exchange.barriers:
        return False
    held = max(expected.footprint.kept, exchange_forecast.bytes_between_stages(exchange))
    return held > CPU_STATE_BYTES and not all(p.is_gpu for p in expected.tiles)


def _bytes_through_master(placements: Sequence[Placement]) -> float:
    return sum(each.traffic.inputs + each.traffic.outputs for each in forecasts_of(placements))


def _evened(profiles: Workers) -> Workers:
    """Gives workers that differ by little more than noise the same speed, and so equal work."""
    fastest = max((p.flops for p in profiles), default=0)
    link = max((p.bytes_per_second for p in profiles), default=0)
    evened = {p: p._replace(flops=fastest, bytes_per_second=link) for p in profiles}
    return [evened[p] if p.flops > fastest / _NOISE_RATIO else p for p in profiles]


def _splits(request: Request, workers: int) -> Iterator[tuple[Split, float]]:
    """Yields the splits that may win, each with how many times the usual size its tiles are."""
    graph = request.graph
    if request.norm_group:
        yield "batch", 1
        return
    # The first op that knows of space also knows the batch. Without one, it is dimension 0.
    roles = ((node, RULES[node.op].roles(node)) for node in graph if not node.is_leaf)
    batches = (1 if r.batch is None else node.shape[r.batch] for node, r in roles if r.space)
    leading = (node.shape[0] for node in graph if not node.is_leaf and node.shape[1:])
    samples = next(batches, next(leading, 1))
    largest = max(node.nbytes for node in graph if node.op != WEIGHT)
    if samples > 1:
        yield "batch", 1
        if any(node.grad for node in graph):
            yield "batch", math.inf
    if samples < _FEW_SAMPLES * workers or largest / samples > _LARGE_SAMPLE_BYTES:
        yield from (("space", s) for s in _SPACE_SCALES if s == 1 or largest > s * CPU_TILE_BYTES)
    # Cutting the filters pays only where a weight is larger than every activation.
    if max(node.nbytes for node in graph) > largest and not request.all_remote:
        yield "channel", 1
