"""Refuses a `source` or an `out` that is no array, is read-only, or overlaps another."""

import contextlib
import mmap
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import torch

from add_package.api.arrays.outputs import arrays_in
from add_package.errors import BadOption, BadType, kind_of

# Whether two strided arrays share an element is NP-hard to say. Slices of one array need a few
# steps, and NumPy takes milliseconds for this many.
_OVERLAP_STEPS = 100_000


def check_arrays(source: Any, out: Any) -> None:
    """Raises unless the source can be read, and each array of `out` written by itself."""
    _check_is_array("source", source, "__getitem__")
    outs = list(arrays_in(out))
    if not outs:
        raise BadOption("out holds no array, so there is nothing to compute. Give at least one.")
    for name, array in outs:
        _check_is_array(name, array, "__setitem__")
        if _is_read_only(array):
            raise BadOption(f"{name} is read-only. Open it with mode 'r+' or 'w+'.")
        if _may_overlap(source, array):
            raise BadOption(
                f"{name} is source, and tiles read their neighbours' pixels. Use another array."
            )
    for (first_name, first), (second_name, second) in combinations(outs, 2):
        if _may_overlap(first, second):
            raise BadOption(
                f"{first_name} and {second_name} overlap, so one would overwrite the other. "
                "Give each an array of its own."
            )


def _check_is_array(name: str, array: Any, method: str) -> None:
    if not all(hasattr(array, attribute) for attribute in ("shape", "dtype", method)):
        example = "its dataobj" if hasattr(array, "dataobj") and name == "source" else "a memmap"
        raise BadType(f"{name} is {kind_of(array)}. Give an array, such as {example}.")


def _is_read_only(array: Any) -> bool:
    """Says whether an array of NumPy, zarr or h5py is read-only. Each has its own flag."""
    return (
        not getattr(getattr(array, "flags", None), "writeable", True)
        or getattr(array, "read_only", False) is True
        or getattr(getattr(array, "file", None), "mode", None) == "r"
    )


def _may_overlap(first: Any, second: Any) -> bool:
    """Returns whether two arrays share memory, or are two handles on one file or store."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        if first._mmap is not second._mmap and Path(first.filename).samefile(second.filename):
            starts, ends = zip(_file_span(first), _file_span(second), strict=True)
            return max(starts) < min(ends)
    if all(isinstance(array, torch.Tensor | np.ndarray) for array in (first, second)):
        try:
            return np.shares_memory(_as_numpy(first), _as_numpy(second), _OVERLAP_STEPS)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True
        except (TypeError, RuntimeError):  # NumPy cannot see a GPU's memory.
            return first is second
    if hasattr(first, "store_path") and hasattr(second, "store_path"):
        return _zarr_place(first) == _zarr_place(second)
    if hasattr(first, "id") and hasattr(second, "id"):  # They are HDF5's.
        return bool(first.id == second.id)
    return first is second


def _file_span(array: Any) -> tuple[int, int]:
    """Returns where a memmap's whole mapping begins and ends in its file."""
    return array.offset, array.offset - array.offset % mmap.ALLOCATIONGRANULARITY + len(array._mmap)


def _as_numpy(array: Any) -> Any:
    """Returns an array with the same memory, and any dtype of the same size."""
    if not isinstance(array, torch.Tensor):
        return array
    return (array.view(torch.int16) if array.dtype == torch.bfloat16 else array).detach().numpy()


def _zarr_place(array: Any) -> object:
    """Returns where a zarr array is. Stores in memory would compare equal by their contents."""
    root = getattr(array.store, "root", None)
    return (root / array.path).resolve() if isinstance(root, Path) else str(array.store_path)
