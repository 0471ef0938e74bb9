"""Computes the gradient of a convolution's filters as matrix products, where that is faster.

For channels-last tensors on AVX2, oneDNN sweeps the whole image once for each block of channels.
An image that outgrows the cache then takes two to three times as long as these products do.
"""

from typing import Any

import torch
import torch.nn.functional as F

from add_package.tiling.graph import Node
from add_package.tiling.inference_kernels import Shortcuts
from add_package.tiling.program import Program
from add_package.tiling.regions import Part, Region
from add_package.tiling.rules.convolution import Convolution

# Other CPUs have other kernels in oneDNN, which have not been measured.
_HAS_SLOW_KERNEL = torch.backends.cpu.get_cpu_capability() == "AVX2"
# With fewer input channels the matrices are too thin, and a smaller image stays in the cache.
_LEAST_CHANNELS, _LEAST_PIXELS = 16, 2048
# The pixels of one product. More would leave the cache, and fewer cost more calls.
_STRIP_PIXELS = 8192


def training_kernels(program: Program) -> Shortcuts:
    """Returns the faster kernels for a program whose tiles have a backward pass."""
    graph = program.graph

    def applies(node: Node) -> bool:
        (stride, _, dilation, groups), filters = node.attrs, graph[node.args[1]]
        is_dense = len(node.shape) == len(filters.shape) == 4 and {*stride, *dilation, groups} == {
            1
        }
        is_wide = filters.shape[1] >= _LEAST_CHANNELS and filters.shape[2:] != (1, 1)
        return is_dense and is_wide and filters.grad and node.dtype == torch.float32

    convolutions = (value for value, node in enumerate(graph) if node.op == "conv")
    return {v: _convolution for v in convolutions if _HAS_SLOW_KERNEL and applies(graph[v])}


def _convolution(node: Node, parts: list[Part], out: Region) -> torch.Tensor:
    rule, operand = Convolution(), parts[0].tensor
    if not operand.is_cpu or operand.shape[2] * operand.shape[3] < _LEAST_PIXELS:
        return rule.run(node, parts, out)
    x, padding, _, made = rule.prepare(node, parts, out)
    result = _Convolution.apply(padding, x, *(part.tensor for part in parts[1:]))
    return Part(result, made, node.shape).window(out)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padding: list[int], *operands: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*operands[:2])
        ctx.padding = padding
        return F.conv2d(operands[0], operands[1], operands[2] if operands[2:] else None, 1, padding)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (x, filters), (_, of_input, _, *of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        ours = _filter_gradient(gradient, x, filters.shape[2:], ctx.padding)
        # The products also multiply the image by zeros, which would spread a NaN to more weights.
        is_finite = bool(ours.sum().isfinite())
        geometry = [1, 1], ctx.padding, [1, 1], False, [0, 0], 1
        for_input, theirs, _ = torch.ops.aten.convolution_backward(
            gradient, x, filters, None, *geometry, [of_input, not is_finite, False]
        )
        for_bias = [gradient.sum((0, 2, 3)) if wanted else None for wanted in of_bias]
        return None, for_input if of_input else None, ours if is_finite else theirs, *for_bias


def _filter_gradient(
    gradient: torch.Tensor, x: torch.Tensor, kernel: torch.Size, padding: list[int]
) -> torch.Tensor:
    """Returns the filters' gradient, channels-last, from one product for each row of the kernel.

    Beside each pixel of the image stand the gradients of all outputs in a row that read it. That
    copies only the gradient, which in a dense block has far fewer channels than the image.
    """
    (rows, columns), (_, channels, height, width) = kernel, x.shape
    count, beside = gradient.shape[1], columns - 1 - padding[1]
    total, step = x.new_zeros(rows, columns * count, channels), max(_STRIP_PIXELS // width, 1)
    for image, outputs in zip(x.permute(0, 2, 3, 1), gradient.permute(0, 2, 3, 1), strict=True):
        image = image.contiguous()
        for start in range(0, len(outputs), step):
            strip = F.pad(outputs[start : start + step], (0, 0, beside, beside))
            readers = strip.flatten(1).unfold(1, columns * count, count).contiguous()
            for row in range(rows):
                top = start + row - padding[0]
                first, last = max(top, 0), min(top + len(strip), height)
                if first < last:
                    left = readers[first - top : last - top].flatten(0, 1)
                    total[row].addmm_(left.T, image[first:last].flatten(0, 1))
    # A pixel's leftmost reader meets it with the kernel's last column.
    by_filter = total.view(rows, columns, count, channels).flip(1).permute(2, 3, 0, 1)
    return by_filter.contiguous(memory_format=torch.channels_last)
