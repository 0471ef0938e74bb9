"""Keeps programs and their weights on a worker's device, so that each is fetched only once."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch

from add_package import system
from add_package.storage.memory_cache import MemoryCache
from add_package.tiling import precision
from add_package.tiling.inference_kernels import SharedFilters, Shortcuts, shortcuts
from add_package.tiling.program import Program
from add_package.tiling.regions import Part
from add_package.wire.blob import Ref, batched_by_size
from add_package.wire.tensors import decode
from add_package.worker.devices import Device
from add_package.worker.handler import JobInputs, LiveDigests

# The programs that are kept for one set of weights. A model has one for each size of input, and
# loading one again fetches nothing.
_MOST_PROGRAMS = 16
# Weights are fetched in groups of this size. Each costs a round trip, and is kept once it is whole.
_GROUP_BYTES = 8 << 20


class LoadedProgram:
    """A program, with those of its weights that are on the device so far."""

    def __init__(
        self,
        program: Program,
        manifest: dict[int, Any],
        device: Device,
        shared_filters: SharedFilters,
    ) -> None:
        """The manifest says, for each weight, which blob holds which region of it."""
        self.program, self.device, self._shared_filters = program, device, shared_filters
        self.manifest = {value: (Ref(*ref), region) for value, (ref, region) in manifest.items()}
        # Filled by the fetching thread, as stages need them.
        self.arrived: dict[int, torch.Tensor] = {}
        self._weights: dict[int, Part] = {}

    @property
    def weights(self) -> dict[int, Part]:
        """The weights that have arrived, as autograd leaves. Only the computing thread asks."""
        for value in self.arrived.copy().keys() - self._weights.keys():
            node, tensor = self.program.graph[value], self.arrived[value].to(self.device.torch)
            leaf = tensor.detach().requires_grad_(node.grad)
            self._weights[value] = Part(leaf, self.manifest[value][1], node.shape)
        return self._weights

    @cached_property
    def shortcuts(self) -> Shortcuts:
        """The fused and repacked ops that inference uses, made once for these weights."""
        return shortcuts(self.program, self.weights, self._shared_filters)


class _WeightSet(NamedTuple):
    """A manifest, with the programs that read its weights."""

    table: dict[int, Any]
    programs: MemoryCache


class RunJob(Protocol):
    """What every job of a run names."""

    @property
    def program(self) -> Ref: ...
    @property
    def manifest(self) -> Ref: ...
    @property
    def precision(self) -> tuple[Any, ...]: ...


class ProgramCache:
    """Loads programs and their weights onto a device, and keeps them by their content's hash.

    Weights outlive their master, for a script's next run. They then wait in the host's memory, so
    that an idle worker holds none of a GPU's.
    """

    def __init__(self, device: Device, budget: int) -> None:
        self._device, self._cache = device, MemoryCache(budget, outlives_masters=not device.is_gpu)
        self._on_host = MemoryCache(
            min(budget, system.available_memory() // 4), outlives_masters=True
        )
        self._filters: SharedFilters = weakref.WeakValueDictionary()
        # Two threads load. The blobs that one of them is fetching, the other waits for.
        self._fetching: set[Ref] = set()
        self._changed = threading.Condition()

    def load(self, job: RunJob, stages: int, inputs: JobInputs) -> LoadedProgram:
        """Returns a program with the weights of its first `stages`. It fetches what is missing."""
        with self._alone_with({job.manifest}):
            table, programs = self._weight_set(job.manifest, inputs)
            if not (loaded := programs.get(key := (job.program.digest, "loaded"), inputs.master)):
                found = self._cached([job.program], "program", inputs, Program.from_data)
                decoded = found[job.program]
                device = self._device.for_dtypes({node.dtype for node in decoded.graph})
                loaded = LoadedProgram(decoded, table, device, self._filters)
                programs.put(key, inputs.master, loaded, 1)
        upload = partial(loaded.device.upload_weight, has_tf32=precision.allows_tf32(job.precision))
        wanted = loaded.program.weights_before(stages)
        lacking = (v for v in wanted if v in loaded.manifest and v not in loaded.arrived)
        for group in batched_by_size(lacking, lambda v: loaded.manifest[v][0].size, _GROUP_BYTES):
            with self._alone_with({loaded.manifest[value][0] for value in group}):
                refs = {v: loaded.manifest[v][0] for v in group if v not in loaded.arrived}
                tensors = self._cached(refs.values(), str(loaded.device.torch), inputs, upload)
                loaded.arrived.update({value: tensors[ref] for value, ref in refs.items()})
        return loaded

    @contextlib.contextmanager
    def _alone_with(self, refs: set[Ref]) -> Iterator[None]:
        """Waits until no other thread is fetching one of these blobs, and keeps the others off."""
        with self._changed:
            self._changed.wait_for(lambda: self._fetching.isdisjoint(refs))
            self._fetching |= refs
        try:
            yield
        finally:
            with self._changed:
                self._fetching -= refs
                self._changed.notify_all()

    def sweep(self, live_digests: LiveDigests) -> None:
        """Drops what its master has let go of."""
        for cache in (self._cache, self._on_host):
            cache.sweep(live_digests)

    def _weight_set(self, manifest: Ref, inputs: JobInputs) -> _WeightSet:
        key = manifest.digest, "manifest"
        if not (found := self._cache.get(key, inputs.master)):
            table = decode(self._fetch([manifest], inputs)[manifest])
            found = _WeightSet(table, MemoryCache(_MOST_PROGRAMS, outlives_masters=True))
            # Its programs keep the weights alive, and share the packed copy that inference makes.
            size = sum(Ref(*ref).size for ref, _ in table.values())
            self._cache.put(key, inputs.master, found, size)
        return found

    def _cached(
        self, refs: Iterable[Ref], form: str, inputs: JobInputs, load: Callable[[Any], Any]
    ) -> dict[Ref, Any]:
        """Returns what `load` makes of each blob. The cache keeps that under the name `form`."""
        found = {ref: self._cache.get((ref.digest, form), inputs.master) for ref in refs}
        for ref, data in self._fetch([r for r in found if found[r] is None], inputs).items():
            found[ref] = load(decode(data))
            self._cache.put((ref.digest, form), inputs.master, found[ref], ref.size)
        return found

    def _fetch(self, refs: list[Ref], inputs: JobInputs) -> dict[Ref, memoryview]:
        """Returns blobs. For a GPU, the host's memory keeps a copy of each."""
        if not self._device.is_gpu:
            return inputs.fetch_shared(refs)
        found = {ref: self._on_host.get((ref.digest, ""), inputs.master) for ref in refs}
        for ref, data in inputs.fetch_shared([r for r in found if found[r] is None]).items():
            found[ref] = data
            self._on_host.put((ref.digest, ""), inputs.master, data, ref.size)
        return found
