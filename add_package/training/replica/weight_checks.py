"""Checks that a replica's optimizers train the weights that its models compute with.

A model's own way of pickling can give it other weights. Its loss would then be computed as usual,
and nothing would learn.
"""

from collections.abc import Sequence

import torch
from torch import nn

from add_package.errors import Error
from add_package.training.train_step import TrainStep


class WrongWeights(Error):
    """The replica's model and its optimizer have different weights."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"its replica would not learn, because {what}. Check that the model's __reduce__, "
            "__getstate__ and __setstate__ keep its parameters, and that forward reaches its "
            "layers through self"
        )


def check_held(step: TrainStep, trained: Sequence[torch.Tensor], were_held: list[bool]) -> None:
    """Raises unless the optimizers hold every trained parameter, and the modules those they did."""
    held = {p for module in step.modules for p in nn.Module.parameters(module)}
    stepped = {p for group in step.param_groups for p in group["params"]}
    pairs = zip(trained, were_held, strict=True)
    if lost := sum((was_held and p not in held) or p not in stepped for p, was_held in pairs):
        raise WrongWeights(
            f"{lost} of the optimizer's {len(trained)} parameters are not the model's once "
            "it is unpickled"
        )


def check_used(used: set[nn.Parameter], trained: Sequence[torch.Tensor], known: set[int]) -> None:
    """Raises if a step has computed with other weights in place of trained ones.

    A weight may go unused, and a loss may use a network of its own. But a weight that is unused
    while a foreign one of its shape is used has been replaced. Those in `known` are not foreign.
    """
    foreign = {p.shape for p in used if id(p) not in known}
    if replaced := sum(p not in used and p.shape in foreign for p in trained):
        raise WrongWeights(
            f"it computes with other weights in place of {replaced} of the optimizer's "
            f"{len(trained)} parameters"
        )
