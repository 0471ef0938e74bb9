"""The body of a training loop, with the modules, optimizers and other state that it refers to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from add_package import torch_compat
from add_package.replication.batches import detached, on_device
from add_package.replication.reachable import Reached, outermost_modules, reachable
from add_package.training.counters import Counter


@dataclass
class TrainStep:
    """What the master and the replicas both run. It travels as a whole."""

    function: Callable[[Any], Any]
    # By the names that warnings use: the objects in which a tensor is no metric, and the rest.
    models: dict[str, Any]
    functions: dict[str, Any]
    # No one of these is a part of another.
    modules: list[nn.Module]
    optimizers: list[Optimizer]
    schedulers: list[Any]
    scalers: list[torch.amp.GradScaler]
    counters: list[Counter] = field(default_factory=list)
    # The parameters that it trains although they may be frozen between two steps.
    toggled: set[torch.Tensor] = field(default_factory=set)
    # The objects whose changes the function itself brings back, so that they need no warning.
    looked_after: list[Any] = field(default_factory=list)

    @classmethod
    def find(
        cls,
        function: Callable[[Any], Any],
        models: dict[str, Any],
        functions: dict[str, Any],
        scheduler: Any = None,
    ) -> "TrainStep":
        """Collects what can be reached from `models` and `functions`, and one more `scheduler`."""
        reached = list(reachable(models | functions))

        def all_of(kind: Any) -> list[Any]:
            return [item for _, item, _ in reached if isinstance(item, kind)]

        modules = outermost_modules(reached)
        schedulers = [item for item in all_of(LRScheduler) if item is not scheduler]
        return cls(
            function,
            models or modules,
            functions,
            list(modules.values()),
            all_of(Optimizer),
            schedulers + [scheduler] * (scheduler is not None),
            all_of(torch.amp.GradScaler),
        )

    def reached(self) -> list[Reached]:
        """Returns all that the step can reach now, the hooks of its parameters included."""
        return list(reachable(self.models | self.functions | {"hooks": self.gradient_hooks()}))

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups of all optimizers, one after another."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    @property
    def device(self) -> torch.device:
        return next(p for group in self.param_groups for p in group["params"]).device

    def parameters(self) -> list[torch.Tensor]:
        """Returns the optimizers' parameters, each once."""
        return list(dict.fromkeys(p for group in self.param_groups for p in group["params"]))

    def trained_parameters(self) -> list[torch.Tensor]:
        """Returns those that are not frozen for good."""
        return [p for p in self.parameters() if p.requires_grad or p in self.toggled]

    def gradient_hooks(self) -> list[torch_compat.Hooks]:
        """Returns the hooks of each trained parameter."""
        return [torch_compat.gradient_hooks(parameter) for parameter in self.trained_parameters()]

    def buffers(self) -> list[torch.Tensor]:
        """Returns the modules' buffers, in the order that both sides use."""
        return list(dict.fromkeys(buffer for module in self.modules for buffer in module.buffers()))

    def run(self, batch: Any) -> Any:
        """Trains one batch, and returns what the function does. That stays on the device."""
        return detached(self.function(on_device(batch, self.device)))
