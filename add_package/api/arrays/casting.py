"""Converts the tiles of `infer_into` to another dtype, and notes the values that do not fit it."""

import math
from typing import Any

import numpy as np
import torch

from add_package.errors import BadType

Array = np.ndarray[Any, Any]


class Cast:
    """A conversion to `dtype`, which is PyTorch's or NumPy's.

    Integers are rounded to the nearest and saturate, as the pixels of an image do.
    """

    def __init__(self, dtype: Any, subject: str) -> None:
        """`subject` names the values, for messages."""
        self._dtype = dtype if isinstance(dtype, torch.dtype) else np.dtype(dtype)
        self._subject, self._name = subject, str(self._dtype).removeprefix("torch.")
        self._lowest, self._highest = math.inf, -math.inf
        self._is_out_of_range = self._has_nan = False
        if isinstance(dtype, torch.dtype):
            is_exact = not (dtype.is_floating_point or dtype.is_complex)
            self._kind = _numpy_dtype(dtype).kind if is_exact else "c" if dtype.is_complex else "f"
        else:
            self._kind = np.dtype(dtype).kind
        # `_kind` is NumPy's letter for the dtype. These are those of text and of times.
        if self._kind in "SUTMm":
            raise BadType(f"infer_into takes arrays of numbers, and got one of {self._name}.")

    def __call__(self, tile: torch.Tensor) -> Any:
        """Returns a tensor for a dtype of PyTorch's, and otherwise a NumPy array."""
        if tile.is_complex() and self._kind != "c":
            raise BadType(
                f"{self._subject} is complex, and {self._name} would lose its imaginary part. "
                "Use a complex dtype, or take the real part or the magnitude yourself."
            )
        if tile.dtype == self._dtype:
            return tile
        values = (tile.float() if tile.dtype == torch.bfloat16 else tile).numpy(force=True)
        if self._kind in "biu":
            values = self._to_bool(values) if self._kind == "b" else self._to_integers(values)
            return torch.from_numpy(values) if isinstance(self._dtype, torch.dtype) else values
        if self._kind in "fc":
            self._note_overflow(values)
        if isinstance(self._dtype, torch.dtype):
            return tile.to(self._dtype)
        with np.errstate(over="ignore"):
            return values.astype(self._dtype, copy=False)

    def warnings(self) -> list[str]:
        """Says what did not fit, in all the tiles so far."""
        span = f"{self._subject} has values from {self._lowest:.6g} to {self._highest:.6g}."
        if self._kind == "b":
            effect = "As bool, all but 0 became True. Compare with a threshold in the model."
        elif self._kind in "iu":
            limits = np.iinfo(_numpy_dtype(self._dtype))
            effect = (
                f"As {self._name}, they were clamped to {limits.min} and {limits.max}. "
                "Use a wider dtype, or clamp them in the model."
            )
        else:
            effect = f"As {self._name}, the largest became infinite. Use a wider dtype."
        nan = (
            f"{self._subject} has NaN, which became 0 as {self._name}. "
            "Use a float dtype to see where, or call nan_to_num in the model."
        )
        return [f"{span} {effect}"] * self._is_out_of_range + [nan] * self._has_nan

    def _to_bool(self, values: Array) -> Array:
        values = self._without_nan(values)
        self._note_range(values)
        self._is_out_of_range |= bool(((values != 0) & (values != 1)).any())
        return np.asarray(values != 0)

    def _to_integers(self, values: Array) -> Array:
        dtype = _numpy_dtype(self._dtype)
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = self._without_nan(values)
        self._note_range(values)
        if values.dtype.kind == "f":
            values = np.rint(values, dtype=np.promote_types(values.dtype, np.float32))
            # A float cannot hold the largest integer of 32 or 64 bits, but it holds the next one.
            below, above = values < float(least), values >= float(most + 1)
        else:
            values = values.view(np.uint8) if values.dtype.kind == "b" else values
            source = np.iinfo(values.dtype)
            below, above = values < max(least, source.min), values > min(most, source.max)
        self._is_out_of_range |= bool(below.any() or above.any())
        with np.errstate(invalid="ignore"):
            integers = np.asarray(values).astype(dtype)  # `rint` may have made a scalar.
        integers[below], integers[above] = least, most
        return integers

    def _without_nan(self, values: Array) -> Array:
        if not (is_nan := np.isnan(values)).any():
            return values
        self._has_nan = True
        return np.where(is_nan, 0, values)

    def _note_overflow(self, values: Array) -> None:
        dtype = self._dtype
        largest = float(
            (torch.finfo(dtype) if isinstance(dtype, torch.dtype) else np.finfo(dtype)).max
        )
        source = np.finfo if values.dtype.kind in "fc" else np.iinfo
        if values.dtype.kind != "b" and float(source(values.dtype).max) > largest:
            for part in (values.real, values.imag) if values.dtype.kind == "c" else (values,):
                self._note_range(part[np.isfinite(part)])
            self._is_out_of_range = max(-self._lowest, self._highest) > largest

    def _note_range(self, values: Array) -> None:
        if values.size:
            self._lowest = min(self._lowest, float(values.min()))
            self._highest = max(self._highest, float(values.max()))


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, torch.dtype):
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    return dtype
