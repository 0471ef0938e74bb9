"""Checks the arguments of `distribute`."""

import numbers
from dataclasses import dataclass
from typing import Any

import torch

from add_package.errors import BadOption, BadType

_SPLITS = ("auto", "batch", "space", "channel", "none")
# Samples per BatchNorm group with norm="tile". Fewer give noisy statistics, and more give fewer
# tiles to share out.
_DEFAULT_NORM_GROUP = 16


@dataclass(frozen=True)
class Options:
    """The arguments of `distribute`, once they have been checked."""

    split: str
    tile: tuple[int, ...] | None
    # Samples per BatchNorm group, or None for the statistics of the whole batch.
    norm_group: int | None
    wire: torch.dtype | None


def check_options(split: Any, tile: Any, norm: Any, wire: Any) -> Options:
    """Returns the options, or raises an error that says which is wrong and what to give."""
    if not isinstance(split, str) or split not in _SPLITS:
        raise BadOption(f"split is {split!r}. Choose one of {', '.join(map(repr, _SPLITS))}.")
    if norm not in ("exact", "tile"):
        raise BadOption(f"norm is {norm!r}. Choose 'exact' or 'tile'.")
    if wire not in (None, torch.float16, torch.bfloat16):
        raise BadOption(f"wire is {wire!r}. Choose None, torch.float16 or torch.bfloat16.")
    sizes = None if tile is None else _check_tile(tile)
    if norm == "tile" and split in ("space", "channel"):
        raise BadOption(f"norm='tile' is a batch split, so it cannot go with split={split!r}.")
    if sizes and split in ("auto", "none") and norm != "tile":
        raise BadOption(
            f"tile={tile!r} has no unit with split={split!r}. Add split='space' for pixels, "
            "split='batch' for samples or split='channel' for filters."
        )
    if sizes and len(sizes) > 1 and split != "space":
        raise BadOption(f"tile is {tile!r}. Only split='space' takes a size per axis.")
    group = (sizes[0] if sizes else _DEFAULT_NORM_GROUP) if norm == "tile" else None
    return Options(split, sizes, group, wire)


def _check_tile(tile: Any) -> tuple[int, ...]:
    listed = tile if isinstance(tile, list | tuple) else [tile]
    if any(isinstance(size, bool) or not isinstance(size, numbers.Integral) for size in listed):
        raise BadType(f"tile is {tile!r}. Give a whole number, or one per axis.")
    sizes = tuple(map(int, listed))
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise BadOption(f"tile is {tile!r}. Give a size of at least 1, or one per axis.")
    return sizes
