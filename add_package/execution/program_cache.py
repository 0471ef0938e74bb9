"""Keeps programs and their weights on a worker's device, so that each is fetched only once."""

import weakref
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from add_package.storage.memory_cache import MemoryCache
from add_package.tiling.inference_kernels import SharedFilters, Shortcuts, shortcuts
from add_package.tiling.program import Program
from add_package.tiling.regions import Part
from add_package.wire.blob import Ref
from add_package.wire.tensors import decode
from add_package.worker.devices import Device
from add_package.worker.handler import JobInputs

# The programs that are kept for one set of weights. A model has one for each size of input, and
# loading one again fetches nothing.
_MOST_PROGRAMS = 16


class LoadedProgram:
    """A program, with those of its weights that are on the device so far."""

    def __init__(
        self,
        program: Program,
        manifest: dict[int, Any],
        device: Device,
        shared_filters: SharedFilters | None = None,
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


class ProgramCache:
    """Loads programs and their weights onto a device, and keeps them by their content's hash."""

    def __init__(self, device: Device, budget: int) -> None:
        self._device, self.cache = device, MemoryCache(budget, outlives_masters=True)
        self._filters: SharedFilters = weakref.WeakValueDictionary()

    def load(self, program: Ref, manifest: Ref, stages: int, inputs: JobInputs) -> LoadedProgram:
        """Returns a program with the weights of its first `stages`. It fetches what is missing."""
        (table, programs), key = self._weight_set(manifest, inputs), (program.digest, "loaded")
        if not (loaded := programs.get(key, inputs.master)):
            (decoded,) = self._cached([program], "program", inputs, Program.from_data).values()
            is_supported = all(self._device.supports(node.dtype) for node in decoded.graph)
            device = self._device if is_supported else Device("cpu")
            loaded = LoadedProgram(decoded, table, device, self._filters)
            programs.put(key, inputs.master, loaded, 1)
        wanted = loaded.manifest.keys() & loaded.program.weights_before(stages)
        refs = {value: loaded.manifest[value][0] for value in wanted - loaded.arrived.keys()}
        form, upload = str(loaded.device.torch), loaded.device.upload_weight
        tensors = self._cached(refs.values(), form, inputs, upload) if refs else {}
        loaded.arrived.update({value: tensors[ref] for value, ref in refs.items()})
        return loaded

    def _weight_set(self, manifest: Ref, inputs: JobInputs) -> _WeightSet:
        key = manifest.digest, "manifest"
        if not (found := self.cache.get(key, inputs.master)):
            table = decode(inputs.fetch_shared([manifest])[manifest])
            found = _WeightSet(table, MemoryCache(_MOST_PROGRAMS, outlives_masters=True))
            # Its programs keep the weights alive, and share the packed copy that inference makes.
            size = sum(Ref(*ref).size for ref, _ in table.values())
            self.cache.put(key, inputs.master, found, size)
        return found

    def _cached(
        self, refs: Iterable[Ref], form: str, inputs: JobInputs, load: Callable[[Any], Any]
    ) -> dict[Ref, Any]:
        """Returns what `load` makes of each blob. The cache keeps that under the name `form`."""
        found = {ref: self.cache.get((ref.digest, form), inputs.master) for ref in refs}
        for ref, data in inputs.fetch_shared([r for r in found if found[r] is None]).items():
            found[ref] = load(decode(data))
            self.cache.put((ref.digest, form), inputs.master, found[ref], ref.size)
        return found
