"""What `train_epoch` refuses, before anything is trained or sent."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset

from add_package.api.backends import refuse_other_backends
from add_package.errors import BadOption, BadType, kind_of
from add_package.replication.arguments import check_cluster

_CALL = "The call is train_epoch(model, loader, loss_fn, optimizer)."
_OWN_LOOP = "keep your own loop and use ap.distribute(model)"


def check_arguments(
    model: Any, loader: Any, loss_fn: Any, optimizer: Any, cluster: Any, scheduler: Any
) -> None:
    """Raises `BadType` or `BadOption` for the first argument that `train_epoch` cannot use."""
    refuse_other_backends(model)
    if not isinstance(model, nn.Module):
        raise BadType(f"model is {kind_of(model)}, not an nn.Module. {_CALL}")
    _check_loader(loader)
    if not callable(loss_fn) or isinstance(loss_fn, type):
        raise BadType(
            f"loss_fn is {kind_of(loss_fn)}. Pass something to call with (output, target), such as "
            "nn.CrossEntropyLoss()."
        )
    _check_optimizer(optimizer, model, loss_fn)
    if scheduler is not None:
        _check_scheduler(scheduler, optimizer)
    check_cluster(cluster, "train_epoch")


def _check_loader(loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise BadType(
            f"loader is {kind_of(loader)}, not a DataLoader, so its samples cannot be shared out. "
            "Wrap the data: DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)."
        )
    if isinstance(loader.dataset, IterableDataset):
        raise BadType(
            f"The loader reads an iterable data set ({type(loader.dataset).__name__}), whose "
            f"samples cannot be shared out by index. Give it __getitem__ and __len__, or "
            f"{_OWN_LOOP}."
        )
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise BadType(
            f"{type(loader).__name__} has an __iter__ of its own, which the workers would not run. "
            "Move what it does into a collate_fn, and pass a plain DataLoader."
        )


def _check_optimizer(optimizer: Any, model: nn.Module, loss_fn: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise BadType(f"optimizer is {kind_of(optimizer)}, not one of torch.optim. {_CALL}")
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise BadOption(
            f"{type(optimizer).__name__} needs a closure, and train_epoch computes each loss once. "
            "Use another optimizer, such as SGD or AdamW, or write the step for ap.train_steps."
        )
    given = {p for group in optimizer.param_groups for p in group["params"]}
    of_loss = set(loss_fn.parameters()) if isinstance(loss_fn, nn.Module) else set()
    if foreign := given - of_loss - set(model.parameters()):
        raise BadOption(
            f"The optimizer does not belong to the model: {len(foreign)} of its {len(given)} "
            "parameters are not the model's. Make it from model.parameters(), after any copying "
            "of the model or replacing of its layers."
        )
    if not any(parameter.requires_grad for parameter in given):
        raise BadOption(
            "Every parameter of the optimizer is frozen, so there is nothing to train. "
            "Call requires_grad_() on those that should learn."
        )


def _check_scheduler(scheduler: Any, optimizer: torch.optim.Optimizer) -> None:
    step = getattr(scheduler, "step", None)
    if not callable(step):
        raise BadType(f"scheduler is {kind_of(scheduler)}. Pass one of torch.optim.lr_scheduler.")
    try:
        inspect.signature(step).bind()
    except TypeError:
        name = type(scheduler).__name__
        example = "loss" if isinstance(scheduler, ReduceLROnPlateau) else "epoch"
        raise BadOption(
            f"{name}.step needs an argument, and scheduler= is for one that steps after every "
            f"batch. Leave it out, and call scheduler.step({example}) after train_epoch."
        ) from None
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise BadOption("The scheduler belongs to another optimizer. Make it from this one.")
