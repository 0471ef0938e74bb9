"""Tile jobs.

A job lists the blob that each of the tile's steps was given so far, and asks for the last step's
result. A worker that ran the earlier steps goes on from there. Any other replays them first, so
the state that a worker holds is never more than a cache.
"""

import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from add_package.broker.worker_queue import Claim
from add_package.execution.program_cache import FromShelf, LoadedProgram, ProgramCache
from add_package.storage.memory_cache import Key, MemoryCache
from add_package.tiling import precision
from add_package.tiling.execute import Tensors, TileRun
from add_package.tiling.graph import WEIGHT
from add_package.tiling.program import Tile
from add_package.tiling.regions import volume
from add_package.wire.blob import Blob, Ref
from add_package.wire.tensors import decode, encode, narrowed
from add_package.worker.devices import Device, is_out_of_memory
from add_package.worker.handler import Compute, Fetch, Finish

# Without barriers, a tile is cheap to compute again. A CPU's memory is also its user's.
_CPU_STATE_BYTES = 640 << 20
# Whatever took the memory away may have ended by then.
_RECOVERY_SECONDS = 300.0


@dataclass
class _State:
    run: TileRun
    grad: bool
    size: int
    done: list[Ref] = field(default_factory=list)


@dataclass
class _Sum:
    """Weight gradients, and the steps of tiles that they are the sum of."""

    gradients: Tensors = field(default_factory=dict)
    terms: set[tuple[int, Tile]] = field(default_factory=set)

    def add(self, term: tuple[int, Tile], gradients: Tensors, filters: set[int]) -> None:
        if term in self.terms:
            return
        for value, gradient in gradients.items():
            if value in self.gradients:
                self.gradients[value].add_(gradient)
            else:
                # Autograd may hand out one tensor as several gradients, but never a filter's.
                dtype = torch.promote_types(gradient.dtype, torch.float32)
                self.gradients[value] = gradient.to(dtype, copy=value not in filters)
        self.terms.add(term)


