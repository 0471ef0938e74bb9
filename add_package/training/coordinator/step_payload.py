"""Pickles a training step, without the weights that are trained."""

from typing import Any

import torch

from add_package.replication.data_payload import DataPayload
from add_package.replication.function_payload import FunctionPayload
from add_package.replication.reachable import Reached
from add_package.training.scheduler_calls import SchedulerStub
from add_package.training.train_step import TrainStep


class StepPayload(FunctionPayload):
    """Its value is the `TrainStep`, its hooks, and whether a module holds each trained weight."""

    def __init__(self, step: TrainStep, reached: list[Reached], data: DataPayload, what: str):
        self._step, trained = step, step.trained_parameters()
        # These are the buffers as they are now. The master may train on while they travel.
        self.buffers = [buffer.detach().clone() for buffer in step.buffers()]
        self.forms = [(tuple(p.shape), p.dtype, p.requires_grad) for p in trained]
        held = {p for module in step.modules for p in torch.nn.Module.parameters(module)}
        value = step, step.gradient_hooks(), [parameter in held for parameter in trained]
        super().__init__(value, reached, data, step.device, what, trained, self._reduce)

    def _reduce(self, item: Any) -> Any:
        if any(item is scheduler for scheduler in self._step.schedulers):
            return SchedulerStub, (None,), {"optimizer": getattr(item, "optimizer", None)}
        if isinstance(item, torch.amp.GradScaler):
            return _scaler_on, (self._step.device, item.is_enabled(), item.state_dict())
        return NotImplemented


def _scaler_on(device: torch.device, is_enabled: bool, state: dict[str, Any]) -> Any:
    scaler = torch.amp.GradScaler(device.type, enabled=is_enabled)
    scaler.load_state_dict(state)
    return scaler
