"""Finds the Python state that a function changes on a worker, and that the master cannot get back.

It notes what each object holds that the function can reach. Later it looks again.
"""

import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from add_package.replication.reachable import (
    MAX_ITEMS,
    SCALARS,
    SEQUENCES,
    contents,
    name_of,
    reachable,
)

# A larger array is not compared, because each epoch pays for that. Its change gets no warning.
_MAX_ELEMENTS = 1 << 20
# A dict that gains at most this many keys is taken for a cache, with an entry for each shape or
# device. A log of metrics gains one for each batch.
_CACHE_KEYS = 3


class _ObjectSnapshot(NamedTuple):
    """One object, as it was at the start."""

    item: Any
    name: str
    size: int | None
    # What it held, by attribute, key or variable. For an array, a copy of it.
    contents: Any


class SideEffects:
    """A shallow snapshot of each object that a function can reach."""

    def __init__(
        self, models: dict[str, Any], functions: dict[str, Any], ignored: Iterable[Any] = ()
    ) -> None:
        """Any tensor that only the `functions` reach may be a metric. In `models`, few are."""
        self._snapshots: list[_ObjectSnapshot] = []
        self._seen = set(map(id, ignored))
        # The parameters and buffers of modules, which the caller looks after.
        self._synced: dict[int, torch.Tensor] = {}
        self._weight_shapes: set[torch.Size] = set()
        self._walk(models, has_metrics=False)
        self._walk(functions, has_metrics=True)

    def changed(self) -> list[str]:
        """Names each object that has changed."""
        return [name for snapshot in self._snapshots for name in self._changes(snapshot)]

    def _walk(self, roots: dict[str, Any], *, has_metrics: bool) -> None:
        reached = list(reachable(roots, self._seen))
        # A moving average has a tensor for every weight. A single one of such a shape is chance.
        shapes = {
            item.shape
            for _, item, _ in reached
            if torch.is_tensor(item) and not (item.is_nested or nn.parameter.is_lazy(item))
        }
        averaged = self._weight_shapes if self._weight_shapes <= shapes else set()
        for name, item, held in reached:
            if isinstance(item, torch.Tensor | numpy.ndarray):
                if self._is_accumulator(item, has_metrics, averaged):
                    self._snapshots.append(_ObjectSnapshot(item, name, None, _values(item)))
                continue
            if isinstance(item, nn.Module):
                weights = list(nn.Module.parameters(item, False))
                self._synced |= {id(tensor): tensor for tensor in (*weights, *item.buffers(False))}
                self._weight_shapes |= {
                    w.shape for w in weights if w.requires_grad and not nn.parameter.is_lazy(w)
                }
            self._snapshots.append(_ObjectSnapshot(item, name, _size(item), held))

    def _is_accumulator(self, array: Any, has_metrics: bool, averaged: set[torch.Size]) -> bool:
        """Returns whether an array may hold a sum, so that a change deserves a warning.

        In training, a tensor comes back with one replica's value. That suits a moving average of
        the weights, but not a sum.
        """
        if isinstance(array, numpy.ndarray):
            return array.size <= _MAX_ELEMENTS and not array.dtype.hasobject
        if id(array) in self._synced or array.requires_grad or array.layout != torch.strided:
            return False
        is_count = array.dim() == 0 or not array.is_floating_point()
        return array.numel() <= _MAX_ELEMENTS and (
            is_count or (has_metrics and array.shape not in averaged)
        )

    def _changes(self, snapshot: _ObjectSnapshot) -> Iterator[str]:
        item, name, size, before = snapshot
        described = f"{name} ({type(item).__name__})"
        if isinstance(item, torch.Tensor | numpy.ndarray):
            if id(item) not in self._synced and _values(item) != before:
                yield described
            return
        now = contents(item)
        keys = [key for key in before if key in now and not self._is_same(before[key], now[key])]
        if size is not None:
            if keys or abs(len(item) - size) > _CACHE_KEYS * isinstance(item, dict):
                yield described
        elif isinstance(item, types.FunctionType):
            yield from (name_of(name, item, key) for key in keys)
        elif keys:
            yield f"{name} ({type(item).__name__}: {', '.join(map(str, keys[:3]))})"

    def _is_same(self, old: Any, new: Any, depth: int = 3) -> bool:
        if old is new or id(old) in self._synced:
            return True
        if isinstance(old, SCALARS) or isinstance(new, SCALARS):
            return repr(old) == repr(new)
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            # One with a history is an activation or a derived weight, which each step makes anew.
            # Without gradients there is no history, and a sum seldom has several dimensions.
            is_derived = new.requires_grad or new.layout != torch.strided
            is_derived |= new.dim() > 1 and not torch.is_grad_enabled()
            return is_derived or _values(old) == _values(new)
        if isinstance(old, numpy.ndarray) and isinstance(new, numpy.ndarray):
            return _values(old) == _values(new)
        if isinstance(old, dict) and isinstance(new, dict) and depth:
            keys = itertools.islice(old.keys() & new.keys(), MAX_ITEMS)
            is_alike = abs(len(old) - len(new)) <= _CACHE_KEYS
            return is_alike and all(self._is_same(old[k], new[k], depth - 1) for k in keys)
        if isinstance(old, SEQUENCES) and isinstance(new, SEQUENCES) and depth:
            pairs = itertools.islice(zip(old, new, strict=False), MAX_ITEMS)
            return len(old) == len(new) and all(self._is_same(*p, depth - 1) for p in pairs)
        return True  # A cache that is filled on first use, or an object that each step makes anew.


def _values(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().to("cpu", torch.complex128).numpy()
    return array.tobytes()


def _size(item: Any) -> int | None:
    return len(item) if isinstance(item, (*SEQUENCES, dict, set, bytearray)) else None
