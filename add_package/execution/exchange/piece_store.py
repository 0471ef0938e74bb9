"""Keeps the pieces of bands on a worker: on its device, in its host's memory, or on its disk.

A band goes through its pieces in order, stage after stage. So what fits stays where it is, and
only the rest is parked. Evicting the oldest piece would park every one of them in turn.
"""

import tempfile
import weakref
from collections.abc import Hashable
from functools import cached_property
from itertools import count
from pathlib import Path

import torch

from add_package import system
from add_package.errors import Error
from add_package.storage import files
from add_package.wire.tensors import decode, encode

# The share of the host's free memory that may hold what a GPU has no room for.
_HOST_SHARE = 0.25
# Autograd's graphs may fill the device's budget up to this share. The rest is for pieces, which
# cost more to park than a graph costs to compute again.
_RESERVABLE_SHARE = 0.75
# A piece is often a view, which keeps its tile's halo alive. Beyond this ratio it is copied out.
_MOST_STORAGE_RATIO = 1.5


class Budget:
    """The bytes that all of a worker's stores together may keep in memory, and their folder."""

    def __init__(self, device: torch.device, size: int, folder: Path | None) -> None:
        self.folder = folder
        self.on_device = size
        self.on_host = 0 if device.type == "cpu" else int(system.available_memory() * _HOST_SHARE)
        # A store's bytes are free again when it is gone.
        self.stores: weakref.WeakSet[PieceStore] = weakref.WeakSet()


class PieceStore:
    """The pieces of one band, which go with it. `tiling.exchange.band.Store` says what it does."""

    def __init__(self, budget: Budget, device: torch.device) -> None:
        self._budget, self.device = budget, device
        self._entries: dict[Hashable, torch.Tensor | Path] = {}
        # The bytes of what is in memory, by key and in all.
        self._on_device: dict[Hashable, int] = {}
        self._on_host: dict[Hashable, int] = {}
        self._device_bytes = self._host_bytes = 0
        self._file_numbers = count()
        budget.stores.add(self)

    def put(self, key: Hashable, tensor: torch.Tensor) -> None:
        self.drop(key)
        size, budget = tensor.nbytes, self._budget
        if tensor.untyped_storage().nbytes() > _MOST_STORAGE_RATIO * size:
            tensor = tensor.clone()
        if self._take(key, size, budget.on_device):
            self._entries[key] = tensor.to(self.device)
        elif size + sum(store._host_bytes for store in budget.stores) <= budget.on_host:
            self._entries[key], self._on_host[key] = tensor.cpu(), size
            self._host_bytes += size
        else:
            self._entries[key] = self._write(tensor)

    def get(self, key: Hashable) -> torch.Tensor | None:
        entry = self._entries.get(key)
        # A file is mapped, so a tile that reads only the border of a piece loads only that.
        return decode(files.mapped(entry)) if isinstance(entry, Path) else entry

    def drop(self, key: Hashable) -> None:
        self._device_bytes -= self._on_device.pop(key, 0)
        self._host_bytes -= self._on_host.pop(key, 0)
        if isinstance(entry := self._entries.pop(key, None), Path):
            files.remove(entry)

    def reserve(self, key: Hashable, size: int) -> bool:
        return self._take(key, size, self._budget.on_device * _RESERVABLE_SHARE)

    def _take(self, key: Hashable, size: int, limit: float) -> bool:
        if size + sum(store._device_bytes for store in self._budget.stores) > limit:
            return False
        self._on_device[key] = size
        self._device_bytes += size
        return True

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        if parent := self._budget.folder:
            parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=parent, ignore_cleanup_errors=True)
        weakref.finalize(self, folder.cleanup)
        return folder

    def _write(self, tensor: torch.Tensor) -> Path:
        path = Path(self._folder.name, str(next(self._file_numbers)))
        if not files.write(path, encode(tensor).buffers):
            raise Error(
                f"The activations do not fit in this worker's memory, and {path.parent} has no "
                "room for the rest. Free that disk, or set TMPDIR to a larger one there."
            )
        return path
