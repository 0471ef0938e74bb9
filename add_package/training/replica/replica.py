"""One copy of the model. It outlasts an epoch, so that the next need not send the weights again."""

import logging
import os
import statistics
import time
from collections.abc import Iterable
from functools import partial
from itertools import chain, pairwise
from typing import Any

import torch
from torch import nn

from add_package import torch_compat
from add_package.data import rng
from add_package.data.loaders import pinned
from add_package.tiling import precision
from add_package.training import delta_compression, param_groups
from add_package.training.messages import Opening, Order, Report
from add_package.training.replica import memory_format, weight_checks
from add_package.training.replica.data_feed import Supply
from add_package.training.replica.side_effects import SideEffects
from add_package.training.train_step import TrainStep, buffers_of, from_vector, to_vector
from add_package.wire import pickling

log = logging.getLogger(__name__)


class Diverged(Exception):
    pass


class Replica:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parameters: list[nn.Parameter] = []
        self._stepper: TrainStep | None = None
        self._groups: param_groups.Groups | None = None
        # In full precision, whatever the parameters have. And the part of their change that the
        # link had no room for.
        self._weights = self._unsent = torch.empty(0)
        self._is_proven = self._may_reorder_memory = False
        self._ended = time.perf_counter()

    def open(self, opening: Opening, script: bytearray) -> None:
        self._precision = opening.precision
        precision.apply(opening.precision)
        os.environ.update(opening.environment, KERAS_TORCH_DEVICE=str(self._device))

        skeleton, forms, constants = pickling.loads(script)
        if not self._parameters:
            self._parameters = [
                nn.Parameter(torch.zeros(shape, dtype=dtype, device=self._device))
                for shape, dtype in forms
            ]
            self._weights = to_vector(self._parameters)
            self._unsent = torch.zeros_like(self._weights)
        elif opening.forget:
            self._weights -= self._unsent
            self._unsent.zero_()
        self._constants = [_moved(tensor, self._device) for tensor in constants]
        self._first_constants, slots = constants, [*self._parameters, *self._constants]
        with rng.seeded(opening.seed) as self._generators:
            (model, loss_fn, *_), optimizer, hooks, _ = pickling.loads(skeleton, slots.__getitem__)
        # Only now: the unpickling imports the user's modules, which may set seeds.
        rng.seed_globals(opening.seed)
        _replace_hooks(self._parameters, hooks)
        earlier, earlier_groups, self._groups = (
            self._stepper,
            self._groups,
            param_groups.Groups(optimizer),
        )
        if opening.optimizer_state is not None:
            param_groups.load_state(optimizer, opening.optimizer_state)
        elif earlier and earlier_groups:
            optimizer.state = earlier.optimizer.state
            param_groups.update(optimizer, earlier_groups.own())
        scaler = earlier.scaler if earlier else None
        self._stepper = TrainStep(model, loss_fn, optimizer, opening.autocast, scaler)
        weight_checks.check_held(self._stepper, self._parameters)
        self._is_proven, self._may_reorder_memory = False, opening.may_reorder_memory
        memory_format.arrange(model, optimizer, channels_last=opening.may_reorder_memory)
        self._side_effects = SideEffects(self._stepper, hooks)
        self._buffer_ids = set(map(id, self._buffers()))
        self._first_buffers = [buffer.clone() for buffer in self._buffers()]

    def train(self, order: Order, supply: Supply) -> Report:
        assert self._stepper and self._groups
        idle = time.perf_counter() - self._ended
        precision.apply(self._precision)
        supply.batches.wait_for_start()  # That time says nothing about this copy's speed.
        if order.pull:
            self._weights += delta_compression.expand(order.pull, self._weights)
        from_vector(self._parameters, self._weights)
        before = to_vector(self._parameters)

        losses, counts, times = [], [], [time.perf_counter()]
        is_pinned = supply.pin_memory and self._device.type == "cuda"
        batches = pinned(supply.batches) if is_pinned else supply.batches
        for batch, (_, settings) in zip(batches, order.batches, strict=False):
            self._groups.apply(settings)
            loss, count = self._step(batch)
            losses.append(loss.float() if loss.dtype.itemsize < 4 else loss)
            counts.append(count)
            times.append(time.perf_counter())
        values = torch.stack(losses).tolist() if losses else []
        # The first step after an opening may have set kernels up.
        skipped = int(bool(order.opening) and len(losses) > 1)
        seconds = (time.perf_counter() - times[skipped]) / max(len(losses) - skipped, 1)
        if losses and supply.batches.was_interrupted():
            seconds = statistics.median_low(end - start for start, end in pairwise(times))

        change, buffers = None, self._changed_buffers() if losses else {}
        if losses:
            moved = to_vector(self._parameters) - before
            if not _are_finite(chain([moved, torch.tensor(values)], buffers.values())):
                raise Diverged
            self._weights += moved
            self._unsent += moved
            change = delta_compression.shrink(self._unsent, order.budget)
            self._unsent -= delta_compression.expand(change, self._unsent)
        self._ended = time.perf_counter()
        return Report(
            batches=len(losses),
            samples=sum(counts),
            loss_sum=sum(loss * count for loss, count in zip(values, counts, strict=True)),
            change=change,
            buffers=buffers,
            seconds_per_batch=seconds,
            idle_seconds=idle,
            blocks=supply.blocks,
            stocked_blocks=supply.stocked_blocks,
            constants=self._changed_constants() if order.wants_constants else {},
            groups=self._groups.own() if order.wants_constants else [],
            side_effects=self._side_effects.changed() if order.wants_constants else [],
            optimizer_state=(
                self._stepper.optimizer.state_dict()["state"]
                if order.wants_optimizer_state
                else None
            ),
        )

    def _step(self, batch: Any) -> tuple[torch.Tensor, int]:
        """An epoch's first step checks the weights, and whether the model takes their layout."""
        stepper = self._stepper
        assert stepper
        if self._is_proven:
            return stepper.step(batch)
        self._is_proven, known = True, set(map(id, [*self._parameters, *self._constants]))
        check = partial(weight_checks.check_used, trained=self._parameters, known=known)
        states = list(map(rng.get_state, self._generators))
        try:
            return stepper.step(batch, check)
        except RuntimeError as error:
            if not self._may_reorder_memory:
                raise
            # Calling `view` on an activation needs it. Any other error is raised again below.
            log.info("The copy tries the usual layout, after %r.", error)
        for generator, state in zip(self._generators, states, strict=True):
            rng.set_state(generator, state)
        memory_format.arrange(stepper.model, stepper.optimizer, channels_last=False)
        with torch.no_grad():
            for buffer, first in zip(self._buffers(), self._first_buffers, strict=True):
                buffer.copy_(first)
        return stepper.step(batch, check)

    def _buffers(self) -> list[torch.Tensor]:
        assert self._stepper
        return buffers_of(self._stepper.model, self._stepper.loss_fn)

    def _changed_buffers(self) -> dict[int, torch.Tensor]:
        return _changed(self._buffers(), self._first_buffers)

    def _changed_constants(self) -> dict[int, torch.Tensor]:
        changed = _changed(self._constants, self._first_constants)
        return {
            i: new for i, new in changed.items() if id(self._constants[i]) not in self._buffer_ids
        }


def _changed(tensors: list[torch.Tensor], firsts: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """NaN equals nothing, so a tensor that had one from the start is taken to be a constant."""
    return {
        place: now.detach().to("cpu", copy=True)
        for place, (now, first) in enumerate(zip(tensors, firsts, strict=True))
        if not now.is_sparse
        and not torch.equal(now.to(first.device), first)
        and not first.isnan().any()
    }


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    moved = tensor.detach().to(device, copy=True)
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(moved, tensor.requires_grad) if is_parameter else moved


def _replace_hooks(parameters: list[nn.Parameter], hooks: list[torch_compat.Hooks]) -> None:
    for parameter, (on_gradient, on_accumulated) in zip(parameters, hooks, strict=True):
        torch_compat.clear_gradient_hooks(parameter)
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in on_accumulated:
            parameter.register_post_accumulate_grad_hook(hook)


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
