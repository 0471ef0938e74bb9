"""BatchNorm, InstanceNorm and GroupNorm, and PReLU, which also has one weight per channel.

With fixed statistics a normalisation is pointwise. With live ones it is two nodes: `moments`, a
barrier wherever tiles share a statistic, and `normalize`. One statistic covers a block of samples
and channels, and all of space:

                    samples      channels
    BatchNorm       all          1           (norm="tile": a group of samples)
    InstanceNorm    1            1
    GroupNorm       1            a group
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F

from add_package.tiling.capture import Call, Invalid, NoRule, Operand, RunningStats, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region, sizes
from add_package.tiling.rule import Axis, AxisLink, Reduction, Roles, Rule, passed_through, scaled


def _check(call: Call, x: Operand, *per_channel: Operand | None) -> None:
    """Raises `Invalid` unless the per-channel operands match `x` in dtype and in channels."""
    present = [operand for operand in per_channel if operand]
    dtypes = {operand.dtype for operand in present}
    mixed = dtypes == {torch.float32} and x.dtype.itemsize == 2
    if not x.dtype.is_floating_point or not (dtypes <= {x.dtype} or mixed):
        raise Invalid("its operands differ in dtype")
    if call.result.dim() < 2 or any(operand.shape != (x.shape[1],) for operand in present):
        raise Invalid("its weights do not match the channels")


def _live(
    call: Call,
    x: Operand,
    block: tuple[int, int],
    affine: tuple[Operand | None, Operand | None],
    eps: float,
    running: tuple[Operand | None, Operand | None, float] = (None, None, 0),
) -> Operand:
    """Adds a normalisation by the statistics of each `block` of samples and channels."""
    samples, channels = block
    starts = range(0, x.shape[0], samples)
    shape = (2, len(starts), x.shape[1] // channels)
    dtype = torch.promote_types(x.dtype, torch.float32)
    moments = call.add("moments", [x], samples, channels, shape=shape, dtype=dtype)
    mean, var, momentum = running
    if mean and var:
        pixels = math.prod(x.shape[2:])
        counts = tuple(min(samples, x.shape[0] - start) * pixels for start in starts)
        stats = RunningStats(moments.index, mean.index, var.index, momentum, counts)
        call.template.running_stats = stats
    elif mean or var:
        raise Invalid("it has only one of its running statistics")
    present = [operand is not None for operand in affine]
    return call.add("normalize", [x, moments, *affine], samples, channels, eps, *present)


def _fixed(
    call: Call, x: Operand, mean: Any, var: Any, weight: Any, bias: Any, eps: float
) -> Operand:
    """Adds a normalisation by running statistics."""
    if not (mean and var) or mean.grad or var.grad:
        raise Invalid("its running statistics are missing, or require a gradient")
    return call.add("batch_norm", [x, mean, var, weight, bias], eps, bool(weight), bool(bias))


@captures("batch_norm", within="F")
def batch_norm(
    call: Call,
    input: Operand,
    running_mean: Operand | None,
    running_var: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operand:
    _check(call, input, running_mean, running_var, weight, bias)
    if not training:
        return _fixed(call, input, running_mean, running_var, weight, bias, eps)
    samples = min(call.signature.norm_group or input.shape[0], input.shape[0])
    running = running_mean, running_var, momentum
    return _live(call, input, (samples, 1), (weight, bias), eps, running)


@captures("instance_norm", within="F")
def instance_norm(
    call: Call,
    input: Operand,
    running_mean: Operand | None = None,
    running_var: Operand | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operand:
    _check(call, input, running_mean, running_var, weight, bias)
    if not use_input_stats:
        return _fixed(call, input, running_mean, running_var, weight, bias, eps)
    return _live(call, input, (1, 1), (weight, bias), eps, (running_mean, running_var, momentum))


@captures("group_norm", within="F")
def group_norm(
    call: Call,
    input: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Operand:
    _check(call, input, weight, bias)
    return _live(call, input, (1, input.shape[1] // num_groups), (weight, bias), eps)


@captures("prelu")
def prelu(call: Call, input: Operand, weight: Operand) -> Operand:
    if input.ndim < 2 or weight.ndim != 1:
        raise NoRule("its operand has no channels")
    return call.add("prelu", call.of_one_dtype(input, weight))


def update_running_stats(
    stats: RunningStats, moments: torch.Tensor, mean: torch.Tensor, var: torch.Tensor
) -> None:
    """Updates the buffers as PyTorch does, with the unbiased variance, averaged over the groups.

    Each group counts by its size.
    """
    unbias = moments.new_tensor([count / max(count - 1, 1) for count in stats.counts])
    shares = moments.new_tensor([count / (sum(stats.counts) or 1) for count in stats.counts])[
        :, None
    ]
    for buffer, latest in ((mean, moments[0]), (var, moments[1] * unbias[:, None])):
        # Through `data`, because PyTorch's own update does not count as a change for autograd.
        buffer.data.copy_(stats.momentum * (shares * latest).sum(0) + (1 - stats.momentum) * buffer)


def _optional(parts: Iterable[Part], present: Iterable[bool]) -> list[torch.Tensor | None]:
    """Returns the next part's tensor for each operand that is `present`, and otherwise None."""
    remaining = iter(parts)
    return [next(remaining).tensor if there else None for there in present]


