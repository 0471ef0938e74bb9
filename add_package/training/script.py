"""The model, loss and optimizer, packed without the weights that are trained."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from add_package.training import pieces, streams
from add_package.wire import objects, reducers
from add_package.worker.copies.stepping import Stepper, buffers_of


def trained_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    groups = optimizer.param_groups
    return list(dict.fromkeys(p for group in groups for p in group["params"] if p.requires_grad))


class PackedScript:
    def __init__(self, stepper: Stepper) -> None:
        """Every tensor is a numbered slot, which a worker fills on its own device."""
        self._optimizer, trained = stepper.optimizer, trained_parameters(stepper.optimizer)
        self._slots = {id(parameter): slot for slot, parameter in enumerate(trained)}
        # All other tensors: buffers, frozen weights, and those of hooks.
        self.constants: list[torch.Tensor] = []
        # As they are now: the master may train on while they travel.
        live = buffers_of(stepper.model, stepper.loss_fn)
        self.buffers = [buffer.detach().clone() for buffer in live]
        frozen = dict(zip(map(id, live), self.buffers, strict=True))
        hooks = [
            [
                list((found or {}).values())
                for found in (p._backward_hooks, p._post_accumulate_grad_hooks)
            ]
            for p in trained
        ]
        parts = stepper.model, stepper.loss_fn, stepper.optimizer, hooks
        skeleton = pieces.pickled(parts, "The model, its loss or its optimizer", self._reduce)
        forms = [(tuple(parameter.shape), parameter.dtype) for parameter in trained]
        whole = (
            bytearray().join(skeleton.buffers),
            forms,
            [frozen.get(id(c), c) for c in self.constants],
        )
        self.has_bytecode = skeleton.has_bytecode
        self.pieces, self.blobs = pieces.cut(pieces.pickled(whole, "The model"))

    def _reduce(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if id(item) not in self._slots:
                self._slots[id(item)] = len(self._slots)
                self.constants.append(item)
            return objects.left_out, (self._slots[id(item)],)
        if item is self._optimizer:
            # Its own pickle would lose its hooks. A scheduler puts a wrapper under "step".
            fields = {k: v for k, v in vars(item).items() if k not in ("state", "step")}
            return object.__new__, (type(item),), fields, None, None, _fill_optimizer
        if isinstance(item, nn.Module) and parametrize.is_parametrized(item):
            # It refuses pickles, because its class is made on the spot. Ours carry classes.
            return object.__new__, (type(item),), vars(item), None, None, reducers.set_attributes
        return streams.reduce(item)


def _fill_optimizer(optimizer: torch.optim.Optimizer, fields: dict[str, Any]) -> None:
    vars(optimizer).update(fields, state=defaultdict(dict))
    optimizer._patch_step_function()
