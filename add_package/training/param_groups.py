"""An optimizer's `param_groups`: the master's settings, and the state that some keep there.

Schedule-Free counts its steps in them, and Prodigy keeps its estimate of the step size.
"""

from typing import Any

import torch
from torch.optim import Optimizer

from add_package.training.messages import Settings


def snapshot(optimizer: Optimizer) -> Settings:
    """Returns the groups' values in a form that `==` compares, and that stays as it is."""
    return [
        {name: _comparable(value) for name, value in group.items() if name != "params"}
        for group in optimizer.param_groups
    ]


def _comparable(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else (value.shape, value.sum().item())
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def differences(before: Settings, after: Settings) -> set[tuple[int, str]]:
    """Returns the group and the name of each value that is new or has changed."""
    return {
        (number, name)
        for number, (old, new) in enumerate(zip(before, after, strict=False))
        for name in new
        if name not in old or old[name] != new[name]
    }


def update(optimizer: Optimizer, values: Settings) -> None:
    """A tensor stays on the device of the one that it replaces."""
    for group, new in zip(optimizer.param_groups, values, strict=False):
        for name, value in new.items():
            old = group.get(name)
            are_tensors = isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor)
            group[name] = value.to(old.device) if are_tensors else value  # type: ignore[union-attr]


def load_state(optimizer: Optimizer, state: dict[int, Any]) -> None:
    """The groups stay the objects that a scheduler or a wrapped optimizer knows."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    optimizer.param_groups = groups


class Groups:
    """Tells a copy's own changes to its groups from those of the master."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._masters = optimizer, snapshot(optimizer)

    def apply(self, settings: Settings) -> None:
        """Applies only what the master has changed, so that the copy's own changes last."""
        groups = self._optimizer.param_groups
        for group, masters, values in zip(groups, self._masters, settings, strict=False):
            for name, value in values.items():
                if name not in masters or masters[name] != _comparable(value):
                    group[name], masters[name] = value, _comparable(value)

    def own(self) -> Settings:
        """Returns the values that training on this copy has changed."""
        changed = differences(self._masters, snapshot(self._optimizer))
        return [
            {name: value for name, value in group.items() if (number, name) in changed}
            for number, group in enumerate(self._optimizer.param_groups)
        ]
