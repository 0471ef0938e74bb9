"""Says which dimension of a tensor each axis of an array is.

A model takes (batch, channels, *space). An array has its axes in any order, may lack those of
size 1, and without `axes` is taken to be in the model's order.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from add_package.api.arrays.outputs import described
from add_package.errors import BadOption, BadType, Error, kind_of
from add_package.tiling.graph import Shape

# For each axis of an array, its dimension in the tensor. It is None for an extra axis of size 1.
Dims = tuple[int | None, ...]

_BATCH, _CHANNEL = "N", "C"
# tifffile calls the colours of a pixel its samples.
_SYNONYMS = str.maketrans("BS", _BATCH + _CHANNEL)
# Time, and tifffile's letters for a stack of images. They may be space or the batch.
_SEQUENCES = "TIQ"
_SPACE = "DHWZYXL"
# PyTorch's convolutions have at most this many spatial axes.
_MOST_SPACE = 3


class Layout(NamedTuple):
    """The shape of a tensor, and where an array's axes are in it."""

    shape: Shape
    dims: Dims


class FirstConvolution(NamedTuple):
    """What a model's first convolution takes. That is a hint at what the model takes."""

    channels: int
    space: int

    @classmethod
    def of(cls, model: torch.nn.Module) -> "FirstConvolution | None":
        layers: Iterator[Any] = model.modules()
        for layer in layers:
            if hasattr(layer, "kernel_size") and hasattr(layer, "in_channels"):
                return cls(layer.in_channels, len(layer.kernel_size))
        return None

    def takes(self, shape: Shape) -> bool:
        return len(shape) == 2 + self.space and shape[1] == self.channels


class ModelOrder:
    """The axes of arrays that are in the model's order, but for leading ones of size 1."""

    def __init__(self, source: Shape, model: torch.nn.Module) -> None:
        """The source gets the axes that the first convolution needs, if the channels then match."""
        first = FirstConvolution.of(model)
        full = (1,) * (2 + (first.space if first else 2) - len(source)) + source
        fits = full[1] == first.channels if first else len(source) == 2
        shape = full if fits and (first or not [*model.parameters()]) else source
        self.source, self._first = Layout(shape, _aligned_at_end(source, shape)), first

    def misfit(self, failure: Exception) -> BadOption | None:
        """Returns None, since the model got the source as it is. Its own error may get a hint."""
        first, shape = self._first, self.source.shape
        if first and not first.takes(shape) and first.channels in shape[-1:]:
            failure.add_note(
                f"source has the shape {shape}, and the model's first convolution takes "
                f"{first.channels} channels. If they come last, say so, as in axes='HWC'."
            )
        return None

    def of_out(self, name: str, out: Shape, result: Shape) -> Dims:
        """Returns where the axes of an `out` are in a result, or raises if it does not fit."""
        if _without_leading_ones(out) != _without_leading_ones(result):
            raise BadOption(
                f"{name} has the shape {out}, and the model's result {result}. Give it that "
                "shape. If the arrays' axes are in another order, name them, as in axes='HWC'."
            )
        return _aligned_at_end(out, result)


