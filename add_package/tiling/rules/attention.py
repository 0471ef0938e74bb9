"""Scaled dot-product attention. A tile has some queries, and reads all of their keys and values.

Multi-head attention needs no rule: the recorder follows PyTorch's own code for it.
"""

import math

import torch
import torch.nn.functional as F

from add_package.tiling.capture import Call, Invalid, NoRule, Operand, captures
from add_package.tiling.graph import Node, Shape
from add_package.tiling.regions import Part, Region
from add_package.tiling.rule import Axis, AxisLink, Rule, scaled
from add_package.tiling.rules.dropout import dropped
from add_package.tiling.rules.products import product
from add_package.tiling.rules.rearranging import interleaved


@captures("scaled_dot_product_attention", within="F")
def attention(
    call: Call,
    query: Operand,
    key: Operand,
    value: Operand,
    attn_mask: Operand | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Operand:
    query, key, value = call.of_one_dtype(query, key, value)
    if (attn_mask and is_causal) or key.shape[-2] != value.shape[-2]:
        raise Invalid("there is no rule for these arguments")
    if dropout_p == 0:
        return call.add("attention", [query, key, value, attn_mask], is_causal, scale, enable_gqa)

    # On a CPU, PyTorch applies its ordinary dropout to the weights. A GPU's kernel draws its own.
    if call.result.device.type != "cpu" or query.dtype.itemsize < 4:
        raise NoRule("its dropout mask can be drawn only for float32 or float64 on a CPU")
    if not isinstance(dropout_p, float) or not 0 < dropout_p < 1:
        raise Invalid("there is no rule for these arguments")
    if enable_gqa:
        heads = query.shape[-3]
        key, value = (interleaved(call, x, x.ndim - 3, heads // x.shape[-3]) for x in (key, value))
    batch = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    shape = (*batch, query.shape[-2], key.shape[-2])
    if attn_mask and torch.broadcast_shapes(attn_mask.shape, shape) != shape:
        raise Invalid("there is no rule for these arguments")
    weights = call.add("attention_weights", [query, key, attn_mask], is_causal, scale, shape=shape)
    return product(call, dropped(call, weights, dropout_p), value)


def _query_axes(node: Node, shapes: list[Shape], keys: range) -> dict[int, Axis]:
    """Returns the axes of the batch, the heads and the queries.

    `keys` are the places of the operands whose rows are keys or values.
    """
    ndim, axes = len(node.shape), {}
    for dim, size in enumerate(node.shape[:-1]):
        links, grain = list[AxisLink | None](), 1
        for place, shape in enumerate(shapes):
            own = dim - ndim + len(shape)
            if own < 0 or shape[own] == 1 < size or (dim == ndim - 2 and place in keys):
                links.append(None)
            else:  # With grouped queries, several heads share each key and value.
                links.append(scaled(own, shape[own], size))
                grain = math.lcm(grain, size // shape[own])
        axes[dim] = Axis(links, grain)
    return axes


def _causal_mask(query: Part, key: Part) -> torch.Tensor:
    """Returns which keys each of a tile's queries may see."""
    size = query.tensor.shape[-2], key.shape[-2]
    return query.tensor.new_ones(size, dtype=torch.bool).tril(query.region[-2][0])


class Attention(Rule, op="attention"):
    """Attention by PyTorch's fused kernels.

    Operands: query, key, value, and perhaps a mask. Attributes: is_causal, scale, enable_gqa.
    """

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return _query_axes(node, shapes, keys=range(1, 3))

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        is_causal, scale, enable_gqa = node.attrs
        # The fused kernels take only rows without gaps, and the others keep all the weights.
        query, key, value = (
            x if x.stride(-1) == 1 else x.contiguous() for x in (p.tensor for p in parts[:3])
        )
        mask = parts[3].tensor if parts[3:] else None
        if is_causal and out[-2][0] > 0:
            mask, is_causal = _causal_mask(parts[0], parts[1]), False
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )

    def flops(self, node: Node, shapes: list[Shape]) -> int:
        keys, width = shapes[1][-2:]
        return 2 * math.prod(node.shape[:-1]) * keys * (width + node.shape[-1])


class AttentionWeights(Rule, op="attention_weights"):
    """The weight of each key for each query, for dropout to work on.

    Operands: query, key, and perhaps a mask. Attributes: is_causal, scale.
    """

    def axes(self, node: Node, shapes: list[Shape]) -> dict[int, Axis]:
        return _query_axes(node, shapes, keys=range(1, 2))

    def run(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        (is_causal, scale), (query, key, *masks) = node.attrs, (part.tensor for part in parts)
        scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.mT
        for mask in [_causal_mask(parts[0], parts[1])] if is_causal else masks:
            scores = scores + (mask.to(scores).log() if mask.dtype == torch.bool else mask)
        # A query that may see no key has weights of zero, where a plain softmax would give NaN.
        is_blind = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)

    def flops(self, node: Node, shapes: list[Shape]) -> int:
        return 2 * math.prod(node.shape) * shapes[0][-1]
