"""The private names of PyTorch that training and data loading use."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils.data._utils import pin_memory as _pinning
from torch.utils.data._utils import worker as _loader_worker

Hooks = tuple[list[Any], list[Any]]


def tree_leaves(tree: Any) -> list[Any]:
    return _pytree.tree_leaves(tree)


def tree_map(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    return _pytree.tree_map(function, tree, is_leaf=is_leaf)


def remaining_indices(batches: Iterator[Any]) -> list[Any]:
    """Takes from a DataLoader's iterator the indices that it has not begun to load."""
    return list(batches._sampler_iter)  # type: ignore[attr-defined]


def gradient_hooks(parameter: torch.Tensor) -> Hooks:
    """Returns the hooks of `register_hook`, and those of `register_post_accumulate_grad_hook`."""
    before, after = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def clear_gradient_hooks(parameter: torch.Tensor) -> None:
    for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
        (hooks or {}).clear()


def enable_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    """Makes an optimizer that was built without `__init__` call its step hooks."""
    optimizer._patch_step_function()


def set_worker_info(id: int, num_workers: int, seed: int, dataset: Any) -> None:
    """Sets what `torch.utils.data.get_worker_info` returns in this process."""
    info = _loader_worker.WorkerInfo(id=id, num_workers=num_workers, seed=seed, dataset=dataset)
    _loader_worker._worker_info = info


def collate_in_private_memory() -> None:
    """Keeps `default_collate` out of /dev/shm, where it puts the batches of a loader process."""
    private = classmethod(lambda kind, size, *, device="cpu": kind(size, device=device))
    torch.UntypedStorage._new_shared = private  # type: ignore[method-assign, assignment]


def pin_memory(batch: Any) -> Any:
    """Pins a batch of any form, as a DataLoader does."""
    return _pinning.pin_memory(batch)
