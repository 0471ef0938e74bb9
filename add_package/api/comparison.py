"""Decides whether a tensor differs from plain PyTorch's by more than rounding.

Each tensor is judged alone. A difference is rounding if it is small beside the tensor's own values,
or no larger than the tensor's noise: what a change in the last digits of the weights does to it in
plain PyTorch. Measuring that by random perturbation is Monte Carlo arithmetic (Parker, 1997).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

# The share of a tensor's size that counts as rounding whatever its noise is. For float64 it is the
# package's promise; for float32, about as many of its digits; for the others, four to eight steps.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 8e-3}
_COARSE_TOLERANCE = 3e-2
# How many times its noise a difference may be: see `Comparison._allowed`. Lower factors fail
# correct calls, because the noise is only a sample, and higher ones pass wrong tensors.
_NOISE_FACTOR, _LEAST_NOISE_FACTOR, _PURE_NOISE_FACTOR = 4.0, 1.5, 100.0
# A tensor that is off by this share of its size is wrong, unless its noise is nearly as large.
_WRONG_SHARE = 0.5
# A tensor whose noise is this share of its size is taken to be all noise. In 16 bits, the true
# gradients of a deep network have up to half.
_WIDE_NOISE_SHARE, _NARROW_NOISE_SHARE = 0.25, 0.6


class Size(NamedTuple):
    """The size of a tensor, in two norms.

    The largest magnitude shows a few wrong elements best, and the root mean square many.
    """

    largest: float = 0.0
    rms: float = 0.0

    @classmethod
    def of(cls, magnitudes: torch.Tensor) -> "Size":
        """Measures magnitudes, scaled so that their squares cannot overflow."""
        largest = magnitudes.max().item() if magnitudes.numel() else 0.0
        if largest in (0, math.inf):
            return cls(largest, largest)
        return cls(largest, largest * (magnitudes / largest).square().mean().sqrt().item())


class Comparison:
    """The difference between one tensor of the distributed call and that of the plain call."""

    def __init__(
        self,
        name: str,
        expected: torch.Tensor | None,
        actual: torch.Tensor | None,
        precision: Callable[[torch.dtype], torch.dtype],
    ) -> None:
        """`precision` gives the dtype in which a tensor of some dtype was computed."""
        self.name = name
        self._mismatch = _mismatch(expected, actual)
        self._noise = self._size = self._tolerance = Size()
        self._gap, self.difference = Size(math.inf, math.inf), math.inf
        self._is_discrete = self._has_no_number = False
        self._noise_share = _NARROW_NOISE_SHARE
        if expected is None or actual is None or self._mismatch:
            return
        gaps = _gaps(expected, actual)
        self._gap = Size.of(gaps)
        self.difference = self._gap.largest
        self._is_discrete = _is_discrete(expected)
        if self._is_discrete:
            self.difference = max(self.difference, Size.of(_distances(expected, actual)).largest)
            return
        magnitudes = _widened(expected).abs()
        self._size = Size.of(magnitudes[magnitudes.isfinite()])
        self._has_no_number = bool(magnitudes.numel() and magnitudes.isnan().all())
        dtype = precision(expected.dtype.to_real())
        share, limits = _TOLERANCE.get(dtype, _COARSE_TOLERANCE), torch.finfo(dtype)
        if limits.bits >= 32:
            self._noise_share = _WIDE_NOISE_SHARE
        # Near zero, the steps between numbers stop shrinking.
        smallest_step = limits.smallest_normal * limits.eps
        self._tolerance = Size(*(share * size + smallest_step for size in self._size))

    def add_noise(self, first: torch.Tensor | None, second: torch.Tensor | None) -> None:
        """Takes this tensor from two plain calls whose weights differ in their last digits."""
        if first is not None and second is not None and not _mismatch(first, second):
            noise = Size.of(_gaps(first, second).nan_to_num(posinf=0))
            self._noise = Size(*map(max, self._noise, noise))

    @property
    def excess(self) -> float:
        """The difference as a multiple of what rounding explains. Up to 1 is a match."""
        return max(
            gap and (gap / allowed if allowed else math.inf)
            for gap, allowed in zip(self._gap, self._allowed(), strict=True)
        )

    @property
    def needs_noise(self) -> bool:
        """Whether it differs in a way that more noise than is known so far could explain."""
        return self.excess > 1 and self.difference < math.inf

    @property
    def is_conclusive(self) -> bool:
        """Whether a tensor of zeros in its place would have been noticed."""
        return not self._has_no_number and not 0 < self._size.rms <= self._allowed().rms

    def _allowed(self) -> Size:
        """Returns the largest difference that rounding explains."""
        if self._is_discrete:
            return Size(*(_LEAST_NOISE_FACTOR * noise for noise in self._noise))
        if self._noise.rms > self._noise_share * self._size.rms:
            # No digit is right, as in the gradient of a bias before BatchNorm, which is zero but
            # for rounding. Another order of summing leaves a remainder of another size.
            factor = _PURE_NOISE_FACTOR
        else:
            wrong = _WRONG_SHARE * self._size.rms / (self._noise.rms or math.inf)
            factor = min(_NOISE_FACTOR, max(wrong, _LEAST_NOISE_FACTOR))
        return Size(
            self._tolerance.largest + max(factor, _NOISE_FACTOR) * self._noise.largest,
            self._tolerance.rms + factor * self._noise.rms,
        )

    def __str__(self) -> str:
        if self._mismatch:
            return f"{self.name}, which {self._mismatch}"
        if self.difference == math.inf:
            return f"{self.name}, which has NaN or infinity where the other call has not"
        if self._is_discrete:
            return f"{self.name}, in which {100 * self._gap.rms**2:.3g}% of the elements differ"
        return (
            f"{self.name}, which is off by {self.difference:.3g} "
            f"where its largest value is {self._size.largest:.3g}"
        )


def _mismatch(expected: torch.Tensor | None, actual: torch.Tensor | None) -> str | None:
    """Says why the elements of the two cannot be compared, if they cannot."""
    if expected is None or actual is None:
        return f"only the {'plain' if actual is None else 'distributed'} call has"
    if expected.shape != actual.shape:
        return f"has the shape {tuple(actual.shape)} instead of {tuple(expected.shape)}"
    if expected.dtype != actual.dtype:
        return f"is {actual.dtype} instead of {expected.dtype}"
    return None


def _is_discrete(tensor: torch.Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _distances(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return (_widened(first) - _widened(second)).abs()


def _gaps(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Returns how far apart the elements are. Integers are labels, and so 0 or 1 apart."""
    if _is_discrete(first):
        return (first != second).double()
    same = (first == second) | (first.isnan() & second.isnan())
    return _distances(first, second).nan_to_num(math.inf, math.inf).masked_fill(same, 0)