class NamedAxes:
    """The axes of arrays as the user has named them, with one letter each."""

    def __init__(self, axes: Any, source: Shape, model: torch.nn.Module, out: Any) -> None:
        """`out` is only named in errors."""
        self._given, self._first = axes, FirstConvolution.of(model)
        self._subject = (
            f"axes is {axes!r}, source has the shape {source}, and out is {described(out)}."
        )
        letters = _parse(axes, len(source), self._subject)
        size = dict(zip(letters, source, strict=True))
        space = [letter for letter in letters if letter not in (_BATCH, _CHANNEL)]
        most = self._first.space if self._first else _MOST_SPACE
        sequences = [letter for letter in space if letter in _SEQUENCES]
        if len(space) > most and sequences and _BATCH not in letters:
            space.remove(sequences[0])
            letters = letters.replace(sequences[0], _BATCH)
            size[_BATCH] = size[sequences[0]]
        # OME-Zarr gives a flat image a Z of size 1, which a model for flat images must not see.
        for letter in [letter for letter in space if size[letter] == 1]:
            if len(space) > most:
                space.remove(letter)
        self._letters, self._space = letters, "".join(space)
        order = _BATCH + _CHANNEL + self._space
        dims = tuple(order.index(letter) if letter in order else None for letter in letters)
        self.source = Layout(tuple(size.get(letter, 1) for letter in order), dims)

    def misfit(self, failure: Exception) -> BadOption | None:
        """Returns the error for a model that has failed, if the axes are the likely cause."""
        is_of_cluster = isinstance(failure, Error) and type(failure) is not Error
        if is_of_cluster or not self._first or self._first.takes(self.source.shape):
            return None
        return BadOption(
            f"{self._subject} So the model gets {self.source.shape}, but its first convolution "
            f"takes {self._first.channels} channels and {self._first.space} spatial axes. "
            f"Name the channels C, and an axis of separate images N. The call raised: {failure}"
        )

    def of_out(self, name: str, out: Shape, result: Shape) -> Dims:
        """Returns where the axes of an `out` are in a result, or raises if it does not fit."""
        forms = [Layout(_sizes(dims, result), dims) for dims in self._arrangements(result)]
        for form in forms:
            if (dims := _leaving_out_ones(form, out)) is not None:
                return dims
        raise BadOption(
            f"{name} has the shape {out}, and the model's result {result}, which is "
            f"{forms[0].shape} with axes={self._given!r}. Give it that shape. "
            "Axes of size 1 may be left out."
        )

    def _arrangements(self, result: Shape) -> Iterator[Dims]:
        """Yields the ways in which an array may hold a result, the likeliest first."""
        is_image = len(result) == 2 + len(self._space)
        for order in self._readings(result):
            letters = self._letters
            if _BATCH not in letters and _BATCH in order and result[0] != 1:
                letters = _BATCH + letters
            choices = [letters]
            if _CHANNEL not in letters and _CHANNEL in order:
                at = letters.index(self._space[0]) if self._space else len(letters)
                choices = [letters[:at] + _CHANNEL + letters[at:], letters + _CHANNEL]
            for choice in choices:
                yield tuple(order.index(letter) if letter in order else None for letter in choice)
        if not is_image:
            yield tuple(range(len(result)))

    def _readings(self, result: Shape) -> Iterator[str]:
        """Yields the letters that the dimensions of a result may have."""
        space, batch = self._space, self.source.shape[0]
        if len(result) == 2 + len(space):
            yield _BATCH + _CHANNEL + space
        has_batch = result[:1] == (batch,)
        # A label map; an image without its batch axis; a pooled vector; a squeezed map.
        for order in (_BATCH + space, _CHANNEL + space, _BATCH + _CHANNEL, space):
            is_possible = has_batch if _BATCH in order else batch == 1 and not has_batch
            if len(order) == len(result) and is_possible:
                yield order


def _parse(axes: Any, rank: int, subject: str) -> str:
    """Returns the letters in upper case, with N for the batch and C for the channels."""
    if not isinstance(axes, str):
        raise BadType(f"axes is {kind_of(axes)}. Give a letter for each axis, such as 'HWC'.")
    letters = axes.upper().translate(_SYNONYMS)
    if unknown := sorted(set(letters) - {_BATCH, _CHANNEL, *_SEQUENCES, *_SPACE}):
        raise BadOption(
            f"{subject} {unknown[0]!r} names no axis. Use N for the batch, C for the channels, "
            f"T for time, and {', '.join(_SPACE)} for space."
        )
    if repeated := [letter for letter in letters if letters.count(letter) > 1]:
        raise BadOption(f"{subject} Two axes are {repeated[0]}. Give each a letter of its own.")
    if len(letters) != rank:
        raise BadOption(f"{subject} Give {rank} letters, one for each axis of source.")
    return letters


def _sizes(dims: Dims, shape: Shape) -> Shape:
    return tuple(1 if dim is None else shape[dim] for dim in dims)


def _leaving_out_ones(form: Layout, shape: Shape) -> Dims | None:
    """Returns the dims of `shape`, if it is the form's without some axes of size 1."""
    dims: list[int | None] = []
    for size, dim in zip(*form, strict=True):
        if shape[len(dims) : len(dims) + 1] == (size,):
            dims.append(dim)
    is_whole = len(dims) == len(shape) and math.prod(shape) == math.prod(form.shape)
    return tuple(dims) if is_whole else None


def _aligned_at_end(array: Shape, tensor: Shape) -> Dims:
    return tuple(dim if dim >= 0 else None for dim in range(len(tensor) - len(array), len(tensor)))


def _without_leading_ones(shape: Sequence[int]) -> Shape:
    return tuple(shape[next((i for i, size in enumerate(shape) if size != 1), len(shape)) :])
