"""Keeps the user's own model and optimizer in step with the replicas, between epochs."""

import math
import time

import torch

from add_package.errors import Error
from add_package.training import optimizer_state, param_groups
from add_package.training.coordinator.replica_group import ReplicaGroup
from add_package.training.messages import FinalState
from add_package.training.train_step import TrainStep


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

    def notice_changes(self, step: TrainStep) -> None:
        """Passes on to the replicas what the user, or a plain epoch, changed since `write_back`."""
        outer = self._group.outer
        distance, (fingerprint, zero_rates) = outer.read_parameters(), self._inspect(step)
        is_new_state, is_toggled = fingerprint != self._fingerprint, zero_rates != self._zero_rates
        if distance or is_toggled:
            outer.drop_lookahead()
        if is_new_state:
            outer.highest_rates.clear()
        for replica in self._group:
            gap = float(torch.dist(outer.target, replica.weights)) if distance else math.inf
            # A small edit reaches a replica with the usual pulls.
            is_far = distance > gap / 2 or is_toggled
            replica.must_catch_up |= is_far
            replica.must_discard_residual |= is_far
            replica.must_load_state |= is_new_state

    def read_weights(self) -> None:
        """Takes over what this epoch's first steps did to the weights, which must be finite."""
        self._group.outer.read_parameters()
        if not self._group.outer.target.sum().isfinite():
            raise Error(
                "The model has NaN or infinite weights, before any worker has trained it. "
                "Lower the learning rate, or look for NaN in the data, and load a checkpoint."
            )

    def learning_rates(self, step: TrainStep) -> param_groups.GroupValues:
        """Returns each group's learning rate, unless the optimizer is known to set that itself."""
        return [
            {"lr": group["lr"]} if "lr" in group and (i, "lr") not in self._state_in_groups else {}
            for i, group in enumerate(param_groups.snapshot(step))
        ]

    def write_back(self, step: TrainStep, final: FinalState | None) -> None:
        """Gives the user's objects the merged weights, and one replica's state if there is one."""
        if final:
            param_groups.update(step, final.groups)
            self._state_in_groups |= {(i, n) for i, own in enumerate(final.groups) for n in own}
            self._group.warnings.warn_of_side_effects(final.side_effects)
            for scaler, state in zip(step.scalers, final.scalers, strict=True):
                scaler.load_state_dict(state)
            if final.optimizer_states is not None:
                optimizer_state.load(step.optimizers, final.optimizer_states)
                optimizer_state.match_strides(step.optimizers)
                self.state_fetched_at = time.monotonic()
        self._group.outer.write_parameters()
        self._fingerprint, self._zero_rates = self._inspect(step)

    def _inspect(self, step: TrainStep) -> tuple[object, list[bool]]:
        """Returns a fingerprint of the optimizer's state, and which groups have a rate of 0."""
        groups = param_groups.snapshot(step)
        own = {(i, n): groups[i].get(n) for i, n in self._state_in_groups if i < len(groups)}
        fingerprint = optimizer_state.fingerprint(step.optimizers), own
        return fingerprint, [g.get("lr") == 0 for g in groups]
