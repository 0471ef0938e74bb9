"""Gives convolutions channels-last weights, so that the whole network runs in that layout.

It is the faster one: docs/benchmarks.md has the figures.
"""

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def arrange(models: Iterable[nn.Module], *, channels_last: bool) -> None:
    """Lays out the weights of 2D convolutions."""
    guard_strided_1x1()
    form = torch.channels_last if channels_last else torch.contiguous_format
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN wants them in one piece of memory.
        if not isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            continue
        weight = dict(module.named_parameters(recurse=False)).get("weight")
        if weight is not None and weight.dtype != torch.float64:
            weight.data = torch.empty_like(weight, memory_format=form).copy_(weight.data)
            weight.grad = None


@functools.cache
def guard_strided_1x1() -> torch.library.Library:
    """Makes this process compute the backward of a strided 1x1 convolution in the usual layout.

    Channels-last, oneDNN's gives wrong gradients and writes out of bounds. The guard wraps the CPU
    kernel, so it holds for modules, for `F.conv2d`, under checkpointing and in compiled code. It
    lasts as long as the result, which the cache keeps.
    """
    kernel = torch.library.get_kernel("aten::convolution_backward", "CPU")

    def backward(keys: Any, gradient: Any, x: Any, weight: Any, *options: Any) -> Any:
        _, stride, *_ = options
        if max(stride) == 1 or set(weight.shape[2:]) != {1}:
            return kernel.call_boxed(keys, gradient, x, weight, *options)
        usual = (t.clone(memory_format=torch.contiguous_format) for t in (gradient, x, weight))
        of_x, of_weight, of_bias = kernel.call_boxed(keys, *usual, *options)
        # Compiled code expects the layout that the kernel would have given.
        return of_x if of_x is None else torch.empty_like(x).copy_(of_x), of_weight, of_bias

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("convolution_backward", backward, "CPU", with_keyset=True)
    return library
