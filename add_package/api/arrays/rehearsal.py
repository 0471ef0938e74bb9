"""Lets a model's `forward` finish on made-up values, so that its result's shape is known early.

Recording alone tells that shape, unless `forward` needs a value on its way, as an op without a
rule does. Computing that value would read the source before `out` has been checked.
"""

import contextlib
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from add_package.api.arrays.views import is_small
from add_package.api.generators import save_generators
from add_package.recording.pending_graph import PendingGraph


class Rehearsal:
    """One call of a model that may come to need made-up values, and the way back from it."""

    def __init__(self, model: torch.nn.Module, *, is_noisy: bool) -> None:
        """The values are zeros, or with `is_noisy` seeded random numbers."""
        self._generator = torch.Generator("cpu").manual_seed(0) if is_noisy else None
        self.restore = _saved_state(model)
        # Until it has, the call is as good as a real one.
        self.has_made_up_values = False

    def values(self, pending: PendingGraph, held: set[int]) -> dict[int, Any]:
        """Returns a tensor for each small value. The large ones stay out of reach."""
        self.has_made_up_values = True
        values: dict[int, Any] = dict.fromkeys(held)
        for value in held:
            if is_small(node := pending.graph[value]):
                made = torch.zeros(node.shape, device="cpu")
                if self._generator:
                    made.normal_(generator=self._generator)
                values[value] = as_recorded(pending, value, made)
        return values


def as_recorded(pending: PendingGraph, value: int, values: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the dtype, strides and device that plain PyTorch would have given it."""
    node, strides, device = pending.graph[value], pending.strides[value], pending.devices[value]
    tensor = torch.empty_strided(node.shape, strides, dtype=node.dtype, device=device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)  # It may be expanded.
    tensor[distinct].copy_(values[distinct])
    return tensor


def can_rehearse(model: torch.nn.Module) -> bool:
    """Says whether the model is without forward hooks, which must not see made-up values."""
    for module in model.modules():
        for register in (module.register_forward_pre_hook, module.register_forward_hook):
            # A hook's handle is the only public way to the others. TorchScript takes none.
            with contextlib.suppress(RuntimeError), register(lambda *args: None) as probe:
                if len(probe.hooks_dict_ref() or ()) > 1:
                    return False
    return True


def _saved_state(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that puts back the generators and the modules' attributes.

    That includes the contents of their lists, dicts, buffers and other tensors but parameters.
    """
    attributes = [vars(module) for module in model.modules()]
    members = [member for table in attributes for member in table.values()]
    # Other subclasses are left alone: Keras's forget their layers when they are cleared.
    kinds = dict, OrderedDict, defaultdict, set
    tables = [(table, table.copy()) for table in (*attributes, *members) if type(table) in kinds]
    lists = [(items, items.copy()) for items in members if type(items) is list]
    plain = (x for x in (*members, *model.buffers()) if type(x) is torch.Tensor)
    tensors = [(x, x.clone()) for x in plain if x.layout == torch.strided and not x.is_meta]
    restore_generators = save_generators()

    def restore() -> None:
        for table, contents in tables:
            table.clear()
            table.update(contents)
        for items, saved in lists:
            items[:] = saved
        for tensor, value in tensors:
            if not torch.equal(tensor, value):
                tensor.data.copy_(value)
        restore_generators()

    return restore
