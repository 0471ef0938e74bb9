"""Finds the Python state that training changes on a replica, and that the master cannot get back.

It notes what each object holds that the model, the loss and the hooks can reach, through
attributes, items, closures and the globals that the user's own code names. Later it looks again.
"""

import functools
import io
import itertools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import nn

from add_package.training.train_step import TrainStep

# These bound the time of the search, which each epoch pays: a loss may hold a whole table of
# labels. A change beyond them gets no warning.
_MAX_OBJECTS, _MAX_ITEMS, _MAX_ELEMENTS = 100_000, 200, 1 << 20
# A dict that gains at most this many keys is taken for a cache, with an entry for each shape or
# device. A log of metrics gains one for each batch.
_CACHE_KEYS = 3
_SCALARS = (bool, int, float, complex, str, bytes, numpy.generic)
_SEQUENCES = (list, tuple, deque)
# Whatever changes in the objects of these packages is not the user's concern.
_IGNORED_PACKAGES = {
    "add_package",
    "builtins",
    "inspect",
    "logging",
    "numpy",
    "random",
    "threading",
    "torch",
}


class _ObjectSnapshot(NamedTuple):
    """One object, as it was when the epoch began."""

    item: Any
    name: str
    size: int | None
    # What it held, by attribute, key or variable. For an array, a copy of it.
    contents: Any


class SideEffects:
    """A shallow snapshot of each object that a training step can reach."""

    def __init__(self, train_step: TrainStep, hooks: object) -> None:
        self._snapshots: list[_ObjectSnapshot] = []
        self._seen: set[int] = set()
        # The parameters and buffers of modules, which do come back.
        self._synced: dict[int, torch.Tensor] = {}
        roots = {"model": train_step.model, "optimizer": train_step.optimizer, "hooks": hooks}
        self._walk(roots, is_loss=False)
        self._walk({"loss_fn": train_step.loss_fn}, is_loss=True)

    def changed(self) -> list[str]:
        """Names each object that has changed."""
        return [name for snapshot in self._snapshots for name in self._changes(snapshot)]

    def _walk(self, roots: dict[str, Any], *, is_loss: bool) -> None:
        pending = deque(roots.items())
        while pending and len(self._snapshots) < _MAX_OBJECTS:
            name, item = pending.popleft()
            if id(item) in self._seen or item is None or isinstance(item, _SCALARS):
                continue
            self._seen.add(id(item))
            if isinstance(item, torch.Tensor | numpy.ndarray):
                if self._is_accumulator(item, is_loss):
                    self._snapshots.append(_ObjectSnapshot(item, name, None, _values(item)))
                continue
            if isinstance(item, nn.Module):
                own = *nn.Module.parameters(item, False), *item.buffers(False)
                self._synced |= {id(tensor): tensor for tensor in own}
            contents = _contents(item)
            self._snapshots.append(_ObjectSnapshot(item, name, _size(item), contents))
            pending += ((_name(name, item, key), value) for key, value in contents.items())
            if _is_own_class(type(item)):
                pending.append((type(item).__name__, type(item)))

    def _is_accumulator(self, array: Any, is_loss: bool) -> bool:
        """Returns whether an array may hold a sum, so that a change deserves a warning.

        A tensor comes back with one replica's value. That suits an average, but not a sum.
        """
        if isinstance(array, numpy.ndarray):
            return array.size <= _MAX_ELEMENTS and not array.dtype.hasobject
        if id(array) in self._synced or array.requires_grad or array.layout != torch.strided:
            return False
        is_count = array.dim() == 0 or not array.is_floating_point()
        return array.numel() <= _MAX_ELEMENTS and (is_loss or is_count)

    def _changes(self, snapshot: _ObjectSnapshot) -> Iterator[str]:
        item, name, size, before = snapshot
        described = f"{name} ({type(item).__name__})"
        if isinstance(item, torch.Tensor | numpy.ndarray):
            if id(item) not in self._synced and _values(item) != before:
                yield described
            return
        now = _contents(item)
        keys = [key for key in before if key in now and not self._is_same(before[key], now[key])]
        if size is not None:
            if keys or abs(len(item) - size) > _CACHE_KEYS * isinstance(item, dict):
                yield described
        elif isinstance(item, types.FunctionType):
            yield from (_name(name, item, key) for key in keys)
        elif keys:
            yield f"{name} ({type(item).__name__}: {', '.join(map(str, keys[:3]))})"

    def _is_same(self, old: Any, new: Any, depth: int = 3) -> bool:
        if old is new or id(old) in self._synced:
            return True
        if isinstance(old, _SCALARS) or isinstance(new, _SCALARS):
            return repr(old) == repr(new)
        if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
            # One with a history is an activation or a derived weight, which each step makes anew.
            is_derived = new.requires_grad or new.layout != torch.strided
            return is_derived or _values(old) == _values(new)
        if isinstance(old, numpy.ndarray) and isinstance(new, numpy.ndarray):
            return _values(old) == _values(new)
        if isinstance(old, dict) and isinstance(new, dict) and depth:
            keys = itertools.islice(old.keys() & new.keys(), _MAX_ITEMS)
            is_alike = abs(len(old) - len(new)) <= _CACHE_KEYS
            return is_alike and all(self._is_same(old[k], new[k], depth - 1) for k in keys)
        if isinstance(old, _SEQUENCES) and isinstance(new, _SEQUENCES) and depth:
            pairs = itertools.islice(zip(old, new, strict=False), _MAX_ITEMS)
            return len(old) == len(new) and all(self._is_same(*p, depth - 1) for p in pairs)
        return True  # A cache that is filled on first use, or an object that each step makes anew.


