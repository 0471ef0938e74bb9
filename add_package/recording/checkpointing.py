"""Keeps a distributed call right inside `torch.utils.checkpoint` or other saved-tensor hooks.

A checkpoint runs its function twice, and matches the saved tensors of the two runs by position. The
plan may change in between. So such a call is always recorded, and whatever the plan computes is
hidden from the hooks. They see only the ops that have no rule, which are the same in every run.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch

from add_package import torch_compat


def hidden_from_hooks() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which tensors are saved for backward as if no hooks were in force."""
    if not torch_compat.saved_tensor_hooks():
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: x)


class Recomputation:
    """Makes the checkpoint run a call again in backward, although no gradient may need that.

    Plain PyTorch does, and so updates running statistics and other state of the model twice.
    """

    def __init__(self) -> None:
        self._is_needed, self._last_pass = False, -1
        self._token: Any = None

    def trigger_from(self, values: Iterable[Any]) -> None:
        """Makes the call run again when a gradient reaches one of these values."""
        for value in values:
            if isinstance(value, torch.Tensor) and value.grad_fn:
                value.grad_fn.register_prehook(self._unpack)
                self._is_needed = True

    def arm(self) -> None:
        """Saves the tensor whose unpacking starts the recomputation.

        It comes last in the call, because a recomputation stops at its last saved tensor.
        """
        if self._is_needed:
            with torch.enable_grad():
                self._token = _Token.apply(torch.empty(0, device="cpu", requires_grad=True))

    def _unpack(self, gradients: Any) -> None:
        if self._token is not None and self._last_pass != torch_compat.backward_pass_id():
            self._last_pass = torch_compat.backward_pass_id()
            _ = self._token.grad_fn.saved_tensors


class _Token(torch.autograd.Function):
    """Saves one empty tensor. No gradient ever reaches it."""

    @staticmethod
    def forward(ctx: Any, empty: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(empty)
        return empty.clone()
