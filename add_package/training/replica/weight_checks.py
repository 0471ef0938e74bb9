"""Checks that a replica's optimizer trains the weights that its model computes with.

A model's own way of pickling can give it other weights. Its loss would then be computed as usual,
and nothing would learn.
"""

from collections.abc import Sequence

import torch
from torch import nn

from add_package.training.train_step import TrainStep


class WrongWeights(Exception):
    """The replica's model and its optimizer have different weights."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"its replica would not learn, because {what}. Check that the model's __reduce__, "
            "__getstate__ and __setstate__ keep its parameters, and that forward reaches its "
            "layers through self and not through a module's global"
        )


def check_held(train_step: TrainStep, trained: Sequence[torch.Tensor]) -> None:
    """Raises unless both the model or loss and the optimizer hold every trained parameter."""
    held = {p for module in train_step.modules() for p in module.parameters()}
    stepped = {p for group in train_step.optimizer.param_groups for p in group["params"]}
    if lost := sum(p not in held or p not in stepped for p in trained):
        raise WrongWeights(
            f"{lost} of the optimizer's {len(trained)} parameters are not the model's once "
            "it is unpickled"
        )


def check_used(loss: torch.Tensor, trained: Sequence[torch.Tensor], known: set[int]) -> None:
    """Raises if the loss was computed with other weights in place of trained ones.

    A weight may go unused, and a loss may use a network of its own. But a weight that is unused
    while a foreign one of its shape is used has been replaced. Those in `known` are not foreign.
    """
    used = _leaves(loss)
    foreign = {p.shape for p in used if isinstance(p, nn.Parameter) and id(p) not in known}
    if replaced := sum(p not in used and p.shape in foreign for p in trained):
        raise WrongWeights(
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