class TileJobs:
    def __init__(
        self, device: Device, memory: int, from_host_cache: FromShelf, *, keeps_tiles: bool = True
    ) -> None:
        """`memory` is this worker's share of the device's, in bytes."""
        self._kits = ProgramCache(device, memory // 4, from_host_cache)
        self._state_bytes, self._recovers_at = memory // 2 if keeps_tiles else -1, 0.0
        self._states = MemoryCache(self._state_bytes, outlives_masters=False)
        self._sums = MemoryCache(memory // 4, outlives_masters=False)
        self._device = device
        self.caches = [self._kits.cache, self._states, self._sums]

    def prepare_tile(self, claim: Claim, fetch: Fetch) -> Compute:
        started = time.perf_counter()
        try:
            compute = self._prepare(claim, fetch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return self._out_of_memory
        return partial(self._timed, compute, time.perf_counter() - started)

    def _timed(self, compute: Compute, fetch_seconds: float) -> Finish:
        started, finish = time.perf_counter(), None
        try:
            finish = compute()
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if not finish:  # Only now are the tensors of the traceback free.
            return self._out_of_memory()
        times = {"seconds": time.perf_counter() - started, "fetch_seconds": fetch_seconds}

        def finish_with_times() -> tuple[dict[str, Any], Blob | None]:
            body, payload = finish()
            return body | times, payload

        return finish_with_times

    def _out_of_memory(self) -> Finish:
        """The master will make smaller tiles. From now on, fewer of them are kept."""
        self._states.resize(0)
        body = {"free_memory": self._device.memory()}
        self._states.resize(min(body["free_memory"] // 4, self._state_bytes))
        self._recovers_at = time.monotonic() + _RECOVERY_SECONDS
        return lambda: (body, encode(None))

    def _prepare(self, claim: Claim, fetch: Fetch) -> Compute:
        body = claim.body
        kit = self._kits.load(claim, fetch, len(body["steps"]))
        steps = [Ref(*ref) for ref in body["steps"]]
        is_backward = len(steps) > len(kit.program.stages)
        state: _State | None = self._states.pop((body["run"], body["tile"]))
        if state and (state.done != steps[:-1] or (is_backward and not state.grad)):
            state = None
        if state and min(body["summed"], default=len(steps)) < len(state.done):
            state = None
        todo = steps[len(state.done) if state else 0 :]
        blobs = fetch(todo)
        given = [{v: kit.device.upload(t) for v, t in decode(blobs[ref]).items()} for ref in todo]
        return partial(self._compute, claim, kit, state, list(zip(todo, given, strict=True)))

    def prepare_preload(self, claim: Claim, fetch: Fetch) -> Compute:
        """Gets the weights of later stages while an earlier one computes."""
        self._kits.load(claim, fetch, claim.body["stages"])
        return lambda: lambda: ({}, None)

    def prepare_collect(self, claim: Claim, fetch: Fetch) -> Compute:
        """Sends the sum of weight gradients that this worker holds."""
        return lambda: _package(self._device, {}, self._sums.pop(_sum_key(claim)))

    def _compute(
        self,
        claim: Claim,
        kit: LoadedProgram,
        state: _State | None,
        todo: list[tuple[Ref, Tensors]],
    ) -> Finish:
        body, program = claim.body, kit.program
        precision.apply(body["precision"])
        state = state or self._start(kit, body["tile"], len(todo) > len(program.stages))
        results: Tensors = {}
        for ref, sent in todo:
            step = len(state.done)
            given = {
                value: tensor.to(
                    kit.device.torch,
                    tensor.dtype if value in program.barriers else program.graph[value].dtype,
                )
                for value, tensor in sent.items()
            }
            if step < len(program.stages):
                results = state.run.forward(step, given, kit.weights)
            else:
                results = state.run.backward(program.schedule[step], given)
                weights = {
                    v: results.pop(v) for v in list(results) if program.graph[v].op == WEIGHT
                }
                if step in body["summed"]:
                    self._add_to_sum(claim, (step, body["tile"]), weights, kit.filters)
            state.done.append(ref)

        goes_on = len(state.done) < (len(program.schedule) if state.grad else len(program.stages))
        if goes_on and self._has_room(kit, state.size):
            self._states.put((body["run"], body["tile"]), claim.master, state, state.size)
        wire = body["wire"] and getattr(torch, body["wire"])
        results = {v: t if v in program.barriers else narrowed(t, wire) for v, t in results.items()}
        total = self._sums.pop(_sum_key(claim)) if body["send_sum"] else None
        return _package(kit.device, results, total, replayed=len(todo) > 1)

    def _has_room(self, kit: LoadedProgram, size: int) -> bool:
        if time.monotonic() > self._recovers_at:
            self._states.resize(self._state_bytes)
        is_modest = kit.device.torch.type == "cpu" and not kit.program.barriers
        return self._states.has_room(size) and not (
            is_modest and self._states.size > _CPU_STATE_BYTES - size
        )

    def _start(self, kit: LoadedProgram, tile: Tile, is_backward: bool) -> _State:
        """Keeps what backward needs if that fits, and otherwise recomputes it then."""
        program, layout = kit.program, kit.program.layout(tile)
        sizes = [
            volume(region) * program.graph[value].dtype.itemsize
            for value, region in layout.held.items()
            if value not in kit.manifest
        ]
        grad = is_backward or (program.has_backward and self._has_room(kit, sum(sizes)))
        run = TileRun(program, tile, grad, None if program.has_backward else kit.shortcuts)
        return _State(run, grad, sum(sizes) if grad else 2 * max(sizes))

    def _add_to_sum(
        self, claim: Claim, term: tuple[int, Tile], gradients: Tensors, filters: set[int]
    ) -> None:
        total = self._sums.pop(_sum_key(claim)) or _Sum()
        total.add(term, gradients, filters)
        size = sum(gradient.nbytes for gradient in total.gradients.values())
        self._sums.put(_sum_key(claim), claim.master, total, size)


def _sum_key(claim: Claim) -> Key:
    return claim.body["sum"], claim.body["weights"]


def _package(
    device: Device, results: Tensors, total: _Sum | None, replayed: bool = False
) -> Finish:
    groups = {"values": results, "weights": total.gradients if total else {}}
    groups = {
        name: {v: device.hand_over(t) for v, t in group.items()} for name, group in groups.items()
    }
    device.finish()

    def finish() -> tuple[dict[str, Any], Blob]:
        on_host = {
            name: {v: device.download(t) for v, t in g.items()} for name, g in groups.items()
        }
        return {"terms": list(total.terms) if total else [], "replayed": replayed}, encode(on_host)

    return finish
