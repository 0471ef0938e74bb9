"""Variances and vector norms. Like sums, they are barriers along a dimension that tiles divide."""

import math
from typing import Any

import torch

from add_package.tiling.capture import Call, Invalid, NoRule, Operand, captures, dimensions
from add_package.tiling.graph import Node
from add_package.tiling.regions import Part, Region
from add_package.tiling.rules.dimwise import Statistic, dimwise, keeps_dims
from add_package.tiling.rules.pointwise import apply


@captures("var std var_mean std_mean")
def variance(
    call: Call,
    input: Operand,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    axis: Any = None,
    keepdims: bool = False,
) -> list[Operand]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    (x,), dims = call.of_one_dtype(input), dimensions(dim if axis is None else axis, input.ndim)
    correction = int(unbiased) if correction is None else correction
    count = math.prod(x.shape[dim] for dim in dims)
    if isinstance(correction, Operand) or count <= correction:
        raise NoRule("it has no degrees of freedom")
    name = call.signature.function.__name__
    spread = call.add("variance", [x], dims, correction, count, name.startswith("std"))
    return [spread, call.add("total", [x], dims, True)] if name.endswith("mean") else [spread]


def _has_partials(order: Any) -> bool:
    """Says whether the norm of the tiles' norms is the whole norm, with the same gradient.

    It is not so for the largest element, whose gradient is shared among all that tie.
    """
    return isinstance(order, int | float) and 1 <= order < math.inf


def _norm(call: Call, x: Operand, order: Any, dim: Any) -> list[Operand]:
    dims = dimensions(dim, x.ndim)
    if not _has_partials(order):
        return dimwise(call, dims, call.signature.args, call.signature.kwargs)
    if not x.dtype.is_floating_point:
        raise Invalid("its operand is not floating-point")
    return [call.add("norm", [call.cast(x, call.result.dtype)], dims, order)]


@captures("norm")
def norm(
    call: Call,
    input: Operand,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: Operand | None = None,
    dtype: torch.dtype | None = None,
) -> list[Operand]:
    if out:
        raise NoRule("there is no rule for these arguments")
    return _norm(call, input, 2 if p in ("fro", None) else p, dim)


@captures("vector_norm", within="linalg")
def vector_norm(
    call: Call,
    x: Operand,
    ord: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> list[Operand]:
    return _norm(call, x, ord, dim)


@captures("normalize")
def normalize(
    call: Call,
    input: Operand,
    p: float = 2.0,
    dim: Any = 1,
    eps: float = 1e-12,
    out: Operand | None = None,
) -> list[Operand]:
    dims = dimensions(dim, input.ndim)
    if out or isinstance(eps, Operand):
        raise NoRule("there is no rule for these arguments")
    if not _has_partials(p):
        return dimwise(call, dims, (input, p, dim, eps), {})
    shape = [1 if dim in dims else size for dim, size in enumerate(input.shape)]
    length = call.add("norm", [input], dims, p, shape=shape)
    return [apply(call, "torch.div", input, apply(call, "torch.clamp_min", length, eps))]


def _widened(part: Part) -> torch.Tensor:
    """Returns a part's elements in at least float32, so that its partial is rounded only once."""
    return part.tensor.to(torch.promote_types(part.tensor.dtype, torch.float32))


class Variance(Statistic, op="variance"):
    """A variance or a standard deviation.

    Attributes: the dimensions, the correction, the elements behind each result, and is_std.
    """

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        (dims, correction, _, is_std), (part,) = node.attrs, parts
        function = torch.std if is_std else torch.var
        return function(part.tensor, dims, correction=correction, keepdim=keeps_dims(node, part))

    def partial(self, node: Node, parts: list[Part]) -> torch.Tensor:
        """Returns the tile's own standard deviation and mean, stacked."""
        x, keepdim = _widened(parts[0]), keeps_dims(node, parts[0])
        return torch.stack(torch.std_mean(x, node.attrs[0], correction=0, keepdim=keepdim))

    def combine(self, node: Node, partials: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Pools the spread within the tiles and that between them, by the law of total variance.

        A large mean then costs no precision. A constant has a spread of exactly zero, where a
        norm has PyTorch's gradient of zero, and a square root would have an infinite one.
        """
        _, correction, count, is_std = node.attrs
        within, means = partials.double().unbind(1)
        offsets = means - means[0]
        between = offsets - (shares * offsets).sum(0)
        weights = (shares * count / (count - correction)).sqrt()
        std = torch.linalg.vector_norm(torch.cat([weights * within, weights * between]), dim=0)
        return (std if is_std else std.square()).to(node.dtype)


class Norm(Statistic, op="norm"):
    """A vector norm of a finite order from 1 up. Attributes: the dimensions, and the order."""

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        dims, order = node.attrs
        return torch.linalg.vector_norm(parts[0].tensor, order, dims, keeps_dims(node, parts[0]))

    def partial(self, node: Node, parts: list[Part]) -> torch.Tensor:
        (dims, order), (part,) = node.attrs, parts
        return torch.linalg.vector_norm(_widened(part), order, dims, keeps_dims(node, part))

    def combine(self, node: Node, partials: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        return torch.linalg.vector_norm(partials.double(), node.attrs[1], 0).to(node.dtype)
