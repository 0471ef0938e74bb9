"""`verify`, which runs a model both plainly and distributed, and compares the results."""

import contextlib
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from add_package import torch_compat
from add_package.api.comparison import Comparison
from add_package.api.local_cache import LocalCache
from add_package.api.model_state import state_restored, with_fresh_tensors
from add_package.api.wrapper import Distributed, takes_in_place_models
from add_package.errors import BadType, Error
from add_package.recording.containers import named_tensors
from add_package.tiling.capture import CAPTURES
from add_package.tiling.precision import without_tf32
from add_package.tiling.rules.dropout import dropout

# The most pairs of plain calls that measure the noise. A tensor of one element needs several, and
# each pair costs two forward and backward passes.
_NOISE_PAIRS = 6
# How far those calls move each weight, in steps of its dtype. Long sums in float32 and float64
# gather many roundings. Narrower dtypes are summed in float32, and rounded once.
_WIDE_STEPS, _NARROW_STEPS = 16.0, 0.25


@dataclass(frozen=True)
class Verification:
    """How a distributed call differs from plain PyTorch. True if that is only rounding."""

    # The largest absolute difference of the outputs, and of buffers such as running statistics.
    output_difference: float
    # The largest absolute difference of the gradients, or None if nothing has a gradient.
    gradient_difference: float | None
    ok: bool
    remote_fraction: float
    # The tensor that differs most for its own tolerance. None if all are equal.
    worst: str | None = None
    _details: str = field(default="", compare=False)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        gradients = self.gradient_difference
        return (
            f"{'Matches' if self.ok else 'DIFFERS from'} plain PyTorch. Largest output difference "
            f"{self.output_difference:.3g}, largest gradient difference "
            f"{'not checked' if gradients is None else format(gradients, '.3g')}. "
            f"Workers did {self.remote_fraction:.0%} of the convolutions.{self._details}"
        )


class _CallTensors(NamedTuple):
    """The tensors of one call, on the CPU, by the names that the report gives them."""

    outputs: dict[str, torch.Tensor]
    buffers: dict[str, torch.Tensor]
    gradients: dict[str, torch.Tensor]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.outputs | self.buffers | self.gradients


@takes_in_place_models
@without_tf32()
def verify(fast: Distributed, /, *args: Any, **kwargs: Any) -> Verification:
    """Calls `fast` and its plain model with these arguments, forward and backward.

    Each output, buffer and gradient is compared on its own scale. Where one differs, more plain
    calls measure how much of that is rounding.

    Parameters, gradients, buffers and the random generators are left as they were. Dropout is off
    in all calls, because the largest masks are not PyTorch's. So is TF32, whose rounding is
    thousands of times that of float32.
    """
    if not isinstance(fast, Distributed):
        raise BadType("verify takes the result of ap.distribute, then the model's arguments.")
    if reason := torch_compat.lacking("distribute"):
        raise Error(f"There is nothing to verify: every call is the plain one, because {reason}.")
    distribution = fast._add_package
    model = distribution.model

    def without_dropout(*args: Any, **kwargs: Any) -> Any:
        with _NoDropout():
            return model(*args, **kwargs)

    precision = _PrecisionWatcher()

    def watched(*args: Any, **kwargs: Any) -> Any:
        with precision:
            return without_dropout(*args, **kwargs)

    def perturbed(seed: int, sign: int) -> dict[str, torch.Tensor]:
        # A sum of gradients in 16 bits rounds alike until its terms change by much more than the
        # weights do. Backward is linear, so scaling it changes nothing but that rounding.
        scale = random.Random(f"{seed} {sign}").uniform(0.7, 1) if precision.narrow else 1
        with state_restored(model):
            _perturb(model, precision, seed, sign)
            return _run_and_collect(model, without_dropout, args, kwargs, scale).tensors

    plain = _run_and_collect(model, watched, args, kwargs)
    if not plain.outputs:
        raise Error("The model returns no tensor that verify can find. Return a tuple or a dict.")
    # What this call teaches about staying local does not hold for one with dropout.
    usual, distribution.local_cache = distribution.local_cache, LocalCache(model)
    try:
        spread = _run_and_collect(
            model, partial(distribution.forward, without_dropout), args, kwargs
        )
    finally:
        distribution.local_cache = usual
    remote_fraction = fast.last_run.remote_fraction
    expected, actual = plain.tensors, spread.tensors
    comparisons = [
        Comparison(name, expected.get(name), actual.get(name), precision.of)
        for name in expected | actual
    ]
    varying: list[str] = []
    if any(comparison.needs_noise for comparison in comparisons):
        # What changes between equal calls is not rounding, except in the sums of a GPU's backward.
        again = _run_and_collect(model, without_dropout, args, kwargs)
        is_cpu = all(weight.is_cpu for weight in model.parameters())
        varying = [
            name
            for name, tensor in (again.tensors if is_cpu else again.outputs).items()
            if Comparison(name, expected.get(name), tensor, precision.of).excess > 1
        ]
        _measure_noise([c for c in comparisons if c.name not in varying], perturbed)
    return _report(comparisons, {*plain.gradients, *spread.gradients}, varying, remote_fraction)


