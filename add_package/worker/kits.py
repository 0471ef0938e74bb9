"""A program with its weights, ready on the device. Fetched once, and cached by content hash."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch

from add_package.tiling.inference import Shortcuts, shortcuts
from add_package.tiling.program import Program
from add_package.tiling.regions import Part
from add_package.wire.blob import Ref
from add_package.wire.tensors import decode
from add_package.worker.cache import Cache
from add_package.worker.devices import Device
from add_package.worker.handling import Fetch


class Kit:
    def __init__(self, program: Program, weights: dict[int, Part], device: Device) -> None:
        self.program, self.device, self._weights = program, device, weights

    @cached_property
    def weights(self) -> dict[int, Part]:
        """For the computing thread."""

        def leaf(value: int, tensor: torch.Tensor) -> torch.Tensor:
            grad = self.program.graph[value].grad
            return tensor.to(self.device.torch).detach().requires_grad_(grad)

        return {v: part._replace(tensor=leaf(v, part.tensor)) for v, part in self._weights.items()}

    @cached_property
    def shortcuts(self) -> Shortcuts:
        return shortcuts(self.program, self.weights)


class Kits:
    def __init__(self, device: Device, budget: int) -> None:
        self._device = device
        self.cache = Cache(budget, outlives_masters=True)

    def load(self, master: str, program_ref: Ref, manifest_ref: Ref, fetch: Fetch) -> Kit:
        """The manifest says, for each weight, which blob holds which region of it."""
        key = manifest_ref.digest, program_ref.digest
        if kit := self.cache.get(key, master):
            return kit
        programs = self._cached(master, [program_ref], "program", fetch, Program.from_data)
        program: Program = programs[program_ref]
        supported = all(self._device.supports(node.dtype) for node in program.graph)
        device = self._device if supported else Device("cpu")

        manifest = decode(fetch([manifest_ref])[manifest_ref])
        refs = {value: Ref(*ref) for value, (ref, _) in manifest.items()}
        tensors = self._cached(
            master, refs.values(), str(device.torch), fetch, device.upload_weight
        )
        weights = {
            value: Part(tensors[refs[value]], region, program.graph[value].shape)
            for value, (_, region) in manifest.items()
        }
        kit = Kit(program, weights, device)
        # It keeps its weights alive, and inference makes a packed copy of them.
        self.cache.put(key, master, kit, sum(ref.size for ref in refs.values()))
        return kit

    def _cached(
        self, master: str, refs: Iterable[Ref], form: str, fetch: Fetch, load: Callable[[Any], Any]
    ) -> dict[Ref, Any]:
        found = {ref: self.cache.get((ref.digest, form), master) for ref in refs}
        for ref, data in fetch([ref for ref, value in found.items() if value is None]).items():
            found[ref] = load(decode(data))
            self.cache.put((ref.digest, form), master, found[ref], ref.size)
        return found
