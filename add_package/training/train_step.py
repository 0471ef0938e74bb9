"""The plain training step, and a model's weights as one vector."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy
import torch
from torch import nn

from add_package import torch_compat
from add_package.errors import BadType

LossFunction = Callable[[Any, Any], torch.Tensor]


@dataclass
class TrainStep:
    """The body of the plain loop, which the master and the replicas both run."""

    model: nn.Module
    loss_fn: LossFunction
    optimizer: torch.optim.Optimizer
    autocast: torch.dtype | None
    # The `GradScaler` for float16. Pass the last epoch's, which has found its scale.
    scaler: Any = None

    def __post_init__(self) -> None:
        self.device, is_half = next(self.model.parameters()).device, self.autocast == torch.float16
        self.scaler = (self.scaler or torch.amp.GradScaler(self.device.type)) if is_half else None

    def modules(self) -> list[nn.Module]:
        """Returns the model, and the loss if that is a module."""
        return [part for part in (self.model, self.loss_fn) if isinstance(part, nn.Module)]

    def buffers(self) -> list[torch.Tensor]:
        """Returns the buffers of the model and the loss, in the order that both sides use."""
        return [buffer for module in self.modules() for buffer in module.buffers()]

    def trained_parameters(self) -> list[torch.Tensor]:
        """Returns the optimizer's parameters that are not frozen, each once."""
        groups = self.optimizer.param_groups
        return list(
            dict.fromkeys(p for group in groups for p in group["params"] if p.requires_grad)
        )

    def run(
        self, batch: Any, check_loss: Callable[[torch.Tensor], None] | None = None
    ) -> tuple[torch.Tensor, int]:
        """Trains one batch. Returns the loss, still on the device, and the number of samples."""
        _check_form(batch)
        x, y = torch_compat.tree_map(self._moved, tuple(batch), lambda item: hasattr(item, "to"))
        kind, is_cast = self.device.type, self.autocast is not None
        # The caller's own autocast may enclose this. It must not reach backward, and its cache
        # would keep the weights of the first step for ever.
        with torch.enable_grad(), torch.autocast(kind, enabled=False):
            self.optimizer.zero_grad()
            with torch.autocast(kind, self.autocast, enabled=is_cast):
                loss = self.loss_fn(self.model(x), y)
            torch.clear_autocast_cache()
            if check_loss:
                check_loss(loss)
            if self.scaler:
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                loss.backward()
                self.optimizer.step()
        return loss.detach().reshape(()), _count_samples(x, y)

    def _moved(self, item: Any) -> Any:
        return item.to(self.device) if hasattr(item, "to") else item


def _check_form(batch: Any) -> None:
    is_sequence = isinstance(batch, tuple | list)
    if not (is_sequence and len(batch) == 2):
        found = f"{type(batch).__name__}{f' of {len(batch)}' if is_sequence else ''}"
        raise BadType(
            f"train_epoch needs batches of the form (input, target), and the loader gave a {found}."
            " Give the DataLoader a collate_fn that returns that pair: the model gets the input, "
            "and loss_fn gets the output and the target. Either may be a tuple or a dict."
        )


def _count_samples(x: Any, y: Any) -> int:
    if isinstance(x, torch.Tensor) and x.dim():
        return len(x)
    leaves = torch_compat.tree_leaves((y, x))
    arrays = (t for t in leaves if isinstance(t, torch.Tensor | numpy.ndarray) and t.ndim)
    return next(map(len, arrays), 1)


def _real(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.view_as_real(t.detach()) if t.is_complex() else t.detach() for t in tensors]


def to_vector(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns the parameters as one vector of float32 or wider, whatever their layout is."""
    parts = _real(parameters)
    dtype = reduce(torch.promote_types, (part.dtype for part in parts), torch.float32)
    return torch.cat([part.to(parts[0].device, dtype).reshape(-1) for part in parts])


def from_vector(parameters: Sequence[torch.Tensor], vector: torch.Tensor) -> None:
    """Sets the parameters from a vector that `to_vector` could have given."""
    parts = _real(parameters)
    for part, values in zip(parts, vector.split([part.numel() for part in parts]), strict=True):
        part.copy_(values.view(part.shape))