def _measure_noise(
    comparisons: list[Comparison], perturbed: Callable[[int, int], dict[str, torch.Tensor]]
) -> None:
    """Runs pairs of perturbed calls, until their noise explains every difference."""
    for seed in range(_NOISE_PAIRS):
        if not any(comparison.needs_noise for comparison in comparisons):
            return
        # In opposite directions, so that a ReLU or a maximum that rounding can tip differs
        # between the two.
        up, down = perturbed(seed, 1), perturbed(seed, -1)
        for comparison in comparisons:
            comparison.add_noise(up.get(comparison.name), down.get(comparison.name))


def _report(
    comparisons: list[Comparison], gradients: set[str], varying: list[str], remote_fraction: float
) -> Verification:
    """Sums the comparisons up. `varying` names the tensors in which two plain calls differ."""
    worst = max(comparisons, key=lambda comparison: comparison.excess)
    details = ""
    if 0 < worst.excess <= 1:
        details = (
            "\nEach tensor differs only by rounding, for its size. "
            f"The nearest to its limit is {worst}."
        )
    if wrong := sum(comparison.excess > 1 for comparison in comparisons):
        details += f"\nThe worst tensor is {worst}."
        details += f" {wrong} of {len(comparisons)} tensors differ by more than rounding."
        if varying:
            details += (
                f"\nTwo plain calls differ too, first in {varying[0]}. Look for state or a random "
                "generator of the model's own."
            )
    if unsure := [c.name for c in comparisons if c.excess <= 1 and not c.is_conclusive]:
        details += (
            f"\nIn plain PyTorch too, {len(unsure)} of {len(comparisons)} tensors are NaN or "
            f"mostly rounding noise, so only their size was checked. The first is {unsure[0]}."
        )
    return Verification(
        max(c.difference for c in comparisons if c.name not in gradients),
        max((c.difference for c in comparisons if c.name in gradients), default=None),
        not wrong,
        remote_fraction,
        worst.name if worst.excess else None,
        details,
    )


def _perturb(model: torch.nn.Module, precision: "_PrecisionWatcher", seed: int, sign: int) -> None:
    """Changes the last digits of the weights. The inputs stay, because they may be labels."""
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.is_floating_point():
            dtype = precision.of(weight.dtype)
            steps = _WIDE_STEPS if dtype.itemsize >= 4 else _NARROW_STEPS
            shares = torch.randn(weight.shape, generator=generator, device="cpu").to(weight)
            weight.data.addcmul_(weight.data, shares, value=sign * steps * torch.finfo(dtype).eps)


class _PrecisionWatcher(TorchFunctionMode):
    """Notes whether a call computes in 16 bits, as under autocast, which its results hide."""

    narrow: torch.dtype | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_narrow = getattr(result, "dtype", None) in (torch.float16, torch.bfloat16)
        # A mere cast, or a new tensor, is no arithmetic.
        if is_narrow and sum(isinstance(operand, torch.Tensor) for operand in args) > 1:
            self.narrow = self.narrow if self.narrow == torch.bfloat16 else result.dtype
        return result

    def of(self, dtype: torch.dtype) -> torch.dtype:
        """Returns the dtype whose rounding a tensor of `dtype` has been through."""
        return self.narrow if self.narrow and dtype == torch.float32 else dtype


class _NoDropout(TorchFunctionMode):
    """A mode that turns dropout off, without touching the `training` flag of any module."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Inside a checkpoint it stays on, as it will be in the recomputation. Its masks are plain.
        if CAPTURES.get(func) is dropout and (
            torch.compiler.is_dynamo_compiling() or not torch_compat.saved_tensor_hooks()
        ):
            return args[0]
        return func(*args, **(kwargs or {}))


def _run_and_collect(
    model: torch.nn.Module, call: Callable[..., Any], args: Any, kwargs: Any, scale: float = 1
) -> _CallTensors:
    """Runs forward, and backward from `scale` times the usual gradients, which it divides out."""
    sources: dict[str, torch.Tensor] = dict(model.named_parameters())

    def fresh(name: object, argument: Any) -> Any:
        leaves: list[torch.Tensor] = []
        copy = with_fresh_tensors(argument, leaves)
        for number, leaf in enumerate(leaves):
            sources[f"input {name}" + (f" (tensor {number})" if len(leaves) > 1 else "")] = leaf
        return copy

    with state_restored(model), contextlib.ExitStack() as stack:
        # Autocast keeps its copies of the weights, and would not see them change.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        args = [fresh(number, argument) for number, argument in enumerate(args)]
        kwargs = {name: fresh(name, argument) for name, argument in kwargs.items()}
        outputs = dict(named_tensors("output", call(*args, **kwargs)))
        if ends := [output for output in outputs.values() if output.requires_grad]:
            # Random, because a plain sum hides errors that cancel.
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in ends]
            torch.autograd.backward(ends, [scale * seed for seed in seeds])
        gradients = {name: x.grad for name, x in sources.items() if x.grad is not None}
        return _CallTensors(
            {name: _copy(output) for name, output in outputs.items()},
            {f"buffer {name}": _copy(buffer) for name, buffer in model.named_buffers()},
            {f"gradient of {name}": _copy(grad) / scale for name, grad in gradients.items()},
        )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True)
