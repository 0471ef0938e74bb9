"""Finds the Python state that a function changes on a worker, and that the master cannot get back.

It notes what each object holds that the function can reach. Later it looks again. In training, a
change only deserves a warning. In `predict` it would make results wrong, so that check is *strict*.
"""

import dis
import functools
import itertools
import pickle
import sys
import types
import zlib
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
    is_own_class,
    name_of,
    own_functions,
    reachable,
)
from add_package.wire.tensors import flat_bytes

# A larger array is compared only in a thorough look, because that takes time.
_MAX_ELEMENTS = 1 << 20
# A dict that gains at most this many keys is taken for a cache, with an entry for each shape or
# device. A log of metrics gains one for each batch.
_CACHE_KEYS = 3
# Keras sets this attribute in a layer's first call.
_KERAS_FLAG = "_called"


class _ObjectSnapshot(NamedTuple):
    """One object, as it was at the start."""

    item: Any
    name: str
    size: int | None
    # What it held, by attribute, key or variable. For an array, a checksum.
    contents: Any
    # Whether any other value in it is a change, and neither a cache nor an activation.
    is_exact: bool = False


class SideEffects:
    """A shallow snapshot of each object that a function can reach."""

    def __init__(
        self,
        models: dict[str, Any],
        functions: dict[str, Any],
        ignored: Iterable[Any] = (),
        *,
        is_strict: bool = False,
    ) -> None:
        """Any tensor that only the `functions` reach may be a metric. In `models`, few are."""
        self._snapshots: list[_ObjectSnapshot] = []
        # Those of large arrays and long containers, if it is strict.
        self._large: list[_ObjectSnapshot] = []
        # The variables and attributes that the user's code reads before it assigns to them.
        self._carried: set[str] = set()
        self._seen, self._is_strict = set(map(id, ignored)), is_strict
        # The parameters and buffers of modules, which the caller looks after.
        self._synced: dict[int, torch.Tensor] = {}
        self._weight_shapes: set[torch.Size] = set()
        self._walk(models, has_metrics=False)
        self._walk(functions, has_metrics=True)

    def changed(self, *, thoroughly: bool = False) -> list[str]:
        """Names each object that has changed."""
        large = (s for s in self._large if thoroughly and _checksum(s.item) != s.contents)
        small = (name for snapshot in self._snapshots for name in self._changes(snapshot))
        return list(dict.fromkeys([*small, *(_described(s.name, s.item) for s in large)]))

    def _walk(self, roots: dict[str, Any], *, has_metrics: bool) -> None:
        reached = list(reachable(roots, self._seen))
        # A moving average has a tensor for every weight. A single one of such a shape is chance.
        shapes = {
            item.shape
            for _, item, _ in reached
            if torch.is_tensor(item) and not (item.is_nested or nn.parameter.is_lazy(item))
        }
        averaged = self._weight_shapes if self._weight_shapes <= shapes else set()
        for function in own_functions(reached) if self._is_strict else ():
            self._carried |= _read_and_assigned(function.__code__)
        for name, item, held in reached:
            is_array = isinstance(item, torch.Tensor | numpy.ndarray)
            if is_array and not self._is_accumulator(item, has_metrics, averaged):
                continue
            if self._is_strict and _is_large(item):
                self._large.append(_ObjectSnapshot(item, name, None, _checksum(item)))
            if is_array or _is_table(item):
                if not _is_large(item):
                    self._snapshots.append(_ObjectSnapshot(item, name, None, _checksum(item)))
                continue
            if isinstance(item, nn.Module):
                weights = list(nn.Module.parameters(item, False))
                self._synced |= {id(tensor): tensor for tensor in (*weights, *item.buffers(False))}
                self._weight_shapes |= {
                    w.shape for w in weights if w.requires_grad and not nn.parameter.is_lazy(w)
                }
            is_plain = type(item).__module__ in ("builtins", "collections", "types")
            is_exact = self._is_strict and has_metrics and (is_plain or is_own_class(type(item)))
            self._snapshots.append(_ObjectSnapshot(item, name, _size(item), held, is_exact))

    def _is_accumulator(self, array: Any, has_metrics: bool, averaged: set[torch.Size]) -> bool:
        """Returns whether an array may hold a sum, so that a change deserves a warning.

        In training, a tensor comes back with one replica's value. That suits a moving average of
        the weights, but not a sum.
        """
        if isinstance(array, numpy.ndarray):
            return True
        if id(array) in self._synced or array.requires_grad or array.layout != torch.strided:
            return False
        is_count = array.dim() == 0 or not array.is_floating_point()
        return is_count or (has_metrics and (self._is_strict or array.shape not in averaged))

    def _changes(self, snapshot: _ObjectSnapshot) -> Iterator[str]:
        item, name, size, before, is_exact = snapshot
        if isinstance(item, torch.Tensor | numpy.ndarray) or _is_table(item):
            if id(item) not in self._synced and _checksum(item) != before:
                yield _described(name, item)
            return
        now = contents(item)
        keys = [
            key
            for key, new in now.items()
            if (key in before or is_exact or key in self._carried)
            and not _is_derived(item, key)
            and not self._is_same(before.get(key), new, is_exact or key in self._carried)
        ]
        if size is not None:
            if keys or abs(len(item) - size) > _CACHE_KEYS * (isinstance(item, dict) > is_exact):
                yield _described(name, item)
        elif isinstance(item, types.FunctionType):
            yield from (name_of(name, item, key) for key in keys)
        elif keys:
            yield f"{name} ({type(item).__name__}: {', '.join(map(str, keys[:3]))})"

    def _is_same(self, old: Any, new: Any, is_exact: bool, depth: int = 3) -> bool:
        if old is new or id(old) in self._synced:
            return True
        if isinstance(old, SCALARS) or isinstance(new, SCALARS):
            return repr(old) == repr(new)
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            # One with a history is an activation or a derived weight, which each step makes anew.
            # Without gradients there is no history, and a sum seldom has several dimensions.
            is_derived = new.requires_grad or (new.dim() > 1 and not torch.is_grad_enabled())
            is_derived = new.layout != torch.strided or (is_derived and not is_exact)
            return is_derived or _checksum(old) == _checksum(new)
        if isinstance(old, numpy.ndarray) and isinstance(new, numpy.ndarray):
            return _checksum(old) == _checksum(new)
        is_same = functools.partial(self._is_same, is_exact=is_exact, depth=depth - 1)
        if isinstance(old, dict) and isinstance(new, dict) and depth:
            keys = itertools.islice(old.keys() & new.keys(), MAX_ITEMS)
            is_alike = abs(len(old) - len(new)) <= _CACHE_KEYS * (not is_exact)
            return is_alike and all(is_same(old[key], new[key]) for key in keys)
        if isinstance(old, SEQUENCES) and isinstance(new, SEQUENCES) and depth:
            return len(old) == len(new) and all(itertools.islice(map(is_same, old, new), MAX_ITEMS))
        # It may be a cache that is filled on first use, or an object that each step makes anew.
        return not is_exact


