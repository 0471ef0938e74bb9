"""The worker's side of tiles: it computes one phase of one tile, and sums weight gradients.

A job asks for one phase of its tile, and names the list of what the earlier ones were given. A
worker that ran the earlier phases goes on from there. Any other replays them first, so the state
that a worker holds is never more than a cache.
"""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from add_package.broker.messages import Result
from add_package.execution.messages import (
    CollectJob,
    NoMemory,
    PreloadJob,
    Term,
    TileJob,
    TileResult,
    history_blob,
)
from add_package.execution.program_cache import LoadedProgram, ProgramCache
from add_package.storage.memory_cache import MemoryCache
from add_package.tiling import precision
from add_package.tiling.execute import Tensors, TileRun, add_gradients
from add_package.tiling.graph import WEIGHT
from add_package.tiling.program import Tile
from add_package.tiling.regions import volume
from add_package.tiling.sizing import CPU_STATE_BYTES
from add_package.wire.blob import Blob, Ref
from add_package.wire.compression import Compression
from add_package.wire.packing import unpack
from add_package.wire.tensors import decode, encode, narrowed
from add_package.worker.devices import Device, is_out_of_memory
from add_package.worker.devices.memory import empty_cache
from add_package.worker.handler import Handler, JobInputs, LiveDigests, Output
from add_package.worker.memory_share import MemoryShare

# For how long a worker that ran out of memory keeps less. The master's profiler waits as long.
_RECOVERY_SECONDS = 300.0

AnyJob = TileJob | PreloadJob | CollectJob


@dataclass
class _TileState:
    """A tile between two of its phases."""

    run: TileRun
    # Whether it keeps what backward needs, and about how many bytes it holds.
    grad: bool
    size: int
    # What each phase so far was given.
    done: list[Ref] = field(default_factory=list)


@dataclass
class _GradientSum:
    """Weight gradients, and the terms that they are the sum of."""

    gradients: Tensors = field(default_factory=dict)
    terms: set[Term] = field(default_factory=set)

    def add(self, term: Term, gradients: Tensors, filters: set[int]) -> None:
        """Adds a term, unless it has that one already."""
        if term not in self.terms:
            add_gradients(self.gradients, gradients, filters)
            self.terms.add(term)


class _Prepared(NamedTuple):
    master: str
    loaded: LoadedProgram
    state: _TileState | None
    # The phases to run, each with the tensors that it is given.
    phases: list[tuple[Ref, Tensors]]


