"""Checks that a copy's optimizer trains the weights that the copy's model computes with.

A model's own way of pickling can give it other weights. Its loss would then be computed as usual,
and nothing would learn.
"""

from collections.abc import Sequence

import torch
from torch import nn

from add_package.training.train_step import TrainStep


class NotItsWeights(Exception):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"its copy would not learn, because {what}. Check that the model's __reduce__, "
            "__getstate__ and __setstate__ keep its parameters, and that forward reaches its "
            "layers through self and not through a module's global"
        )


def check_held(stepper: TrainStep, trained: Sequence[torch.Tensor]) -> None:
    held = set(stepper.model.parameters())
    if isinstance(stepper.loss_fn, nn.Module):
        held.update(stepper.loss_fn.parameters())
    stepped = {p for group in stepper.optimizer.param_groups for p in group["params"]}
    if lost := sum(p not in held or p not in stepped for p in trained):
        raise NotItsWeights(
            f"{lost} of the optimizer's {len(trained)} parameters are not the model's once "
            "it is unpickled"
        )


def check_used(loss: torch.Tensor, trained: Sequence[torch.Tensor], known: set[int]) -> None:
    """A weight may go unused, and a loss may use a network of its own. But a weight that is unused
    while a stranger of its shape is used has been replaced. `known` has the ids of no strangers."""
    used = _leaves(loss)
    strangers = {p.shape for p in used if isinstance(p, nn.Parameter) and id(p) not in known}
    if replaced := sum(p not in used and p.shape in strangers for p in trained):
        raise NotItsWeights(
            f"it computes with other weights in place of {replaced} of the optimizer's "
            f"{len(trained)} parameters"
        )


def _leaves(loss: torch.Tensor) -> set[torch.Tensor]:
    """Returns the tensors that `backward` would give a gradient."""
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += (following for following, _ in node.next_functions)
    accumulators = (node for node in seen if node.name().endswith("AccumulateGrad"))
    return {node.variable for node in accumulators}  # type: ignore[attr-defined]
