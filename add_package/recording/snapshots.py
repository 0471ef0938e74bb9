"""Private copies of the weights, so that each is hashed and sent only when it has changed.

PyTorch's version counter misses fused optimizers, `.data` and NumPy. So every call compares every
weight with its copy, bit for bit.
"""

import threading
import weakref
from collections.abc import Hashable

import numpy
import torch

from add_package.tiling.program import Program
from add_package.tiling.regions import Region, slices
from add_package.wire.blob import Blob
from add_package.wire.tensors import encode, flat_bytes, is_worth_pooling, memory_order, pooled_copy

# A copy is dropped when this many calls have not used it. Fewer would send the weights of a rarely
# taken branch again, and more would keep the memory of weights that are gone.
_IDLE_CALLS = 16
# `same_bits` compares this many words first, and the rest only if those are equal.
_GLANCE = 1024


class Snapshot:
    """A tensor's value at one moment."""

    def __init__(self, tensor: torch.Tensor, *, is_changing: bool = False) -> None:
        """A weight that `is_changing`, as in training, is not hashed: no worker can have it yet."""
        self._is_changing = is_changing
        with torch.inference_mode(False):
            if is_changing and is_worth_pooling(tensor):
                self.tensor = pooled_copy(tensor, memory_order(tensor))
            else:
                self.tensor = tensor.detach().clone()
        self._layout = _layout(tensor)
        self._blobs: dict[Region, Blob] = {}

    def matches(self, tensor: torch.Tensor) -> bool:
        return self._layout == _layout(tensor) and same_bits(self.tensor, tensor)

    def blob(self, region: Region) -> Blob:
        """Returns a region of the tensor as a blob, which is encoded and named only once."""
        if region not in self._blobs:
            blob = encode(self.tensor[slices(region)])
            self._blobs[region] = blob.unhashed() if self._is_changing else blob
        return self._blobs[region]


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares two tensors of one shape and dtype. NaN equals itself, and 0 does not equal -0."""
    if memory_order(first) != memory_order(second):
        first, second = first.contiguous(), second.contiguous()
    ours, theirs = flat_bytes(first), flat_bytes(second)
    if not ours.is_cpu:
        return torch.equal(ours, theirs)
    # NumPy, because PyTorch's threads would go on spinning on the cores that local workers need.
    # Through DLPack, because `Tensor.numpy` would forbid resizing the user's tensor for ever.
    word = "u8" if len(ours) % 8 == 0 else "u1"
    left, right = (numpy.from_dlpack(data).view(word) for data in (ours, theirs))
    # After an optimizer's step, the first few elements tell.
    return bool((left[:_GLANCE] == right[:_GLANCE]).all() and (left == right).all())


class WeightSnapshots:
    """Caches the latest snapshot of each weight of one distributed model."""

    def __init__(self) -> None:
        # Each comes with the number of the call that last used it.
        self._snapshots: dict[Hashable, tuple[Snapshot, int]] = {}
        self._manifests: weakref.WeakKeyDictionary[Program, dict[Hashable, Blob]]
        self._manifests = weakref.WeakKeyDictionary()
        self._calls = 0
        self._lock = threading.Lock()

    def begin_call(self) -> None:
        """Counts a call, and from time to time drops the snapshots that are not in use."""
        with self._lock:
            self._calls += 1
            if self._calls % _IDLE_CALLS == 0:
                oldest = self._calls - _IDLE_CALLS
                entries = self._snapshots.items()
                self._snapshots = {key: entry for key, entry in entries if entry[1] >= oldest}

    def snapshot(self, key: Hashable, tensor: torch.Tensor) -> Snapshot:
        """Returns a snapshot of the tensor: the cached one, if that still matches.

        `key` only says where to look: a wrong one costs a copy, never a stale value.
        """
        snapshot, _ = self._snapshots.get(key, (None, 0))
        if snapshot is None or not snapshot.matches(tensor):
            snapshot = Snapshot(tensor, is_changing=snapshot is not None)
        with self._lock:
            self._snapshots[key] = snapshot, self._calls
        return snapshot

    def manifest(
        self, program: Program, regions: dict[int, Region], blobs: dict[int, Blob]
    ) -> Blob:
        """Returns a blob that lists the blobs of a program's weights.

        An unchanged manifest is the same object each time, so workers keep what they made of it.
        """
        manifest = encode({value: (blobs[value].ref, regions[value]) for value in regions})
        with self._lock:
            kept = self._manifests.setdefault(program, {})
            key = tuple(regions.values())
            if key not in kept or kept[key].ref != manifest.ref:
                kept[key] = manifest
            return kept[key]
