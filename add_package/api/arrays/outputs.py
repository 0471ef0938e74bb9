"""Pairs the arrays of `out` with the tensors that the model returns."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from add_package.errors import BadOption, BadType, kind_of


class Output(NamedTuple):
    """One array of `out`, and its tensor."""

    # The expression that reaches the array, such as `out['mask']`.
    name: str
    array: Any
    tensor: torch.Tensor


def arrays_in(out: Any, name: str = "out") -> Iterator[tuple[str, Any]]:
    """Yields everything in `out` but its containers and None, each with its name."""
    if isinstance(out, Mapping | tuple | list):
        for key, item in out.items() if isinstance(out, Mapping) else enumerate(out):
            yield from arrays_in(item, f"{name}[{key!r}]")
    elif out is not None:
        yield name, out


def paired(out: Any, result: Any, name: str = "out") -> Iterator[Output]:
    """Yields each array of `out` with its tensor, or raises if the two differ in form."""
    if out is None:
        return
    named = _by_name(result)
    is_container = isinstance(out, Mapping | tuple | list)
    if not is_container and isinstance(result, torch.Tensor):
        yield Output(name, out, result)
    elif (wanted := _by_name(out)) and named and wanted.keys() <= named.keys():
        for key, item in wanted.items():
            yield from paired(item, named[key], f"{name}[{key!r}]")
    elif isinstance(out, tuple | list) and isinstance(result, tuple | list):
        if len(out) > len(result):
            raise BadOption(_mismatch(name, out, result, f"Give at most {len(result)} items."))
        for index, item in enumerate(out):
            yield from paired(item, result[index], f"{name}[{index}]")
    elif isinstance(out, Mapping) and named:
        if unknown := [key for key in out if key not in named]:
            raise BadOption(_mismatch(name, out, result, f"Leave out {unknown[0]!r}."))
    else:
        advice = "Give it that form, with None for what you do not need."
        raise BadType(_mismatch(name, out, result, advice))


def _by_name(value: Any) -> Mapping[Any, Any]:
    """Returns the members of a mapping, a named tuple or a dataclass. Others have none."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {name: getattr(value, name) for name in getattr(value, "_fields", ())}


def _mismatch(name: str, out: Any, result: Any, advice: str) -> str:
    place = "" if name == "out" else " there"
    return f"{name} is {described(out)}, and the model returns {described(result)}{place}. {advice}"


def described(value: Any) -> str:
    """Names an array or a container of arrays, with the shapes, for a message."""
    if hasattr(value, "shape"):
        kind = "a tensor" if isinstance(value, torch.Tensor) else "an array"
        return f"{kind} of the shape {tuple(value.shape)}"
    has_members = _by_name(value) or isinstance(value, tuple | list)
    return f"{kind_of(value)} of the shapes {_shapes(value)}" if has_members else kind_of(value)


def _shapes(value: Any) -> str:
    """Writes a nested value with each array's shape in its place."""
    if hasattr(value, "shape"):
        return str(tuple(value.shape))
    if named := _by_name(value):
        return "{" + ", ".join(f"{key!r}: {_shapes(item)}" for key, item in named.items()) + "}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_shapes, value))}]"
    return "None" if value is None else type(value).__name__