class TileHandler(Handler[AnyJob, _Prepared | None]):
    """Runs tile jobs on one device, and the jobs that fetch weights and collect gradients."""

    job_types = TileJob, PreloadJob, CollectJob

    def __init__(self, device: Device, memory: MemoryShare, *, keeps_state: bool = True) -> None:
        self._device, self.programs = device, ProgramCache(device, memory.limit // 4)
        self._memory, self._keeps_state, self._recovers_at = memory, keeps_state, 0.0
        self._states = MemoryCache(self._state_bytes, outlives_masters=False)
        self._sums = MemoryCache(memory.limit // 4, outlives_masters=False)

    @property
    def _state_bytes(self) -> int:
        return self._memory.bytes // 2 if self._keeps_state else -1

    def prepare(self, job: AnyJob, inputs: JobInputs) -> _Prepared | None:
        """Brings a tile's weights and inputs to the device. It returns None if they do not fit."""
        if isinstance(job, PreloadJob):
            self.programs.load(job, job.stages, inputs)
        if not isinstance(job, TileJob):
            return None
        try:
            loaded = self.programs.load(job, job.phase + 1, inputs)
            state = self._resume(job, loaded)
            refs = [job.given]
            if job.phase and not state:
                refs[:0] = unpack(inputs.fetch([job.history])[job.history], list[Ref])
            blobs, upload = inputs.fetch(refs), loaded.device.upload
            phases = [(r, {v: upload(x) for v, x in decode(blobs[r]).items()}) for r in refs]
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return None
        return _Prepared(inputs.master, loaded, state, phases)

    def compute(self, job: AnyJob, prepared: _Prepared | None) -> Output:
        if isinstance(job, PreloadJob):
            return Output(Result())
        if isinstance(job, CollectJob):
            return _output(self._device, {}, self._sums.pop((job.sum_name, job.manifest)))
        try:
            if prepared:
                with prepared.loaded.device.computing():
                    return self._compute_tile(job, *prepared)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        return self._out_of_memory()  # Only here are the tensors of the traceback free.

    def encode(self, payload: tuple[Device, list[Tensors], Compression]) -> Blob:
        device, tables, level = payload
        return encode(
            [{value: device.download(x) for value, x in t.items()} for t in tables], level
        )

    def sweep(self, live_digests: LiveDigests) -> None:
        for cache in (self.programs, self._states, self._sums):
            cache.sweep(live_digests)

    def _resume(self, job: TileJob, loaded: LoadedProgram) -> _TileState | None:
        """Returns the tile's state, if this worker has one that the job can go on from."""
        state: _TileState | None = self._states.pop((job.run, job.tile))
        if not state or history_blob(state.done).ref != job.history:
            return None
        if job.phase >= len(loaded.program.stages) and not state.grad:
            return None
        return None if any(phase < len(state.done) for phase in job.summed) else state

    def _compute_tile(
        self,
        job: TileJob,
        master: str,
        loaded: LoadedProgram,
        state: _TileState | None,
        phases: list[tuple[Ref, Tensors]],
    ) -> Output:
        program, device = loaded.program, loaded.device
        precision.apply(job.precision, is_gpu=device.is_gpu)
        state = state or self._start(loaded, job.tile, len(phases) > len(program.stages))
        values: Tensors = {}
        for ref, sent in phases:
            phase = len(state.done)
            given = {
                v: x.to(device.torch, x.dtype if v in program.barriers else program.graph[v].dtype)
                for v, x in sent.items()
            }
            if phase < len(program.stages):
                values = state.run.forward(phase, given, loaded.weights)
            else:
                values = state.run.backward(program.schedule[phase], given)
                weights = {v: values.pop(v) for v in list(values) if program.graph[v].op == WEIGHT}
                if phase in job.summed:
                    self._add_to_sum(job, master, phase, weights, program.filters)
            state.done.append(ref)
        goes_on = len(state.done) < len(program.schedule if state.grad else program.stages)
        if goes_on and self._has_room(loaded, state.size):
            self._states.put((job.run, job.tile), master, state, state.size)
        wire = getattr(torch, job.wire) if job.wire else None
        values = {v: x if v in program.barriers else narrowed(x, wire) for v, x in values.items()}
        total = self._sums.pop((job.sum_name, job.manifest)) if job.send_sum else None
        # What a network computes has no palette, and a sum is not worth the wait for zlib.
        deflates = job.compression == Compression.DEFLATE and not total
        level = Compression.DEFLATE if deflates else Compression.NONE
        return _output(device, values, total, len(phases) > 1, level)

    def _start(self, loaded: LoadedProgram, tile: Tile, is_backward: bool) -> _TileState:
        """Begins a tile. It keeps what backward needs if that fits, and else recomputes it then."""
        program = loaded.program
        sizes = [
            volume(region) * program.graph[value].dtype.itemsize
            for value, region in program.layout(tile).held.items()
            if value not in loaded.manifest
        ]
        grad = is_backward or (program.has_backward and self._has_room(loaded, sum(sizes)))
        run = TileRun(program, tile, grad, None if program.has_backward else loaded.shortcuts)
        return _TileState(run, grad, sum(sizes) if grad else 2 * max(sizes))

    def _has_room(self, loaded: LoadedProgram, size: int) -> bool:
        """Whether a tile's state of this many bytes may be kept."""
        if time.monotonic() > self._recovers_at:
            self._states.resize(self._state_bytes)
        is_capped = not loaded.device.is_gpu and not loaded.program.barriers
        is_over_cap = is_capped and self._states.size + size > CPU_STATE_BYTES
        return self._states.has_room(size) and not is_over_cap

    def _add_to_sum(
        self, job: TileJob, master: str, phase: int, gradients: Tensors, filters: set[int]
    ) -> None:
        total = self._sums.pop((job.sum_name, job.manifest)) or _GradientSum()
        total.add((phase, job.tile), gradients, filters)
        size = sum(gradient.nbytes for gradient in total.gradients.values())
        self._sums.put((job.sum_name, job.manifest), master, total, size)

    def _out_of_memory(self) -> Output:
        """Drops all tiles' state, and keeps less for a while. The master will cut smaller ones."""
        self._states.resize(0)
        empty_cache(self._device.torch)
        free = self._device.memory()
        self._states.resize(min(free // 4, self._state_bytes))
        self._recovers_at = time.monotonic() + _RECOVERY_SECONDS
        return Output(NoMemory(free))


def _output(
    device: Device,
    values: Tensors,
    total: _GradientSum | None,
    replayed: bool = False,
    level: Compression = Compression.NONE,
) -> Output:
    """Waits for the device, and returns what the sending thread will download from it."""
    total = total or _GradientSum()
    tables = [
        {v: device.prepare_download(x) for v, x in t.items()} for t in (values, total.gradients)
    ]
    device.synchronize()
    return Output(TileResult(list(total.terms), replayed), (device, tables, level))
