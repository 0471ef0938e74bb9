"""Finds the tensors in nested arguments and results."""

import dataclasses
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch


def tensors_in(value: Any, *, deep: bool = False) -> list[torch.Tensor]:
    """Returns the tensors in lists, tuples and dicts, which is all that PyTorch's functions take.

    `deep` also looks into what only a model takes: other mappings, dataclasses and namespaces.
    """
    if isinstance(value, torch.Tensor):
        return [value]
    if not isinstance(value, list | tuple):
        value = _members(value).values() if deep or isinstance(value, dict) else ()
    return [tensor for item in value for tensor in tensors_in(item, deep=deep)]


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor in `value` with the expression that reaches it, such as `name[0].mask`."""
    if isinstance(value, torch.Tensor):
        yield name, value
    access = "{}[{!r}]" if isinstance(value, Mapping | list | tuple) else "{}.{}"
    for key, item in _members(value).items():
        yield from named_tensors(access.format(name, key), item)


def _members(value: Any) -> Mapping[Any, Any]:
    """Returns what a container holds, by key, index or attribute. Anything else holds nothing."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else {}
