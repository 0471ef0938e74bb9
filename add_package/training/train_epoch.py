"""`train_epoch`, which is `train_steps` with the usual step of supervised learning."""

import weakref
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils.data import DataLoader

from add_package import torch_compat
from add_package.api.wrapper import unwrap
from add_package.errors import BadOption, BadType
from add_package.replication.batches import ambient_autocast
from add_package.training.argument_checks import check_arguments
from add_package.training.epoch import Call, run_epoch
from add_package.training.train_step import TrainStep

LossFunction = Callable[[Any, Any], torch.Tensor]

# Each model's `GradScaler` for float16, which has found its scale.
_scalers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def train_epoch(
    model: nn.Module,
    loader: DataLoader[Any],
    loss_fn: LossFunction,
    optimizer: torch.optim.Optimizer,
    cluster: Executor | None = None,
    *,
    scheduler: Any = None,
) -> float:
    """Trains one pass over `loader`, by copies of `model` that are averaged as they go. Not exact.

    It stands for the loop below. With one worker, or where the workers would be slower, it is that
    loop. Otherwise it is a form of local SGD.

        for x, y in loader:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()
            scheduler.step()

    Args:
        model: Up to date afterwards, also after an error. In eval mode, it is put in train mode.
        cluster: By default the running one, or else a new local one.
        scheduler: One that steps after every batch. Step any other yourself.

    Returns:
        The mean loss per sample.
    """
    model, cluster = unwrap(model, cluster)
    check_arguments(model, loader, loss_fn, optimizer, cluster, scheduler)
    if not model.training:
        model.train()
    device = next(model.parameters()).device
    autocast, scaler = ambient_autocast(device), None
    if autocast == torch.float16:
        scaler = _scalers.setdefault(model, torch.amp.GradScaler(device.type))
    function = _SupervisedStep(model, loss_fn, optimizer, scheduler, scaler, device, autocast)
    models = {"model": model, "optimizer": optimizer, "scaler": scaler}
    step = TrainStep.find(function, models, {"loss_fn": loss_fn}, scheduler)
    metrics = run_epoch(step, loader, cluster, _CALL)
    if not metrics.batches:
        raise BadOption(
            "The loader gave no batch. Check that the data set is not empty, and that drop_last "
            "does not drop it all."
        )
    return metrics.mean_loss()


@dataclass
class _SupervisedStep:
    """The body of the plain loop. It returns the loss, on the device, and the batch's size."""

    model: nn.Module
    loss_fn: LossFunction
    optimizer: torch.optim.Optimizer
    scheduler: Any
    scaler: Any
    device: torch.device
    autocast: torch.dtype | None

    def __call__(self, batch: Any) -> tuple[torch.Tensor, int]:
        _check_form(batch)
        (x, y), kind = batch, self.device.type
        # The caller's own autocast may enclose this. It must not reach backward, and its cache
        # would keep the weights of the first step for ever.
        with torch.enable_grad(), torch.autocast(kind, enabled=False):
            self.optimizer.zero_grad()
            with torch.autocast(kind, self.autocast, enabled=self.autocast is not None):
                loss = self.loss_fn(self.model(x), y)
            torch.clear_autocast_cache()
            if self.scaler:
                self.scaler.scale(loss).backward()
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                loss.backward()
                self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        return loss.detach().reshape(()), _count_samples(x, y)


def _check_form(batch: Any) -> None:
    is_sequence = isinstance(batch, tuple | list)
    if not (is_sequence and len(batch) == 2):
        found = f"{type(batch).__name__}{f' of {len(batch)}' if is_sequence else ''}"
        raise BadType(
            f"train_epoch needs batches of the form (input, target), and the loader gave a {found}."
            " Give the DataLoader a collate_fn that returns that pair: the model gets the input, "
            "and loss_fn gets the output and the target. Either may be a tuple or a dict. "
            "For any other form, write the step yourself and use ap.train_steps."
        )


def _count_samples(x: Any, y: Any) -> int:
    if isinstance(x, torch.Tensor) and x.dim():
        return len(x)
    leaves = torch_compat.tree_leaves((y, x))
    arrays = (t for t in leaves if isinstance(t, torch.Tensor | numpy.ndarray) and t.ndim)
    return next(map(len, arrays), 1)


_CALL = Call(
    "train_epoch",
    subject="The model, its loss or its optimizer",
    loss_of=lambda result: (float(result[0]), result[1]),
    unit="samples",
    is_strict=True,
)
