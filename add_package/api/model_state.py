"""Lets `verify` and `explain` call a model, and leave it and its arguments as they were."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from add_package import torch_compat
from add_package.api.generators import save_generators
from add_package.errors import Error
from add_package.interrupts import guarded


@contextlib.contextmanager
def state_restored(model: torch.nn.Module) -> Iterator[None]:
    """Restores the model's attributes, tensors and gradients, and the generators, at its end.

    Within it, the parameters start without gradients and without accumulation hooks.
    """
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        raise Error("The model's lazy layers have no weights yet. Call it once first.")
    # These hooks are taken off, because one may step an optimizer.
    hooks = [*map(torch_compat.accumulation_hook_table, model.parameters())]
    modules = list(model.modules())
    tables: list[dict[Any, Any]] = [*hooks, *map(vars, modules)]
    contents = [(table, dict(table)) for table in tables]
    buffers = [(table, dict(table)) for table in map(torch_compat.buffer_table, modules)]
    values = [(x, x.detach().clone()) for x in (*model.buffers(), *model.parameters())]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    restore_generators = save_generators()

    def restore() -> None:
        restore_generators()
        for table, saved in contents:
            table.clear()
            table.update(saved)
        for table, saved in buffers:
            for name, buffer in saved.items():  # TorchScript's table has no `update`.
                table[name] = buffer
        for tensor, value in values:
            if tensor.layout != torch.strided or not torch.equal(tensor, value):
                tensor.data.copy_(value)
        for parameter, gradient in gradients:
            parameter.grad = gradient

    try:
        for parameter, _ in gradients:
            parameter.grad = None
        for table in hooks:
            table.clear()
        yield
    finally:
        guarded(restore)  # Ctrl-C must not leave the model half restored.


def with_fresh_tensors(arguments: Any, leaves: list[torch.Tensor]) -> Any:
    """Returns the arguments with copies of their tensors, which a model may change in place.

    The tensors that will collect their gradients are appended to `leaves`.
    """

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        leaves.extend([leaf] if leaf.requires_grad else [])
        return leaf.clone()

    return torch_compat.map_tensors(fresh, arguments)
