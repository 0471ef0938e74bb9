"""Remembers the calls that the planner kept on the master, so that they are not recorded again.

That must never show in a result. So a call is remembered only if the plain model gives the same.
"""

import time
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from add_package.broker.transport import Transport
from add_package.execution.context import Context
from add_package.planning.planner import Planner
from add_package.recording.containers import tensors_in

# After this long a call is planned again, in case a link or a load has changed. Shorter costs a
# small model more recordings, and longer leaves workers idle that have become worth using.
_LIFETIME_SECONDS = 60.0
# The limit bounds memory when input shapes keep changing. A full cache is emptied.
_MAX_ENTRIES = 256


class _LocalDecision(NamedTuple):
    """Why a call stayed on the master, and the conditions under which that still holds."""

    on_master: dict[str, str]
    planner: Planner
    workers: list[str]
    expires: float
    # For a compiled model, its modules' `_settings`, which decide whether it draws random numbers.
    settings: list[object] | None


class LocalCache:
    """Caches, for one distributed model, which forms of input are not worth spreading."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._decisions: dict[Hashable, _LocalDecision] = {}

    def signature(self, arguments: Any) -> Hashable:
        """Returns the cache key of a call. A wrong match costs only speed: the model runs."""
        tensors = tensors_in(arguments, deep=True)
        forms = ((x.shape, x.dtype, x.device) for x in tensors if not x.is_nested)
        return self._model.training, torch.is_grad_enabled(), *forms

    def lookup(
        self, signature: Hashable, planner: Planner, transport: Transport
    ) -> dict[str, str] | None:
        """Returns why each op of such a call stays on the master, or None if it must be planned."""
        decision = self._decisions.get(signature)
        if not decision or time.monotonic() >= decision.expires:
            return None
        if decision.planner is not planner or decision.workers != _ready_workers(transport):
            return None
        is_same = decision.settings is None or decision.settings == _settings(self._model)
        return dict(decision.on_master) if is_same else None

    def remember(self, signature: Hashable, context: Context, has_drawn: bool) -> None:
        """Caches a recorded call, if it stayed on the master and the plain model gives the same.

        `has_drawn` says whether the call took random numbers. Compiled code draws them in a way of
        its own, and updates the statistics inside a checkpoint once instead of twice.
        """
        is_plain = (
            context.draws_as_plain
            and not context.options.norm_group
            and not (context.skipped_compiling and (has_drawn or context.has_norm_on_master))
        )
        if is_plain and context.plans and all(plan.is_settled for plan in context.plans):
            if len(self._decisions) >= _MAX_ENTRIES:
                self._decisions.clear()
            expires = time.monotonic() + _LIFETIME_SECONDS
            settings = _settings(self._model) if context.skipped_compiling else None
            workers = _ready_workers(context.transport)
            self._decisions[signature] = _LocalDecision(
                context.report.on_master, context.planner, workers, expires, settings
            )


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


def _ready_workers(transport: Transport) -> list[str]:
    return [worker.id for worker in transport.workers if worker.ready]