def _values(array: Any) -> bytes:
    if isinstance(array, torch.Tensor):
        array = array.detach().to("cpu", torch.complex128).numpy()
    return array.tobytes()


def _size(item: Any) -> int | None:
    return len(item) if isinstance(item, (*_SEQUENCES, dict, set, bytearray)) else None


def _contents(item: Any) -> dict[Any, Any]:
    """Returns what an object holds, by attribute, key or variable."""
    if isinstance(item, _SEQUENCES):
        return dict(enumerate(itertools.islice(item, _MAX_ITEMS)))
    if isinstance(item, dict):
        return dict(itertools.islice(item.items(), _MAX_ITEMS))
    if isinstance(item, itertools.count):
        return {"value": repr(item)}
    if isinstance(item, io.StringIO | io.BytesIO):
        return {} if item.closed else {"position": item.tell()}
    if isinstance(item, types.FunctionType):
        return _variables(item)
    if isinstance(item, types.MethodType):
        return {"__self__": item.__self__, "__func__": item.__func__}
    if isinstance(item, types.BuiltinMethodType):  # Such as `losses.append`.
        return {"__self__": item.__self__}
    if isinstance(item, functools.partial):
        return {"func": item.func, "args": item.args, **item.keywords}
    if isinstance(item, type):
        own = [base for base in reversed(item.__mro__) if _is_own_class(base)]
        return {n: getattr(v, "__func__", v) for base in own for n, v in vars(base).items()}
    if isinstance(item, nn.Module):
        return dict(item.named_children()) | vars(item)
    if isinstance(item, torch.optim.Optimizer):
        synced = "state", "param_groups", "defaults"
        return {name: value for name, value in vars(item).items() if name not in synced}
    if type(item).__module__.partition(".")[0] in _IGNORED_PACKAGES:
        return {}
    slots = (name for name in getattr(type(item), "__slots__", ()) if hasattr(item, name))
    return {name: getattr(item, name) for name in slots} | dict(getattr(item, "__dict__", {}))


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """Returns what a function of the user's can reach without its arguments."""
    code, variables = function.__code__, dict(vars(function))
    if not _is_own_file(code.co_filename):
        return {name: variables[name] for name in variables.keys() & {"__wrapped__"}}
    names = sorted(_names(code))
    variables |= {n: function.__globals__[n] for n in names if n in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():  # It is not empty.
            variables[name] = cell.cell_contents
    arguments = reversed(code.co_varnames[: code.co_argcount])
    variables |= dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
    for name, module in list(variables.items()):
        if isinstance(module, types.ModuleType) and _is_own_module(module.__name__):
            variables |= {f"{name}.{n}": vars(module)[n] for n in names if n in vars(module)}
    return variables | (function.__kwdefaults__ or {})


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(item) for item in code.co_consts if isinstance(item, types.CodeType))
    return set(code.co_names).union(*inner)


def _name(parent: str, item: Any, key: Any) -> str:
    """Returns how a warning names what `item` holds under `key`."""
    if isinstance(item, types.FunctionType):
        return f"{item.__name__}'s {key}"
    if isinstance(item, (*_SEQUENCES, dict)):
        return f"{parent}[{key!r}]"
    return parent if key in ("__self__", "__func__") else f"{parent}.{key}"


@functools.lru_cache(4096)
def _is_own_file(file: str) -> bool:
    is_installed = "site-packages" in file or "dist-packages" in file
    return not (is_installed or file.startswith(("<frozen", sysconfig.get_path("stdlib"))))


def _is_own_module(name: str) -> bool:
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top in _IGNORED_PACKAGES:
        return False
    return _is_own_file(getattr(sys.modules.get(name), "__file__", None) or "")


def _is_own_class(kind: type) -> bool:
    return _is_own_module(str(kind.__module__))
