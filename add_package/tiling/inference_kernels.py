"""Computes some nodes in faster ways when no gradient is wanted.

In float32, a convolution takes over the fixed BatchNorm that follows it, and a ReLU after that
works in place. On a CPU the filters are packed for oneDNN once, instead of in every tile. Programs
that have the same weights, as those for images of different sizes do, share all of that.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, MutableMapping
from functools import partial
from typing import Any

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
# A layer keeps the packed copies of other programs while it has at most this many. That serves two
# sizes that alternate, and hundreds of sizes take no more memory.
_SHARED_COPIES = 2
_RELUS = ("torch.relu", "Tensor.relu", "F.relu")


class Filters:
    """One convolution's filters and bias, with the fixed BatchNorm that follows it folded in."""

    def __init__(self, conv: list[torch.Tensor], norm: list[torch.Tensor], attrs: Any) -> None:
        """`norm` and `attrs` are the BatchNorm's. Without one, `norm` is empty."""
        folded = _fold(conv, norm, attrs) if norm else []
        self.operands, self.has_norm = folded or conv, bool(folded)
        # They are held because `SharedFilters` knows them by their addresses.
        self._sources = conv, norm
        # By the operand's shape and the geometry, each with the program that used it last. oneDNN's
        # best layout depends on those, and it is ten times slower with filters packed for another.
        self._packed: dict[Hashable, tuple[torch.Tensor, object]] = {}

    def packed(
        self, form: Hashable, user: object, pack: Callable[[], torch.Tensor]
    ) -> torch.Tensor | None:
        """Returns the packed copy for this form, or None if `user` has all that it may have."""
        if found := self._packed.pop(form, None):
            self._packed[form] = found[0], user
            return found[0]
        most = max(_PACKED_BYTES // self.operands[0].nbytes, 1)
        others = [other for other, (_, owner) in self._packed.items() if owner is not user]
        for other in others[: max(len(self._packed) + 1 - min(most, _SHARED_COPIES), 0)]:
            del self._packed[other]
        if len(self._packed) >= most:
            return None
        self._packed[form] = (copy := pack()), user
        return copy


# By the tensors that they were made of.
SharedFilters = MutableMapping[Hashable, Filters]


def shortcuts(
    program: Program, weights: dict[int, Part], shared: SharedFilters | None = None
) -> Shortcuts:
    """Returns the faster kernels that apply to this program with these weights.

    Filters are taken from `shared`, and added to it. Their tensors must never change.
    """
    known, user = {} if shared is None else shared, object()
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
        has_norm = follower and graph[follower].op == "batch_norm" and is_batched
        norm = whole_weights(follower) if follower and has_norm else []
        attrs = graph[follower].attrs if follower and norm else ()
        key = attrs, len(operands), *map(_identity, (*operands, *norm))
        filters = known.get(key) or known.setdefault(key, Filters(operands, norm, attrs))
        if follower and filters.has_norm:
            last, found[follower] = follower, _unchanged
        found[value] = _convolution(node, filters, user)
        if (follower := only_reader(last)) and _is_relu(graph[follower]):
            found[follower] = _relu_in_place
    return found


def _identity(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _is_relu(node: Node) -> bool:
    return node.op == "pointwise" and node.attrs[0][0] in _RELUS


def _unchanged(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
    return parts[0].tensor


def _relu_in_place(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
    """Applies PyTorch's ReLU in place. The one that oneDNN can fuse turns NaN into 0."""
    return parts[0].tensor.relu_()


def _fold(conv: list[torch.Tensor], norm: list[torch.Tensor], attrs: Any) -> list[torch.Tensor]:
    """Folds a fixed BatchNorm into a convolution, and returns the new filters and bias.

    Returns nothing where that would move a NaN or an infinity.
    """
    eps, has_weight, has_bias = attrs
    mean, var, *affine = (tensor.double() for tensor in norm)
    scale = (var + eps).rsqrt() * (affine[0] if has_weight else 1)
    bias = ((conv[1] if conv[1:] else 0) - mean) * scale + (affine[-1] if has_bias else 0)
    filters = conv[0] * scale.float().view(-1, *[1] * (conv[0].dim() - 1))
    return [filters, bias.float()] if scale.isfinite().all() and bias.isfinite().all() else []


def _convolution(node: Node, shared: Filters, user: object) -> Kernel:
    """Returns a kernel that convolves with these filters and bias, packed for oneDNN if it can."""
    rule, (stride, _, dilation, groups) = Convolution(), node.attrs
    operands = shared.operands
    filters, bias = operands[0], operands[1] if operands[1:] else None
    can_pack = filters.is_cpu and len(node.shape) == filters.dim() == 4
    onednn = torch_compat.onednn_convolution() if can_pack else None

    def run(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        if onednn and torch.backends.mkldnn.enabled and parts[1].is_whole_from(0):
            pack, convolve = onednn
            x, padding, _ = rule.prepare(node, parts, out)
            geometry = tuple(padding), stride, dilation, groups
            packing = partial(pack, filters, *geometry, list(x.shape))
            if (packed := shared.packed((x.shape, geometry), user, packing)) is not None:
                x = x.contiguous(memory_format=torch.channels_last)
                return convolve(x, packed, bias, *geometry, "none", [], "")
        rows = out[-filters.dim() + 1]
        cut = [Part.of(tensor[rows[0] : rows[1]]) for tensor in operands]
        return rule.run(node, [parts[0], *cut], out)

    return run
