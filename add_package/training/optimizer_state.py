"""An optimizer's state, such as its momentum. Each copy has its own, and the user gets one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer


def _tensors(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    values = (value for state in optimizer.state.values() for value in state.values())
    return (value for value in values if isinstance(value, torch.Tensor))


def size(optimizer: Optimizer) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(optimizer))


def fingerprint(optimizer: Optimizer) -> object:
    return id(optimizer), type(optimizer), [tensor.sum().item() for tensor in _tensors(optimizer)]


def memory(optimizer: Optimizer) -> float:
    """For how many steps its momentum lasts. One that names none is taken to have the usual."""
    groups = optimizer.param_groups
    momentum = max(float(g["betas"][0] if "betas" in g else g.get("momentum", 0.9)) for g in groups)
    return 1 / max(1 - momentum, 0.001)


def is_short_lived(optimizer: Optimizer) -> bool:
    """Whether it forgets its past so soon that a copy may as well start without it."""
    return isinstance(optimizer, torch.optim.SGD | torch.optim.Adam | torch.optim.RMSprop)


def load(optimizer: Optimizer, state: dict[int, Any]) -> None:
    """The groups stay the objects that the user and the scheduler know."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    optimizer.param_groups = groups
    for parameter, values in optimizer.state.items():
        for name, value in values.items():  # Fused optimizers assume the parameter's strides.
            if getattr(value, "shape", None) == parameter.shape and not value.is_sparse:
                values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
