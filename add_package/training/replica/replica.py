"""A worker's replica of the model, and the training of one round."""

import logging
import os
import statistics
import time
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from add_package import torch_compat
from add_package.data import rng
from add_package.data.loaders import pinned
from add_package.tiling import precision
from add_package.training import optimizer_state, param_groups
from add_package.training.delta_compression import compress, decompress
from add_package.training.messages import EpochSetup, FinalState, RoundReport, RoundRequest
from add_package.training.replica import memory_format, weight_checks
from add_package.training.replica.data_feed import RoundData
from add_package.training.replica.side_effects import SideEffects
from add_package.training.train_step import TrainStep, from_vector, to_vector
from add_package.wire import pickling

log = logging.getLogger(__name__)


class Diverged(Exception):
    """A round has led to NaN or infinity in the weights, the buffers or the loss."""


class Replica:
    """The model, the loss and the optimizer of one epoch.

    It takes over the weights and the optimizer's state from the `previous` epoch's replica, so
    that they need not travel again.
    """

    def __init__(
        self, device: torch.device, setup: EpochSetup, pickle: bytearray, previous: "Replica | None"
    ) -> None:
        self._device, self._setup = device, setup
        precision.apply(setup.precision)
        os.environ.update(setup.environment, KERAS_TORCH_DEVICE=str(device))
        skeleton, forms, self._first_constants = pickling.loads(pickle)
        self._trained: list[nn.Parameter] = (
            previous._trained
            if previous
            else [nn.Parameter(torch.zeros(shape, dtype=t, device=device)) for shape, t in forms]
        )
        # These have full precision, whatever the parameters have. The residual is the part of
        # their change that the link has had no room for yet (error feedback).
        self._weights: torch.Tensor = previous._weights if previous else to_vector(self._trained)
        self._residual: torch.Tensor = previous._residual if previous else self._weights.clone()
        if setup.discard_residual:
            self._weights -= self._residual
            self._residual.zero_()

        self._constants = [_moved(tensor, device) for tensor in self._first_constants]
        slots = [*self._trained, *self._constants]
        with rng.seeded(setup.seed) as self._generators:
            (model, loss_fn, *_), optimizer, hooks, _ = pickling.loads(skeleton, slots.__getitem__)
        # This comes after the unpickling, which imports the user's modules, and they may set seeds.
        rng.seed_globals(setup.seed)
        _replace_hooks(self._trained, hooks)
        self._groups: param_groups.GroupTracker = param_groups.GroupTracker(optimizer)
        if setup.optimizer_state is not None:
            optimizer_state.load(optimizer, setup.optimizer_state)
        elif previous:
            optimizer.state = previous._train_step.optimizer.state
            param_groups.update(optimizer, previous._groups.own_changes())
        scaler = previous._train_step.scaler if previous else None
        self._train_step: TrainStep = TrainStep(model, loss_fn, optimizer, setup.autocast, scaler)
        weight_checks.check_held(self._train_step, self._trained)
        memory_format.arrange(model, optimizer, channels_last=setup.may_use_channels_last)
        self._side_effects = SideEffects(self._train_step, hooks)
        self._buffer_ids = set(map(id, self._train_step.buffers()))
        self._first_buffers = [buffer.clone() for buffer in self._train_step.buffers()]
        self._has_stepped, self._idle_since = False, time.perf_counter()

    def train(self, request: RoundRequest, data: RoundData) -> RoundReport:
        """Applies the pull, trains the batches, and reports the compressed change of weights."""
        idle_seconds = time.perf_counter() - self._idle_since
        precision.apply(self._setup.precision)
        data.batches.wait_for_start()  # That time says nothing about this replica's speed.
        if request.pull:
            self._weights += decompress(request.pull, self._weights)
        from_vector(self._trained, self._weights)
        before = to_vector(self._trained)

        losses, counts, times = [], [], [time.perf_counter()]
        is_pinned = data.pin_memory and self._device.type == "cuda"
        batches = pinned(data.batches) if is_pinned else data.batches
        for batch, (_, settings) in zip(batches, request.batches, strict=False):
            self._groups.apply(settings)
            loss, count = (self._train_step.run if self._has_stepped else self._first_step)(batch)
            losses.append(loss.float() if loss.dtype.itemsize < 4 else loss)
            counts.append(count)
            times.append(time.perf_counter())
        values = torch.stack(losses).tolist() if losses else []
        # An epoch's first step may have set kernels up.
        skipped = int(bool(request.setup) and len(losses) > 1)
        seconds = (time.perf_counter() - times[skipped]) / max(len(losses) - skipped, 1)
        if losses and data.batches.was_interrupted():
            seconds = statistics.median_low(end - start for start, end in pairwise(times))

        delta, buffers = None, {}
        if losses:
            buffers = _changed(self._train_step.buffers(), self._first_buffers)
            moved = to_vector(self._trained) - before
            if not all(
                t.isfinite().all() for t in (moved, torch.tensor(values), *buffers.values())
            ):
                raise Diverged
            self._weights += moved
            self._residual += moved
            delta = compress(self._residual, request.budget)
            self._residual -= decompress(delta, self._residual)
        self._idle_since = time.perf_counter()
        return RoundReport(
            batches=len(losses),
            samples=sum(counts),
            loss_sum=sum(loss * count for loss, count in zip(values, counts, strict=True)),
            delta=delta,
            buffers=buffers,
            batch_seconds=seconds,
            idle_seconds=idle_seconds,
            blocks=data.blocks,
            cached_blocks=data.cached_blocks,
            final=self._final_state(request.wants_optimizer_state) if request.is_final else None,
        )

    def _first_step(self, batch: Any) -> tuple[torch.Tensor, int]:
        """Runs a step that also checks the weights, and whether the model takes their layout."""
        step, known = self._train_step, set(map(id, [*self._trained, *self._constants]))
        check = partial(weight_checks.check_used, trained=self._trained, known=known)
        self._has_stepped, states = True, list(map(rng.get_state, self._generators))
        try:
            return step.run(batch, check)
        except RuntimeError as error:
            if not self._setup.may_use_channels_last:
                raise
            # Calling `view` on an activation needs it. Any other error is raised again below.
            log.info("The replica tries the usual layout, after %r.", error)
        for generator, state in zip(self._generators, states, strict=True):
            rng.set_state(generator, state)
        memory_format.arrange(step.model, step.optimizer, channels_last=False)
        with torch.no_grad():
            for buffer, first in zip(step.buffers(), self._first_buffers, strict=True):
                buffer.copy_(first)
        return step.run(batch, check)

    def _final_state(self, with_optimizer: bool) -> FinalState:
        changed = _changed(self._constants, self._first_constants).items()
        constants = {i: t for i, t in changed if id(self._constants[i]) not in self._buffer_ids}
        state = self._train_step.optimizer.state_dict()["state"] if with_optimizer else None
        return FinalState(
            constants, self._groups.own_changes(), self._side_effects.changed(), state
        )


def _changed(tensors: list[torch.Tensor], firsts: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns CPU copies of the tensors that differ from their first values, by index.

    NaN equals nothing, so a tensor that had one from the start is taken to be unchanged.
    """
    return {
        index: now.detach().to("cpu", copy=True)
        for index, (now, first) in enumerate(zip(tensors, firsts, strict=True))
        if not (now.is_sparse or torch.equal(now.to(first.device), first) or first.isnan().any())
    }


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    moved = tensor.detach().to(device, copy=True)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved


def _replace_hooks(parameters: list[nn.Parameter], hooks: list[torch_compat.Hooks]) -> None:
    for parameter, (on_gradient, on_accumulated) in zip(parameters, hooks, strict=True):
        torch_compat.clear_gradient_hooks(parameter)
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in on_accumulated:
            parameter.register_post_accumulate_grad_hook(hook)
