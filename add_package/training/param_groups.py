"""An optimizer's `param_groups`, which hold the master's settings and sometimes state as well.

Schedule-Free counts its steps in them, and Prodigy keeps its estimate of the step size.
"""

from typing import Any, Protocol

import torch

# For each parameter group, some of its values by name: its learning rate, for example.
GroupValues = list[dict[str, Any]]

_PLAIN_TYPES = frozenset({float, int, bool, str, type(None)})


class HasGroups(Protocol):
    """An optimizer, or a `TrainStep` with several."""

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...


def snapshot(owner: HasGroups) -> GroupValues:
    """Returns the groups' values in a form that `==` compares, and that stays as it is."""
    return [
        {name: _comparable(value) for name, value in group.items() if name != "params"}
        for group in owner.param_groups
    ]


def _comparable(value: Any) -> Any:
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, torch.Tensor):
        return value.item() if value.numel() == 1 else (value.shape, value.sum().item())
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def differences(before: GroupValues, after: GroupValues) -> set[tuple[int, str]]:
    """Returns the group and the name of each value that is new or has changed."""
    return {
        (number, name)
        for number, (old, new) in enumerate(zip(before, after, strict=False))
        for name in new
        if name not in old or old[name] != new[name]
    }


def update(owner: HasGroups, values: GroupValues) -> None:
    """Sets values in the groups. A tensor goes to the device of the one that it replaces."""
    for group, new in zip(owner.param_groups, values, strict=False):
        for name, value in new.items():
            old = group.get(name)
            are_tensors = isinstance(old, torch.Tensor) and isinstance(value, torch.Tensor)
            group[name] = value.to(old.device) if are_tensors else value  # type: ignore[union-attr]


class GroupTracker:
    """Tells a replica's own changes to its groups from those of the master."""

    def __init__(self, owner: HasGroups) -> None:
        self._owner, self._from_master = owner, snapshot(owner)

    def apply(self, settings: GroupValues) -> None:
        """Applies only what the master has changed, so that the replica's own changes last."""
        groups = self._owner.param_groups
        for group, known, values in zip(groups, self._from_master, settings, strict=False):
            for name, value in values.items():
                if name not in known or known[name] != _comparable(value):
                    group[name], known[name] = value, _comparable(value)

    def own_changes(self) -> GroupValues:
        """Returns the values that training on this replica has changed."""
        changed = differences(self._from_master, snapshot(self._owner))
        return [
            {name: value for name, value in group.items() if (number, name) in changed}
            for number, group in enumerate(self._owner.param_groups)
        ]
