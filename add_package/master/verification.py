"""`verify`: runs a model both ways, and compares."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from add_package.errors import BadType, Error
from add_package.master.recorder import tensors_in
from add_package.master.wrapper import Distributed
from add_package.tiling.capture import CAPTURES
from add_package.tiling.rules.dropout import dropout


@dataclass(frozen=True)
class Verification:
    """The largest absolute differences from plain PyTorch. True if they are only rounding."""

    # Of the outputs, and of buffers such as running statistics.
    output_difference: float
    # None if nothing has a gradient.
    gradient_difference: float | None
    ok: bool
    remote_fraction: float

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        gradients = self.gradient_difference
        return (
            f"{'Matches' if self.ok else 'DIFFERS from'} plain PyTorch. Largest output difference "
            f"{self.output_difference:.3g}, largest gradient difference "
            f"{'not checked' if gradients is None else format(gradients, '.3g')}. "
            f"Workers did {self.remote_fraction:.0%} of the convolutions."
        )


class _Outcome(NamedTuple):
    outputs: list[torch.Tensor]
    gradients: list[torch.Tensor]
    buffers: list[torch.Tensor]


def verify(fast: Distributed, /, *args: Any, **kwargs: Any) -> Verification:
    """Calls `fast` and its plain model with these arguments, forward and backward.

    Parameters, gradients, buffers and the random generators are left as they were. Dropout is off
    in both calls, because the workers' masks are not PyTorch's.
    """
    if not isinstance(fast, Distributed):
        raise BadType("verify takes the result of ap.distribute, then the model's arguments.")
    model = fast._add_package.model

    def without_dropout(*args: Any, **kwargs: Any) -> Any:
        with _NoDropout():
            return model(*args, **kwargs)

    plain = _trial(model, without_dropout, args, kwargs)
    if not plain.outputs:
        raise Error("The model returns no tensor that verify can find. Return a tuple or a dict.")
    spread = _trial(model, partial(fast._add_package.forward, without_dropout), args, kwargs)
    # Each output has its own scale. A gradient may be zero but for rounding, so they share one.
    expected, actual = ([*outcome.outputs, *outcome.buffers] for outcome in (plain, spread))
    each = [_compare(expected[i : i + 1], actual[i : i + 1]) for i in range(len(expected) + 1)]
    outputs, outputs_ok = max(gap for gap, _ in each), all(close for _, close in each)
    gradients, gradients_ok = _compare(plain.gradients, spread.gradients)
    ok = outputs_ok and gradients_ok
    return Verification(
        outputs, gradients if plain.gradients else None, ok, fast.last_run.remote_fraction
    )


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if CAPTURES.get(func) is dropout else func(*args, **(kwargs or {}))


@contextlib.contextmanager
def state_restored(model: torch.nn.Module) -> Iterator[None]:
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise Error("The model's lazy layers have no weights yet. Call it once first.")
    attributes = [(vars(module), dict(vars(module))) for module in model.modules()]
    buffers = [(module, list(module._buffers.items())) for module in model.modules()]
    values = [(x, x.detach().clone()) for x in (*model.buffers(), *model.parameters())]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    for parameter, _ in gradients:
        parameter.grad = None
    # An optimizer may be stepped from these.
    hooks = [
        (table, dict(table)) for p in model.parameters() if (table := p._post_accumulate_grad_hooks)
    ]
    for table, _ in hooks:
        table.clear()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        for table, _ in attributes:
            table.clear()
        for table, saved in (*hooks, *attributes):
            table.update(saved)
        for module, named in buffers:
            for name, buffer in named:
                module._buffers[name] = buffer
        for tensor, value in values:
            tensor.data.copy_(value)
        for parameter, gradient in gradients:
            parameter.grad = gradient


def with_fresh_tensors(arguments: Any, sources: list[torch.Tensor]) -> Any:
    """Copies, for a model to change as it likes. Those that get a gradient join `sources`."""

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        sources.extend([leaf] if leaf.requires_grad else [])
        return leaf.clone()

    return tree_map_only(torch.Tensor, fresh, arguments)


def _trial(model: torch.nn.Module, call: Any, args: Any, kwargs: Any) -> _Outcome:
    sources: list[torch.Tensor] = [x for x in model.parameters() if x.requires_grad]
    with state_restored(model):
        args, kwargs = with_fresh_tensors((args, kwargs), sources)
        outputs = tensors_in(call(*args, **kwargs), deep=True)
        ends = [output for output in outputs if output.requires_grad]
        if ends and sources:
            # Random, because a plain sum hides errors that cancel.
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(x.shape, generator=generator, device="cpu").to(x) for x in ends]
            torch.autograd.backward(ends, seeds)
        gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in sources if ends]
        buffers = [buffer.detach().clone() for buffer in model.buffers()]
        return _Outcome([output.detach().clone() for output in outputs], gradients, buffers)


def _compare(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> tuple[float, bool]:
    """The largest difference, and whether it is small beside the largest value."""
    if [x.shape for x in expected] != [x.shape for x in actual]:
        return math.inf, False
    largest = scale = 0.0
    for first, second in zip(expected, actual, strict=True):
        if first.numel():
            first, second = (
                x.to_dense().cpu().to(torch.promote_types(x.dtype, torch.float64))
                for x in (first, second)
            )
            same = (first == second) | (first.isnan() & second.isnan())
            gaps = (first - second).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0)
            largest = max(largest, gaps.max().item())
            scale = max(scale, first.abs().nan_to_num(0, 0).max().item())
    floats = [torch.finfo(x.dtype).eps for x in expected if x.is_floating_point()]
    return largest, largest <= max(floats, default=0) ** 0.4 * scale
