"""Computes some nodes in faster ways when no gradient is wanted.

In float32, a convolution takes over the fixed BatchNorm that follows it, and a ReLU after that
works in place. On a CPU the filters are packed for oneDNN once, instead of in every tile.
"""

from collections import defaultdict
from collections.abc import Callable

import torch

from add_package import torch_compat
from add_package.tiling.graph import Node
from add_package.tiling.program import Program
from add_package.tiling.regions import Part, Region
from add_package.tiling.rules.convolution import Convolution

Kernel = Callable[[Node, list[Part], Region], torch.Tensor]
# By value: what to call instead of the rule.
Shortcuts = dict[int, Kernel]

# The most that the packed copies of one layer's filters may take, beyond the first. More would
# speed up more shapes of tile, and cost memory in every layer.
_PACKED_BYTES = 2 << 20
_RELUS = ("torch.relu", "Tensor.relu", "F.relu")


def shortcuts(program: Program, weights: dict[int, Part]) -> Shortcuts:
    """Returns the faster kernels that apply to this program with these weights."""
    graph = program.graph
    readers = defaultdict(list)
    for value, node in enumerate(graph):
        for arg in node.args:
            readers[arg].append(value)

    def only_reader(value: int) -> int | None:
        alone = len(readers[value]) == 1 and value not in program.outputs
        return readers[value][0] if alone else None

    def whole_weights(value: int) -> list[torch.Tensor]:
        """Returns its operands after the first, if this worker has all of each in float32."""
        parts = [weights.get(arg) for arg in graph[value].args[1:]]
        usable = [p.tensor.detach() for p in parts if p and p.is_whole_from(0)]
        return usable if len(usable) == len(parts) and graph[value].dtype == torch.float32 else []

    found: Shortcuts = {}
    for value, node in enumerate(graph):
        if node.op != "conv" or not (operands := whole_weights(value)):
            continue
        last, follower = value, only_reader(value)
        is_batched = len(node.shape) == operands[0].dim()
        if follower and graph[follower].op == "batch_norm" and is_batched:
            norm = whole_weights(follower)
            if norm and (folded := _fold(operands, norm, graph[follower])):
                operands, last, found[follower] = folded, follower, _unchanged
        found[value] = _convolution(node, operands)
        if (follower := only_reader(last)) and _is_relu(graph[follower]):
            found[follower] = _relu_in_place
    return found


def _is_relu(node: Node) -> bool:
    return node.op == "pointwise" and node.attrs[0][0] in _RELUS


def _unchanged(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
    return parts[0].tensor


def _relu_in_place(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
    """Applies PyTorch's ReLU in place. The one that oneDNN can fuse turns NaN into 0."""
    return parts[0].tensor.relu_()


def _fold(conv: list[torch.Tensor], norm: list[torch.Tensor], node: Node) -> list[torch.Tensor]:
    """Folds a fixed BatchNorm into a convolution, and returns the new filters and bias.

    Returns nothing where that would move a NaN or an infinity.
    """
    eps, has_weight, has_bias = node.attrs
    mean, var, *affine = (tensor.double() for tensor in norm)
    scale = (var + eps).rsqrt() * (affine[0] if has_weight else 1)
    bias = ((conv[1] if conv[1:] else 0) - mean) * scale + (affine[-1] if has_bias else 0)
    filters = conv[0] * scale.float().view(-1, *[1] * (conv[0].dim() - 1))
    return [filters, bias.float()] if scale.isfinite().all() and bias.isfinite().all() else []


def _convolution(node: Node, operands: list[torch.Tensor]) -> Kernel:
    """Returns a kernel that convolves with these filters and bias, packed for oneDNN if it can."""
    rule, (stride, _, dilation, groups) = Convolution(), node.attrs
    filters, bias = operands[0], operands[1] if operands[1:] else None
    can_pack = filters.is_cpu and len(node.shape) == filters.dim() == 4
    onednn = torch_compat.onednn_convolution() if can_pack else None
    # By the operand's shape. oneDNN's best layout depends on that, and it is ten times slower with
    # filters that were packed for another.
    packed: dict[tuple[int, ...], torch.Tensor] = {}
    most = max(_PACKED_BYTES // filters.nbytes, 1)

    def run(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        if onednn and torch.backends.mkldnn.enabled and parts[1].is_whole_from(0):
            pack, convolve = onednn
            x, padding, _ = rule.prepare(node, parts, out)
            geometry, form = (padding, stride, dilation, groups), (*x.shape, *padding)
            if form not in packed and len(packed) < most:
                packed[form] = pack(filters, *geometry, list(x.shape))
            if form in packed:
                x = x.contiguous(memory_format=torch.channels_last)
                return convolve(x, packed[form], bias, *geometry, "none", [], "")
        rows = out[-filters.dim() + 1]
        cut = [Part.of(tensor[rows[0] : rows[1]]) for tensor in operands]
        return rule.run(node, [parts[0], *cut], out)

    return run
