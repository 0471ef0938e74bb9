"""One copy of the model. It outlasts an epoch, so that the next need not send the weights again."""

import random
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy
import torch
from torch import nn

from add_package.tiling import precision
from add_package.wire import changes, objects
from add_package.worker.copies import layout
from add_package.worker.copies.orders import Opening, Order, Report, unpack_indices
from add_package.worker.copies.samples import Samples
from add_package.worker.copies.stepping import Stepper, buffers_of, from_vector, to_vector
from add_package.worker.copies.stock import Stock


class Diverged(Exception):
    pass


class Replica:
    def __init__(self, device: torch.device, stock: Stock) -> None:
        self._device, self._stock = device, stock
        # The number of the order that must come next.
        self.serial = 0
        self._parameters: list[nn.Parameter] = []
        self._stepper: Stepper | None = None
        self._samples: Samples | None = None
        # In full precision, whatever the parameters have. And the part of their change that the
        # link had no room for.
        self._weights = self._unsent = torch.empty(0)
        self._is_proven = False
        self._ended = time.perf_counter()

    def open(self, opening: Opening, script: bytearray, data: bytearray) -> None:
        self._precision = opening.precision
        precision.apply(opening.precision)
        torch.manual_seed(opening.seed)
        random.seed(opening.seed)
        numpy.random.seed(opening.seed % 2**32)
        if opening.data:
            self._samples = Samples(opening.data, data, self._stock, self._samples)
            self._stock.tidy()

        skeleton, forms, constants = objects.loads(script)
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
        model, loss_fn, optimizer, hooks = objects.loads(skeleton, slots.__getitem__)
        _replace_hooks(self._parameters, hooks)
        earlier = self._stepper
        if opening.optimizer_state is not None:
            optimizer.load_state_dict(optimizer.state_dict() | {"state": opening.optimizer_state})
        elif earlier:
            optimizer.state = earlier.optimizer.state
        scaler = earlier.scaler if earlier else None
        self._stepper = Stepper(model, loss_fn, optimizer, opening.autocast, scaler)
        self._is_proven = not opening.may_reorder_memory
        layout.arrange(model, optimizer, channels_last=opening.may_reorder_memory)
        self._buffer_ids = set(map(id, self._buffers()))
        self._first_buffers = [buffer.clone() for buffer in self._buffers()]

    def train(self, order: Order) -> Report:
        assert self._stepper and self._samples
        idle = time.perf_counter() - self._ended
        precision.apply(self._precision)
        stocked = self._samples.receive(order.blocks)
        if order.pull:
            self._weights += changes.expand(order.pull, self._weights)
        from_vector(self._parameters, self._weights)
        before = to_vector(self._parameters)

        losses, counts, times = [], [], [time.perf_counter()]
        indices = [unpack_indices(indices) for indices, _ in order.batches]
        for batch, (_, settings) in zip(
            self._samples.batches(indices), order.batches, strict=False
        ):
            self._stepper.apply(settings)
            loss, count = self._step(batch)
            losses.append(loss.float() if loss.dtype.itemsize < 4 else loss)
            counts.append(count)
            times.append(time.perf_counter())
        values = torch.stack(losses).tolist() if losses else []
        # The first step after an opening may have set kernels up.
        skipped = int(bool(order.opening) and len(losses) > 1)
        seconds = (time.perf_counter() - times[skipped]) / max(len(losses) - skipped, 1)

        change, buffers = None, self._changed_buffers() if losses else {}
        if losses:
            moved = to_vector(self._parameters) - before
            if not _are_finite(chain([moved, torch.tensor(values)], buffers.values())):
                raise Diverged
            self._weights += moved
            self._unsent += moved
            change = changes.shrink(self._unsent, order.budget)
            self._unsent -= changes.expand(change, self._unsent)
        self._ended = time.perf_counter()
        return Report(
            batches=len(losses),
            samples=sum(counts),
            loss_sum=sum(loss * count for loss, count in zip(values, counts, strict=True)),
            change=change,
            buffers=buffers,
            seconds_per_batch=seconds,
            idle_seconds=idle,
            blocks=self._samples.arrived,
            stocked_blocks=stocked,
            constants=self._changed_constants() if order.wants_constants else {},
            optimizer_state=(
                self._stepper.optimizer.state_dict()["state"]
                if order.wants_optimizer_state
                else None
            ),
        )

    def _step(self, batch: Any) -> tuple[torch.Tensor, int]:
        """A model that calls `view` on an activation works only in the usual layout."""
        stepper = self._stepper
        assert stepper
        is_proven, self._is_proven = self._is_proven, True
        try:
            return stepper.step(batch)
        except RuntimeError:
            if is_proven:
                raise
        layout.arrange(stepper.model, stepper.optimizer, channels_last=False)
        with torch.no_grad():
            for buffer, first in zip(self._buffers(), self._first_buffers, strict=True):
                buffer.copy_(first)
        return stepper.step(batch)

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


def _replace_hooks(
    parameters: list[nn.Parameter], hooks: list[tuple[list[Any], list[Any]]]
) -> None:
    for parameter, (on_gradient, on_accumulated) in zip(parameters, hooks, strict=True):
        for old in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
            (old or {}).clear()
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in on_accumulated:
            parameter.register_post_accumulate_grad_hook(hook)


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors)
