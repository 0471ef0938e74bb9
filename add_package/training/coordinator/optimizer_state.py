"""An optimizer's state, such as its momentum. Each copy has its own, and the user gets one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from add_package.training import param_groups


def _tensors(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    values = (value for state in optimizer.state.values() for value in state.values())
    return (value for value in values if isinstance(value, torch.Tensor))


def size(optimizer: Optimizer) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(optimizer))


def fingerprint(optimizer: Optimizer, in_groups: set[tuple[int, str]]) -> object:
    """`in_groups` says which values of its `param_groups` are state, by group and name."""
    values = param_groups.snapshot(optimizer)
    return (
        id(optimizer),
        type(optimizer),
        [tensor.sum().item() for tensor in _tensors(optimizer)],
        {(i, name): values[i].get(name) for i, name in in_groups if i < len(values)},
    )


def memory(optimizer: Optimizer) -> float:
    """For how many steps its momentum lasts. One that names none is taken to have the usual."""
    momentum = max(
        float(group["betas"][0] if "betas" in group else group.get("momentum", 0.9))
        for group in optimizer.param_groups
    )
    return 1 / max(1 - momentum, 0.001)


def is_short_lived(optimizer: Optimizer) -> bool:
    """Whether it forgets its past so soon that a copy may as well start without it."""
    return isinstance(optimizer, torch.optim.SGD | torch.optim.Adam | torch.optim.RMSprop)


def load(optimizer: Optimizer, state: dict[int, Any]) -> None:
    param_groups.load_state(optimizer, state)
    for parameter, values in optimizer.state.items():
        for name, value in values.items():  # Fused optimizers assume the parameter's strides.
            if getattr(value, "shape", None) == parameter.shape and not value.is_sparse:
                values[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
