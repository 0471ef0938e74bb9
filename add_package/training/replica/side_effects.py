"""Finds the Python state that training changes on a copy, and that the master cannot get back.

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

# These bound the time that it takes: a loss may hold a whole table of labels.
_MAX_OBJECTS, _MAX_ITEMS, _MAX_ELEMENTS = 100_000, 200, 1 << 20
# A dict that gains no more keys is taken for a cache, with an entry for each shape or device.
_CACHE_KEYS = 3
_SCALARS = (bool, int, float, complex, str, bytes, numpy.generic)
_SEQUENCES = (list, tuple, deque)
# Their objects are machinery, and whatever changes in them is not the user's concern.
_MACHINERY = {
    "add_package",
    "builtins",
    "inspect",
    "logging",
    "numpy",
    "random",
    "threading",
    "torch",
}


class _Noted(NamedTuple):
    item: Any
    name: str
    size: int | None
    # What it held, by attribute, key or variable. For an array, a copy of it.
    contents: Any


class SideEffects:
    def __init__(self, stepper: TrainStep, hooks: object) -> None:
        self._noted: list[_Noted] = []
        self._seen: set[int] = set()
        # The parameters and buffers of modules, which do come back.
        self._returning: dict[int, torch.Tensor] = {}
        roots = {"model": stepper.model, "optimizer": stepper.optimizer, "hooks": hooks}
        self._walk(roots, is_loss=False)
        self._walk({"loss_fn": stepper.loss_fn}, is_loss=True)

    def changed(self) -> list[str]:
        """Names each object that has changed."""
        return [name for noted in self._noted for name in self._changes(noted)]

    def _walk(self, roots: dict[str, Any], *, is_loss: bool) -> None:
        pending = deque(roots.items())
        while pending and len(self._noted) < _MAX_OBJECTS:
            name, item = pending.popleft()
            if id(item) in self._seen or item is None or isinstance(item, _SCALARS):
                continue
            self._seen.add(id(item))
            if isinstance(item, torch.Tensor | numpy.ndarray):
                if self._is_accumulator(item, is_loss):
                    self._noted.append(_Noted(item, name, None, _values(item)))
                continue
            if isinstance(item, nn.Module):
                own = *nn.Module.parameters(item, False), *item.buffers(False)
                self._returning |= {id(tensor): tensor for tensor in own}
            contents = _contents(item)
            self._noted.append(_Noted(item, name, _size(item), contents))
            pending += ((_name(name, item, key), value) for key, value in contents.items())
            if _is_own_class(type(item)):
                pending.append((type(item).__name__, type(item)))

    def _is_accumulator(self, array: Any, is_loss: bool) -> bool:
        """A tensor comes back with one copy's value. That suits an average, but not a sum."""
        if isinstance(array, numpy.ndarray):
            return array.size <= _MAX_ELEMENTS and not array.dtype.hasobject
        if id(array) in self._returning or array.requires_grad or array.layout != torch.strided:
            return False
        is_count = array.dim() == 0 or not array.is_floating_point()
        return array.numel() <= _MAX_ELEMENTS and (is_loss or is_count)

    def _changes(self, noted: _Noted) -> Iterator[str]:
        item, name, size, before = noted
        described = f"{name} ({type(item).__name__})"
        if isinstance(item, torch.Tensor | numpy.ndarray):
            if id(item) not in self._returning and _values(item) != before:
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
        if old is new or id(old) in self._returning:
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
        members = {name: value for base in own for name, value in vars(base).items()}
        return {name: getattr(value, "__func__", value) for name, value in members.items()}
    if isinstance(item, nn.Module):
        return dict(item.named_children()) | vars(item)
    if isinstance(item, torch.optim.Optimizer):
        own_way = "state", "param_groups", "defaults"
        return {name: value for name, value in vars(item).items() if name not in own_way}
    if type(item).__module__.partition(".")[0] in _MACHINERY:
        return {}
    slots = (name for name in getattr(type(item), "__slots__", ()) if hasattr(item, name))
    return {name: getattr(item, name) for name in slots} | dict(getattr(item, "__dict__", {}))


def _variables(function: types.FunctionType) -> dict[str, Any]:
    """Returns what a function of the user's can reach without its arguments."""
    code, variables = function.__code__, dict(vars(function))
    if not _is_own_file(code.co_filename):
        return {name: variables[name] for name in variables.keys() & {"__wrapped__"}}
    names = sorted(_names(code))
    variables |= {
        name: function.__globals__[name] for name in names if name in function.__globals__
    }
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
    inner = (
        _names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)
    )
    return set(code.co_names).union(*inner)


def _name(parent: str, item: Any, key: Any) -> str:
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
    if top in sys.stdlib_module_names or top in _MACHINERY:
        return False
    return _is_own_file(getattr(sys.modules.get(name), "__file__", None) or "")


def _is_own_class(kind: type) -> bool:
    return _is_own_module(str(kind.__module__))