class _PerChannel(Rule):
    """The base of pointwise rules whose further operands have one value for each channel."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        weights = [AxisLink(0) if shape[0] == node.shape[1] else None for shape in shapes[1:]]
        return passed_through(range(len(node.shape)), len(shapes)) | {
            1: Axis([AxisLink(1), *weights])
        }


class FixedNorm(_PerChannel, op="batch_norm"):
    """A normalisation by running statistics.

    Operands: x, mean, var, weight, bias. Attributes: eps, has_weight, has_bias.
    """

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        x, mean, var = (part.tensor for part in parts[:3])
        weight, bias = _optional(parts[3:], node.attrs[1:])
        return F.batch_norm(x, mean, var, weight, bias, eps=node.attrs[0])


class PRelu(_PerChannel, op="prelu"):
    """PReLU. Operands: x, and a slope for each channel or one for all."""

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return F.prelu(parts[0].tensor, parts[1].tensor)


class Moments(Reduction, op="moments"):
    """The mean and the biased variance of each block, as [2, sample groups, channel groups]."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        samples, channels = node.attrs
        return {1: Axis([scaled(0, samples, 1)]), 2: Axis([scaled(1, channels, 1)])}

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return self.partial(node, parts)

    def reduced(self, node: Node, shape: Shape) -> Iterable[int]:
        return [*([0] if node.attrs[0] == shape[0] else []), *range(2, len(shape))]

    def partial(self, node: Node, parts: list[Part]) -> torch.Tensor:
        (samples, channels), (part,) = node.attrs, parts
        if _is_per_channel(part.tensor, samples, node.dtype):
            moments = _ChannelMoments.apply(part.tensor)
            if channels > 1:
                means, variances = moments.unflatten(1, (-1, channels))
                moments = _moments(means, [1]) + F.pad(variances.mean(1)[None], (0, 0, 1, 0))
            return moments[:, None]
        x = part.tensor.to(node.dtype).unflatten(1, (-1, channels))
        within = list(range(2, x.dim()))
        if samples == 1:
            return _moments(x, within)
        return torch.stack([_moments(group, [0, *within]) for group in x.split(samples)], 1)

    def combine(self, node: Node, partials: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Pools each tile's own mean and variance, so that a large mean costs no precision."""
        means, variances = partials.double().unbind(1)
        shares = shares[:, 0]
        mean = (shares * means).sum(0)
        var = (shares * (variances + (means - mean).square())).sum(0)
        return torch.stack([mean, var]).to(node.dtype)


def _is_per_channel(x: torch.Tensor, samples: int, dtype: torch.dtype) -> bool:
    """Returns whether BatchNorm's kernels apply, which make a third as many passes over memory."""
    is_one_block = len(x) <= samples
    return is_one_block and x.dtype == dtype and x.device.type in ("cpu", "cuda") and x.dim() > 2


class _ChannelMoments(torch.autograd.Function):
    """Each channel's mean and variance by BatchNorm's kernel, which has no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        moments = torch.stack(torch.batch_norm_update_stats(_dense(x), None, None, 0))
        ctx.save_for_backward(x, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        x, moments = ctx.saved_tensors
        of_mean, of_var = gradients[0] * x.shape[1] / x.numel()
        space = (..., *[None] * (x.dim() - 2))
        return torch.addcmul((of_mean - 2 * of_var * moments[0])[space], x, 2 * of_var[space])


def _dense(x: torch.Tensor) -> torch.Tensor:
    """Copies a part that has gaps, on which the kernels are slow. The copy keeps its layout."""
    return x if x.is_contiguous() or x.movedim(1, -1).is_contiguous() else x.clone()


def _moments(x: torch.Tensor, dims: list[int]) -> torch.Tensor:
    mean = x.mean(dims, keepdim=True)
    var = (x - mean).square().mean(dims)
    return torch.stack([mean.view_as(var), var])


class Normalize(Rule, op="normalize"):
    """A normalisation by the result of `Moments`.

    Operands: x, moments, weight, bias. Attributes: samples, channels, eps, has_weight, has_bias.
    """

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        samples, channels = node.attrs[:2]
        affine = len(shapes) - 2
        return passed_through(range(len(node.shape)), len(shapes)) | {
            0: Axis([AxisLink(0), scaled(1, 1, samples), *[None] * affine]),
            1: Axis([AxisLink(1), scaled(2, 1, channels), *[AxisLink(0)] * affine]),
        }

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        samples, channels, eps, *present = node.attrs
        x, moments = parts[0].tensor, parts[1].tensor
        for dim, block in ((1, samples), (2, channels)):
            if block > 1 and moments.shape[dim] > 1:
                groups = torch.arange(*out[dim - 1], device=x.device) // block
                moments = moments.index_select(dim, groups - parts[1].region[dim][0])
        weight, bias = _optional(parts[2:], present)
        if moments.shape[1] == 1 and _is_per_channel(x, samples, moments.dtype):
            (first, last), is_trained = out[0], x.requires_grad and torch.is_grad_enabled()
            is_block = first % samples == 0 and last == min(first + samples, node.shape[0])
            if is_trained and channels == 1 and is_block and sizes(out)[2:] == node.shape[2:]:
                # All that the statistics depend on is here, so one kernel gives the whole gradient.
                if x.is_cuda:
                    return torch.batch_norm(_dense(x), weight, bias, None, None, True, 0, eps, True)
                return _KnownMomentsNorm.apply(_dense(x), weight, bias, moments[:, 0].detach(), eps)
            return _with_live_statistics(x, moments[:, 0].expand(2, x.shape[1]), weight, bias, eps)
        scale = (moments[1] + eps).rsqrt() * (1 if weight is None else weight)
        space = (..., *[None] * (x.dim() - 2))
        centred = x - moments[0][space]
        if bias is None:
            return (centred * scale[space]).to(node.dtype)
        return torch.addcmul(bias[space], centred, scale[space]).to(node.dtype)

    def roles(self, node: Node) -> Roles:
        return Roles(batch=0)


class _KnownMomentsNorm(torch.autograd.Function):
    """BatchNorm in training, without another pass over `x` for its moments."""

    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: Any, bias: Any, moments: torch.Tensor, eps: float
    ) -> torch.Tensor:
        mean, var = moments.contiguous()
        ctx.save_for_backward(x, weight, mean, (var + eps).rsqrt())
        ctx.eps = eps
        return torch.batch_norm(x, weight, bias, mean, var, False, 0, eps, False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        x, weight, *saved = ctx.saved_tensors
        found = torch.ops.aten.native_batch_norm_backward(
            gradients[0], x, weight, None, None, *saved, True, ctx.eps, ctx.needs_input_grad[:3]
        )
        return *found, None, None


def _with_live_statistics(
    x: torch.Tensor,
    moments: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor:
    """Normalises with BatchNorm's kernel, so that gradients also reach `moments`.

    The kernel takes its statistics for constants. Their gradients go through a weight and a bias
    that have the layer's values, and vary with the statistics as the result does.
    """
    (mean, var), (fixed_mean, fixed_var) = moments, moments.detach().contiguous()
    scale = (var + eps).rsqrt() * (1 if weight is None else weight)
    shift = (fixed_mean - mean) * scale + (0 if bias is None else bias)
    stretch = scale * (fixed_var + eps).sqrt()
    return torch.batch_norm(_dense(x), stretch, shift, fixed_mean, fixed_var, False, 0, eps, False)
