"""A model's trained weights as one vector."""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch


def _real(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.view_as_real(t.detach()) if t.is_complex() else t.detach() for t in tensors]


def to_vector(parameters: Sequence[torch.Tensor], out: torch.Tensor | None = None) -> torch.Tensor:
    """Returns the parameters as one vector of float32 or wider, whatever their layout is."""
    parts = _real(parameters)
    if out is None:
        dtype = reduce(torch.promote_types, (part.dtype for part in parts), torch.float32)
        out = parts[0].new_empty(sum(part.numel() for part in parts), dtype=dtype)
    for part, values in _paired(parts, out):
        values.copy_(part)
    return out


def from_vector(parameters: Sequence[torch.Tensor], vector: torch.Tensor) -> None:
    """Sets the parameters from a vector that `to_vector` could have given."""
    for part, values in _paired(_real(parameters), vector):
        part.copy_(values)


def _paired(parts: list[torch.Tensor], vector: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    pieces = vector.split([part.numel() for part in parts])
    return [(part, piece.view(part.shape)) for part, piece in zip(parts, pieces, strict=True)]
