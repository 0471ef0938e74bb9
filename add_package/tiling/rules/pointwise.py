"""Ops in which each output element depends on the same element of each operand, broadcast."""

from typing import Any

import torch

from add_package.tiling.capture import Call, NoRule, Operand, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Rule
from add_package.tiling.rules.torch_calls import describe, function_name, invoke

# To add one, name it here. Its function, method, in-place and operator forms are found by name.
_NAMES = """
    relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh sigmoid tanh
    logsigmoid softplus softsign softshrink hardshrink tanhshrink threshold _threshold
    add sub subtract rsub mul multiply div divide true_divide neg negative pow square reciprocal
    abs sign sqrt rsqrt exp expm1 log log2 log10 log1p sin cos atan atan2 erf floor ceil round
    clamp clip clamp_min clamp_max maximum minimum lerp addcmul addcdiv nan_to_num masked_fill where
    eq ne lt le gt ge greater greater_equal less less_equal isnan isinf isfinite
    logical_and logical_or logical_not
"""
_OPERATORS = "add sub mul truediv div pow neg abs eq ne lt le gt ge and or xor invert"
_FORMS = [
    *(name + suffix for name in _NAMES.split() for suffix in ("", "_")),
    *(f"__{prefix}{name}__" for name in _OPERATORS.split() for prefix in ("", "r", "i")),
]


def _out_of_place(name: str) -> str:
    """Returns the name of an in-place function's plain form: "Tensor.add" for "Tensor.add_"."""
    namespace, _, short = name.partition(".")
    if short.startswith("__i") and short != "__invert__":
        return f"{namespace}.__{short[3:]}"
    return name if short.endswith("__") else name.removesuffix("_")


@captures(" ".join(_FORMS))
def pointwise(call: Call, /, *args: Any, inplace: bool = False, **kwargs: Any) -> Operand:
    name = function_name(call)
    if name == "torch.where" and len(args) + len(kwargs) == 1:
        raise NoRule("its result's shape depends on the values")
    operands, described = describe(_out_of_place(name), args, kwargs)
    if call.result.shape != torch.broadcast_shapes(*(operand.shape for operand in operands)):
        raise NoRule("there is no rule for these arguments")
    return call.add("pointwise", operands, described)


def apply(call: Call, name: str, x: Operand, *others: Operand | float) -> Operand:
    """Adds a pointwise op with the shape of `x`, for captures that are composed of several."""
    return call.add("pointwise", *describe(name, (x, *others), {}), shape=x.shape)


@captures("to type type_as float double half bfloat16 int long bool cpu contiguous clone")
def convert(call: Call, input: Operand, *args: Any, **kwargs: Any) -> Operand:
    if call.result.device != call.signature.operands[0].device:
        raise NoRule("it moves a tensor to another device")
    return call.add("cast", [input])


@captures("detach")
def detach(call: Call, input: Operand) -> Operand:
    return call.add("detach", [input], differentiable=False)


class Broadcasting(Rule):
    """The base of rules whose operands broadcast to the output."""

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        def link(dim: int, shape: Shape) -> AxisLink | None:
            own = dim - len(node.shape) + len(shape)
            return AxisLink(own) if own >= 0 and shape[own] == node.shape[dim] else None

        return {dim: Axis([link(dim, shape) for shape in shapes]) for dim in range(len(node.shape))}


class Pointwise(Broadcasting, op="pointwise"):
    """Any pointwise function of PyTorch. Attribute: the call, as `describe` gives it."""

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        # An in-place op keeps its first operand's dtype, where the plain form would promote.
        return invoke(node.attrs[0], [part.tensor for part in parts]).to(node.dtype)


class ToDtype(Broadcasting, op="cast"):
    """A cast or a copy. The master gives each result its own memory and PyTorch's strides."""

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return parts[0].tensor.to(node.dtype)


class Detach(Broadcasting, op="detach"):
    """The same values, without a gradient."""

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        return parts[0].tensor.detach()
