"""Keeps the user's own model and optimizer in step with the replicas, between epochs."""

import math
import time

from torch.optim import Optimizer

from add_package.errors import Error
from add_package.training import optimizer_state, param_groups
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.messages import FinalState


class ModelSync:
    """Writes an epoch's results into the user's objects, and notices later changes to those."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group
        # When the user's optimizer last got a replica's state, by `monotonic`.
        self.state_fetched_at = time.monotonic()
        # By group and name, the values in `param_groups` that the optimizer itself changes.
        self._state_in_groups: set[tuple[int, str]] = set()
        # What `write_back` left in the optimizer: its state, and the groups whose rate was 0.
        self._fingerprint: object = None
        self._zero_rates: list[bool] = []

    def notice_changes(self, optimizer: Optimizer) -> None:
        """Passes on to the replicas what the user, or a plain epoch, changed since `write_back`."""
        outer = self._group.outer
        distance, (fingerprint, zero_rates) = outer.read_parameters(), self._inspect(optimizer)
        is_new_state, is_toggled = fingerprint != self._fingerprint, zero_rates != self._zero_rates
        if distance or is_toggled:
            outer.lookahead.zero_()
        if is_new_state:
            outer.highest_rates.clear()
        for replica in self._group:
            gap = float((outer.weights - replica.weights).norm()) if distance else math.inf
            # A small edit reaches a replica with the usual pulls.
            is_far = distance > gap / 2 or is_toggled
            replica.must_catch_up |= is_far
            replica.must_discard_residual |= is_far
            replica.must_load_state |= is_new_state

    def read_weights(self) -> None:
        """Takes over what this epoch's first steps did to the weights, which must be finite."""
        self._group.outer.read_parameters()
        if not self._group.outer.weights.isfinite().all():
            raise Error(
                "The model has NaN or infinite weights, before any worker has trained it. "
                "Lower the learning rate, or look for NaN in the data, and load a checkpoint."
            )

    def learning_rates(self, optimizer: Optimizer) -> param_groups.GroupValues:
        """Returns each group's learning rate, unless the optimizer is known to set that itself."""
        return [
            {"lr": group["lr"]} if "lr" in group and (i, "lr") not in self._state_in_groups else {}
            for i, group in enumerate(param_groups.snapshot(optimizer))
        ]

    def write_back(self, optimizer: Optimizer, final: FinalState | None) -> None:
        """Gives the user's objects the merged weights, and one replica's state if there is one."""
        if final:
            param_groups.update(optimizer, final.groups)
            self._state_in_groups |= {(i, n) for i, own in enumerate(final.groups) for n in own}
            self._group.warnings.warn_of_side_effects(final.side_effects)
            if final.optimizer_state is not None:
                optimizer_state.load(optimizer, final.optimizer_state)
                optimizer_state.match_strides(optimizer)
                self.state_fetched_at = time.monotonic()
        self._group.outer.write_parameters()
        self._fingerprint, self._zero_rates = self._inspect(optimizer)

    def _inspect(self, optimizer: Optimizer) -> tuple[object, list[bool]]:
        """Returns a fingerprint of the optimizer's state, and which groups have a rate of 0."""
        groups = param_groups.snapshot(optimizer)
        own = {(i, n): groups[i].get(n) for i, n in self._state_in_groups if i < len(groups)}
        return (optimizer_state.fingerprint(optimizer), own), [g.get("lr") == 0 for g in groups]