def _described(name: str, item: Any) -> str:
    return f"{name} ({type(item).__name__})"


def _is_derived(item: Any, key: Any) -> bool:
    """Recognizes what a layer makes anew in each call, such as the weight of `spectral_norm`."""
    return isinstance(item, nn.Module) and (key == _KERAS_FLAG or hasattr(item, f"{key}_orig"))


@functools.lru_cache(4096)
def _read_and_assigned(code: types.CodeType) -> frozenset[str]:
    """Returns the names through which one call of some code may pass a value on to the next."""
    first, assigned = dict[str, str](), set[str]()
    for op in dis.get_instructions(code) if code.co_name != "__init__" else ():
        action, _, kind = op.opname.partition("_")
        if kind in ("ATTR", "GLOBAL", "DEREF"):
            first.setdefault(op.argval, action)
            assigned |= {op.argval} if action == "STORE" else set()
    return frozenset(name for name in assigned if first[name] == "LOAD")


def _is_table(item: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas) and isinstance(item, pandas.DataFrame | pandas.Series)  # type: ignore[union-attr]


def _is_large(item: Any) -> bool:
    if isinstance(item, torch.Tensor | numpy.ndarray):
        return bool(numpy.prod(item.shape) > _MAX_ELEMENTS)
    return _is_table(item) or (_size(item) or 0) > MAX_ITEMS


def _checksum(item: Any) -> object:
    """Returns a small value that changes with an array's numbers, or with a container's items."""
    if isinstance(item, torch.Tensor):
        return item.shape, zlib.crc32(flat_bytes(item.detach().contiguous()).cpu().numpy().data)
    if isinstance(item, numpy.memmap) and item.mode == "r":
        return None
    if isinstance(item, numpy.ndarray) and not item.dtype.hasobject:
        return item.shape, zlib.crc32(numpy.ascontiguousarray(item).reshape(-1).view("u1").data)
    if _is_table(item):
        return item.shape, zlib.crc32(pickle.dumps(item.to_numpy()))
    values = item.values() if isinstance(item, dict) else getattr(item, "flat", item)
    return hash(tuple(map(id, values)))


def _size(item: Any) -> int | None:
    return len(item) if isinstance(item, (*SEQUENCES, dict, set, bytearray)) else None
