"""Channels-last filters make a whole network train channels-last, which is the faster way."""

from typing import Any

import torch
from torch import nn


def arrange(model: nn.Module, optimizer: torch.optim.Optimizer, *, channels_last: bool) -> None:
    convolutions = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.ConvTranspose2d)]
    # oneDNN's channels-last backward of a strided 1x1 convolution writes out of bounds.
    risky = [m for m in convolutions if m.kernel_size == (1, 1) and max(m.stride) > 1]
    for module in convolutions:
        weight: Any = module._parameters.get("weight")
        if weight is None or weight.dtype == torch.float64:
            continue
        is_risky = module in risky and weight.device.type == "cpu"
        form = torch.channels_last if channels_last and not is_risky else torch.contiguous_format
        weight.data, weight.grad = (
            torch.empty_like(weight, memory_format=form).copy_(weight.data),
            None,
        )
        state = optimizer.state.get(weight, {})
        for name, value in state.items():  # Fused optimizers assume the weight's own strides.
            if isinstance(value, torch.Tensor) and value.shape == weight.shape:
                state[name] = torch.empty_like(value, memory_format=form).copy_(value)
    for recurrent in (m for m in model.modules() if isinstance(m, nn.RNNBase)):
        recurrent.flatten_parameters()  # For cuDNN.
    for module in risky if channels_last else ():
        module.register_forward_pre_hook(_contiguous_on_cpu)


def _contiguous_on_cpu(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    x, *rest = inputs
    return (x.clone(memory_format=torch.contiguous_format) if x.is_cpu else x), *rest
