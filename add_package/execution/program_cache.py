"""A program with its weights, ready on the device. Fetched once, and cached by content hash."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any

import torch

from add_package.broker.worker_queue import Claim
from add_package.storage.memory_cache import MemoryCache
from add_package.tiling.inference import Shortcuts, shortcuts
from add_package.tiling.program import Program
from add_package.tiling.regions import Part
from add_package.tiling.rules.convolution import CONVOLUTIONS
from add_package.wire.blob import Ref
from add_package.wire.tensors import decode
from add_package.worker.devices import Device
from add_package.worker.handler import Fetch

# Fetches a master's blobs, by way of the host's shelf.
FromShelf = Callable[[str, Fetch, Iterable[Ref]], dict[Ref, memoryview]]


class LoadedProgram:
    def __init__(self, program: Program, manifest: dict[int, Any], device: Device) -> None:
        """The manifest says, for each weight, which blob holds which region of it."""
        self.program, self.device = program, device
        self.manifest = {value: (Ref(*ref), region) for value, (ref, region) in manifest.items()}
        # Filled by the fetching thread, as stages need them.
        self.arrived: dict[int, torch.Tensor] = {}
        self._weights: dict[int, Part] = {}

    @property
    def weights(self) -> dict[int, Part]:
        """Those that have arrived, for the computing thread."""
        for value in self.arrived.copy().keys() - self._weights.keys():
            node, tensor = self.program.graph[value], self.arrived[value].to(self.device.torch)
            leaf = tensor.detach().requires_grad_(node.grad)
            self._weights[value] = Part(leaf, self.manifest[value][1], node.shape)
        return self._weights

    @cached_property
    def filters(self) -> set[int]:
        """The weights that nothing but one convolution reads."""
        reads = Counter(arg for node in self.program.graph for arg in node.args)
        found = (node.args[1] for node in self.program.graph if node.op in CONVOLUTIONS)
        return {value for value in found if reads[value] == 1}

    @cached_property
    def shortcuts(self) -> Shortcuts:
        return shortcuts(self.program, self.weights)


class ProgramCache:
    def __init__(self, device: Device, budget: int, from_host_cache: FromShelf) -> None:
        self._device, self._from_host_cache = device, from_host_cache
        self.cache = MemoryCache(budget, outlives_masters=True)

    def load(self, claim: Claim, fetch: Fetch, stages: int) -> LoadedProgram:
        """With the weights of that many stages."""
        master, fetch = claim.master, partial(self._from_host_cache, claim.master, fetch)
        program_ref, manifest_ref = Ref(*claim.body["program"]), Ref(*claim.body["weights"])
        key = manifest_ref.digest, program_ref.digest
        if not (kit := self.cache.get(key, master)):
            programs = self._cached(master, [program_ref], "program", fetch, Program.from_data)
            program: Program = programs[program_ref]
            supported = all(self._device.supports(node.dtype) for node in program.graph)
            manifest = decode(fetch([manifest_ref])[manifest_ref])
            kit = LoadedProgram(program, manifest, self._device if supported else Device("cpu"))
            # It keeps its weights alive, and inference makes a packed copy of them.
            self.cache.put(key, master, kit, sum(ref.size for ref, _ in kit.manifest.values()))
        wanted = kit.manifest.keys() & kit.program.weights_before(stages)
        refs = {value: kit.manifest[value][0] for value in wanted - kit.arrived.keys()}
        form, upload = str(kit.device.torch), kit.device.upload_weight
        tensors = self._cached(master, refs.values(), form, fetch, upload) if refs else {}
        kit.arrived.update({value: tensors[ref] for value, ref in refs.items()})
        return kit

    def _cached(
        self, master: str, refs: Iterable[Ref], form: str, fetch: Fetch, load: Callable[[Any], Any]
    ) -> dict[Ref, Any]:
        found = {ref: self.cache.get((ref.digest, form), master) for ref in refs}
        for ref, data in fetch([ref for ref, value in found.items() if value is None]).items():
            found[ref] = load(decode(data))
            self.cache.put((ref.digest, form), master, found[ref], ref.size)
        return found
