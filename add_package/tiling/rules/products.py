"""Products of matrices, in batches or not, and `einsum`. Each becomes one `einsum` node.

A node names the dimensions of its operands and of its result by numbers, as the "sublist" form of
`torch.einsum` does. A subscript that the result lacks is summed over, and is a barrier where tiles
divide it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from add_package.tiling.capture import Call, NoRule, Operand, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Reduction, Roles
from add_package.tiling.rules.pointwise import apply

Subscripts = Sequence[int]
# `torch.einsum` has one subscript for each letter of the alphabet, in both cases.
_MAX_SUBSCRIPTS = 52


def _contract(
    call: Call, operands: Sequence[Operand], terms: Sequence[Sequence[Any]], result: Sequence[Any]
) -> Operand:
    """Adds an `einsum` node. `terms` and `result` name each dimension by anything hashable."""
    names = list(dict.fromkeys(name for term in terms for name in term))
    if len(names) > _MAX_SUBSCRIPTS:
        raise NoRule("it has too many dimensions")
    *numbered, kept = ([names.index(name) for name in term] for term in (*terms, result))
    return call.add("einsum", operands, numbered, kept)


def product(call: Call, left: Operand, right: Operand) -> Operand:
    """Adds `left @ right`, which has the shape of the call's result."""
    rows, columns = ["row"][: left.ndim - 1], ["column"][: right.ndim - 1]
    # Batch dimensions count from the end, which is how they broadcast.
    terms = [
        [*range(2 - left.ndim, 0), *rows, "inner"],
        [*range(2 - right.ndim, 0), "inner", *columns],
    ]
    batch = range(2 - max(left.ndim, right.ndim), 0)
    return _contract(call, [left, right], terms, [*batch, *rows, *columns])


@captures("matmul __matmul__ mm bmm mv dot")
def matmul(call: Call, input: Operand, other: Operand) -> Operand:
    if not isinstance(other, Operand):
        raise NoRule("there is no rule for these arguments")
    left, right = call.of_one_dtype(input, other)
    if right.ndim == 2 and left.ndim != 2:  # A linear layer, on every pixel or token.
        weight = call.add("permute", [right], (1, 0), shape=right.shape[::-1])
        return call.add("linear", [left, weight])
    return product(call, left, right)


@captures("baddbmm addmm")
def add_product(
    call: Call, input: Operand, left: Operand, right: Operand, *, beta: float = 1, alpha: float = 1
) -> Operand:
    if isinstance(alpha, Operand) or isinstance(beta, Operand) or (beta == 0 and input.grad):
        raise NoRule("there is no rule for these arguments")
    input, left, right = call.of_one_dtype(input, left, right)
    if alpha != 1:  # Before the product, whose half-precision result might otherwise overflow.
        left = apply(call, "torch.mul", left, alpha)
    result = product(call, left, right)
    if beta == 0:  # PyTorch then ignores `input`, which is often uninitialised.
        return result
    return apply(call, "torch.add", result, apply(call, "torch.mul", input, beta))


@captures("einsum", within="torch")
def einsum(call: Call, equation: str, *operands: Any) -> Operand:
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or not call.results:
        raise NoRule("there is no rule for these arguments")
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [_named(term, x.ndim) for term, x in zip(inputs.split(","), operands, strict=True)]
    if not arrow:  # The result then has the letters that occur once, in alphabetical order.
        counts = Counter(filter(str.isalpha, inputs))
        output = "..." + "".join(sorted(letter for letter in counts if counts[letter] == 1))
    return _contract(call, call.of_one_dtype(*operands), terms, _named(output, call.result.dim()))


def _named(term: str, ndim: int) -> list[str | int]:
    """Names each dimension by its letter, or by its place from the end of the ellipsis."""
    before, _, after = term.partition("...")
    return [*before, *range(len(before) + len(after) - ndim, 0), *after]


def _lengths(terms: Sequence[Subscripts], shapes: Sequence[Shape]) -> dict[int, int]:
    """Returns the length of each subscript. An operand may have 1 instead, and is broadcast."""
    lengths: dict[int, int] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for subscript, size in zip(term, shape, strict=True):
            lengths[subscript] = max(lengths.get(subscript, 1), size)
    return lengths


class Einsum(Reduction, op="einsum"):
    """A sum of products. Attributes: the subscripts of each operand, and those of the result."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        terms, result = node.attrs

        def link(subscript: int, size: int, term: Subscripts, shape: Shape) -> AxisLink | None:
            varies = subscript in term and shape[term.index(subscript)] == size
            return AxisLink(term.index(subscript)) if varies else None

        operands = list(zip(terms, shapes, strict=True))
        return {
            dim: Axis([link(subscript, node.shape[dim], *operand) for operand in operands])
            for dim, subscript in enumerate(result)
            if not self._is_diagonal(node, subscript)
        }

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return self._einsum(node, parts, node.dtype)

    def roles(self, node: Node) -> Roles:
        is_linear_layer = node.attrs == (((0, 1), (1, 2)), (0, 2))
        return Roles(channel=1 if is_linear_layer else None)

    def flops(self, node: Node, shapes: list[Shape]) -> int:
        """Counts as if the operands were multiplied from left to right."""
        terms, result = node.attrs
        lengths, total, held = _lengths(terms, shapes), 0, set(terms[0])
        for place in range(1, len(terms)):
            held.update(terms[place])
            total += 2 * math.prod(lengths[subscript] for subscript in held)
            held &= set(result).union(*terms[place + 1 :])
        return total

    def reduced(self, node: Node, shape: Shape) -> Iterable[int]:
        terms, result = node.attrs
        return [
            dim
            for dim, subscript in enumerate(terms[0])
            if subscript not in result and not self._is_diagonal(node, subscript)
        ]

    def partial_reads(self, node: Node, shapes: list[Shape], owned: Region) -> list[Region]:
        terms = node.attrs[0]
        spans = dict(zip(zip(terms[0], shapes[0], strict=True), owned, strict=True))
        return [
            tuple(spans.get((name, size), (0, size)) for name, size in zip(*operand, strict=True))
            for operand in zip(terms, shapes, strict=True)
        ]

    def partial(self, node: Node, parts: list[Part]) -> torch.Tensor:
        return self._einsum(node, parts, torch.promote_types(node.dtype, torch.float32))

    def combine(self, node: Node, partials: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        return partials.sum(0).to(node.dtype)

    def _is_diagonal(self, node: Node, subscript: int) -> bool:
        """Says whether an operand has the subscript twice. One link cannot cut both dimensions."""
        return any(term.count(subscript) > 1 for term in node.attrs[0])

    def _einsum(self, node: Node, parts: list[Part], dtype: torch.dtype) -> torch.Tensor:
        terms, result = node.attrs
        operands = zip((part.tensor.to(dtype) for part in parts), map(list, terms), strict=True)
        return torch.einsum(*(item for operand in operands for item in operand), list(result))
