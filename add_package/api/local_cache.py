"""Remembers the calls that the planner kept on the master, so that they are not recorded again.

That must never show in a result. So a call is remembered only if the plain model gives the same.
"""

import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from add_package.execution.context import Context
from add_package.recording.recorder import tensors_in

_SECONDS = 60.0
_REMEMBERED = 256


class _Verdict(NamedTuple):
    on_master: dict[str, str]
    cluster: object
    until: float
    # Of a compiled model: its modules' `_settings`, which decide whether it draws random numbers.
    settings: list[object] | None


class LocalCache:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._verdicts: dict[Hashable, _Verdict] = {}

    def signature(self, arguments: Any) -> Hashable:
        """A wrong match only costs speed, because the model itself is what runs."""
        tensors = tensors_in(arguments, deep=True)
        forms = ((x.shape, x.dtype, x.device) for x in tensors if not x.is_nested)
        return self._model.training, torch.is_grad_enabled(), *forms

    def reasons(self, signature: Hashable, context: Context) -> dict[str, str] | None:
        verdict = None if context.is_checkpointed else self._verdicts.get(signature)
        if not verdict or time.monotonic() >= verdict.until or verdict.cluster != _ready(context):
            return None
        is_same = verdict.settings is None or verdict.settings == _settings(self._model)
        return dict(verdict.on_master) if is_same else None

    def note(self, signature: Hashable, context: Context, has_drawn: bool) -> None:
        """`has_drawn` says whether the call took random numbers. Compiled code draws them in a way
        of its own, and updates the statistics inside a checkpoint once instead of twice."""
        is_plain = (
            context.draws_as_plain
            and not context.options.norm_group
            and not (context.skipped_compiling and (has_drawn or context.has_norm_on_master))
        )
        if is_plain and context.plans and all(c.is_settled for c in context.plans):
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            until = time.monotonic() + _SECONDS
            settings = _settings(self._model) if context.skipped_compiling else None
            reasons = context.report.on_master
            self._verdicts[signature] = _Verdict(reasons, _ready(context), until, settings)


def generator_states() -> list[bytes]:
    """Returns the states of the CPU's random generator and, once it is in use, the GPU's."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state_all()
    elif torch.mps.is_available():
        states.append(torch.mps.get_rng_state())
    return [state.numpy().tobytes() for state in states]


def _settings(model: torch.nn.Module) -> list[object]:
    """Returns the switches and rates of all its modules, such as `training` and dropout's `p`."""
    values = (value for module in model.modules() for value in vars(module).values())
    return [value for value in values if isinstance(value, int | float)]


def _ready(context: Context) -> object:
    return context.planner, [worker.id for worker in context.transport.workers if worker.ready]
