"""Computes some nodes in faster ways when no gradient is wanted.

In float32, a convolution takes over the fixed BatchNorm that follows it. On a CPU the filters are
packed for oneDNN once, instead of in every tile. Programs that have the same weights, as those for
images of different sizes do, share all of that. A widely dilated kernel skips the padding above
and below the image.
"""

from collections.abc import Callable, Hashable, MutableMapping
from functools import cached_property, partial
from typing import Any

import torch

from add_package import torch_compat
from add_package.tiling.graph import Node
from add_package.tiling.program import Program
from add_package.tiling.regions import Part, Region, empty_like
from add_package.tiling.rules.convolution import Convolution, Window

Kernel = Callable[[Node, list[Part], Region], torch.Tensor]
# By value: what to call instead of the rule.
Shortcuts = dict[int, Kernel]

# The layouts in which a layer keeps its filters. oneDNN's best one depends on the operand's shape,
# though seldom, and it is ten times slower with filters that were packed for another.
_MOST_LAYOUTS = 2
# The limit bounds memory when input shapes keep changing. A full table is emptied.
_MOST_FORMS = 64
# A kernel runs row by row if that leaves at most this share of its arithmetic.
_WORTH_ROWS = 0.9


class Filters:
    """One convolution's filters and bias, with the fixed BatchNorm that follows it folded in."""

    def __init__(self, conv: list[torch.Tensor], norm: list[torch.Tensor], attrs: Any) -> None:
        """`norm` and `attrs` are the BatchNorm's. Without one, `norm` is empty."""
        folded = _fold(conv, norm, attrs) if norm else []
        self.operands, self.has_norm = folded or conv, bool(folded)
        # They are held because `SharedFilters` knows them by their addresses.
        self._sources = conv, norm
        # The layout for each shape of operand and geometry, and the filters in each layout.
        self._layouts: dict[Hashable, bytes] = {}
        self._packed: dict[bytes, torch.Tensor] = {}

    @cached_property
    def rows(self) -> list["Filters"]:
        """Each row of a 2-D kernel, as filters of its own without the bias."""
        return [Filters([row], [], ()) for row in self.operands[0].split(1, dim=2)]

    def packed(
        self,
        form: Hashable,
        pack: Callable[[], torch.Tensor],
        describe: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        """Returns the filters as packed for this form. Forms with one layout share one copy."""
        if self._layouts.get(form) not in self._packed:
            if len(self._layouts) >= _MOST_FORMS:
                self._layouts.clear()
            self._layouts[form] = layout = describe(copy := pack()).numpy().tobytes()
            if layout not in self._packed and len(self._packed) >= _MOST_LAYOUTS:
                del self._packed[next(iter(self._packed))]
            self._packed.setdefault(layout, copy)
        return self._packed[self._layouts[form]]


# By the tensors that they were made of.
SharedFilters = MutableMapping[Hashable, Filters]


def shortcuts(program: Program, weights: dict[int, Part], shared: SharedFilters) -> Shortcuts:
    """Returns the faster kernels that apply to this program with these weights.

    Filters are taken from `shared`, and added to it. Their tensors must never change.
    """
    graph = program.graph

    def whole_weights(value: int) -> list[torch.Tensor]:
        """Returns its operands after the first, if this worker has all of each in float32."""
        parts = [weights.get(arg) for arg in graph[value].args[1:]]
        usable = [p.tensor.detach() for p in parts if p and p.is_whole_from(0)]
        return usable if len(usable) == len(parts) and graph[value].dtype == torch.float32 else []

    found: Shortcuts = {}
    for value, node in enumerate(graph):
        if node.op != "conv" or not (operands := whole_weights(value)):
            continue
        follower = program.only_readers.get(value)
        is_batched = len(node.shape) == operands[0].dim()
        has_norm = follower and graph[follower].op == "batch_norm" and is_batched
        norm = whole_weights(follower) if follower and has_norm else []
        attrs = graph[follower].attrs if follower and norm else ()
        key = attrs, len(operands), *map(_identity, (*operands, *norm))
        filters = shared.get(key) or shared.setdefault(key, Filters(operands, norm, attrs))
        if follower and filters.has_norm:
            found[follower] = _unchanged
        is_dilated = is_batched and len(node.shape) == 4 and node.attrs[2][0] > 1
        found[value] = (_dilated_convolution if is_dilated else _convolution)(node, filters)
    return found


def _identity(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _unchanged(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
    return parts[0].tensor


def _fold(conv: list[torch.Tensor], norm: list[torch.Tensor], attrs: Any) -> list[torch.Tensor]:
    """Folds a fixed BatchNorm into a convolution, and returns the new filters and bias.

    Returns nothing where that would move a NaN or an infinity.
    """
    eps, has_weight, has_bias = attrs
    # On the CPU, because some GPUs lack float64.
    mean, var, *affine = (tensor.cpu().double() for tensor in norm)
    scale = (var + eps).rsqrt() * (affine[0] if has_weight else 1)
    bias = ((conv[1].cpu() if conv[1:] else 0) - mean) * scale + (affine[-1] if has_bias else 0)
    filters = conv[0] * scale.to(conv[0]).view(-1, *[1] * (conv[0].dim() - 1))
    return [filters, bias.to(filters)] if scale.isfinite().all() and bias.isfinite().all() else []


def _convolution(node: Node, shared: Filters) -> Kernel:
    """Returns a kernel that convolves with these filters and bias, packed for oneDNN if it can."""
    rule, (stride, _, dilation, groups) = Convolution(), node.attrs
    operands = shared.operands
    filters, bias = operands[0], operands[1] if operands[1:] else None
    can_pack = filters.is_cpu and len(node.shape) == filters.dim() == 4
    onednn = torch_compat.onednn_convolution() if can_pack else None

    def run(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        if onednn and torch.backends.mkldnn.enabled and parts[1].is_whole_from(0):
            pack, describe, convolve = onednn
            x, padding, _, made = rule.prepare(node, parts, out)
            geometry = tuple(padding), stride, dilation, groups
            packing = partial(pack, filters, *geometry, list(x.shape))
            packed = shared.packed((x.shape, geometry), packing, describe)
            x = x.contiguous(memory_format=torch.channels_last)
            # The activations that oneDNN can fuse turn NaN into 0.
            result = convolve(x, packed, bias, *geometry, "none", [], "")
            return Part(result, made, node.shape).window(out)
        rows = out[-filters.dim() + 1]
        cut = [Part.of(tensor[rows[0] : rows[1]]) for tensor in operands]
        return rule.run(node, [parts[0], *cut], out)

    return run


def _dilated_convolution(node: Node, shared: Filters) -> Kernel:
    """Returns a kernel that convolves with each row of the filters only where that meets the image.

    A tile at the image's edge would otherwise make a padded copy of its operand, and multiply all
    its zeros. In atrous pyramid pooling they are most of that copy.
    """
    stride, padding, dilation, groups = node.attrs
    at_once, bias = _convolution(node, shared), shared.operands[1:]
    rows = []
    for index, filters in enumerate(shared.rows):
        above = padding[0] - index * dilation[0]
        alone = node._replace(attrs=(stride, (above, padding[1]), (1, dilation[1]), groups))
        weight = Part.of(filters.operands[0])
        rows.append((Window(1, stride[0], above), alone, weight, _convolution(alone, filters)))

    def run(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        x, (start, stop) = parts[0], out[2]
        readers = (window.readers(0, x.shape[2]) for window, *_ in rows)
        spans = [range(max(first, start), min(last, stop)) for first, last in readers]
        is_worth_it = sum(map(len, spans)) <= _WORTH_ROWS * len(rows) * (stop - start)
        if not (is_worth_it and parts[1].is_whole_from(0)):
            return at_once(node, parts, out)
        result = Part(empty_like(x.tensor, out), out, node.shape)
        result.tensor[:] = bias[0].view(-1, 1, 1) if bias else 0
        for span, (window, alone, weight, kernel) in zip(spans, rows, strict=True):
            if span:
                made = (*out[:2], (span.start, span.stop), out[3])
                read = x.crop((*x.region[:2], window.reads(*made[2]), x.region[3]))
                result.window(made).add_(kernel(alone, [read, weight], made))
        return result.tensor

    return run
