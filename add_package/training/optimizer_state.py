"""An optimizer's state for each parameter, such as its momentum.

It is not averaged. Each replica has its own, and the user's optimizer gets that of one replica.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer


def _tensors(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    values = (value for state in optimizer.state.values() for value in state.values())
    return (value for value in values if isinstance(value, torch.Tensor))


def size(optimizer: Optimizer) -> int:
    """Returns the bytes of the state."""
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(optimizer))


def fingerprint(optimizer: Optimizer) -> object:
    """Returns a small value that changes when the optimizer or its state does."""
    return id(optimizer), type(optimizer), [tensor.sum().item() for tensor in _tensors(optimizer)]


def momentum_steps(optimizer: Optimizer) -> float:
    """Returns for how many steps the momentum lasts. Without one, it assumes the usual 0.9."""
    momentum = max(
        float(group["betas"][0] if "betas" in group else group.get("momentum", 0.9))
        for group in optimizer.param_groups
    )
    return 1 / max(1 - momentum, 0.001)


def is_short_lived(optimizer: Optimizer) -> bool:
    """Returns whether it forgets its past so soon that a replica may as well start without it."""
    return isinstance(optimizer, torch.optim.SGD | torch.optim.Adam | torch.optim.RMSprop)


def load(optimizer: Optimizer, state: dict[int, Any]) -> None:
    """Replaces the state. The groups stay the objects that a scheduler or a wrapper knows."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    optimizer.param_groups = groups


def match_strides(optimizer: Optimizer) -> None:
    """Lays out the state in memory as its parameters are, which fused optimizers assume."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and not value.is_sparse:
                laid_out = torch.empty_like(parameter, dtype=value.dtype, device=value.device)
                state[name] = laid_out.copy_(value)
