"""A worker's replica of the model, and the training of one round."""

import logging
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from add_package import torch_compat
from add_package.data import rng
from add_package.data.folders.paths import PathMap
from add_package.data.loaders import Batches
from add_package.replication import device_names, function_payload, memory_format
from add_package.replication.batches import autocast_to, detached
from add_package.replication.observation import called_weights
from add_package.replication.side_effects import SideEffects
from add_package.training import optimizer_state, param_groups
from add_package.training.counters import Deviations
from add_package.training.delta_compression import Selection, select
from add_package.training.freezing import FreezeWatch, FreezingChanged
from add_package.training.messages import EpochSetup, FinalState, Moment, RoundReport, RoundRequest
from add_package.training.replica import weight_checks
from add_package.training.replica.moments import Moments
from add_package.training.scheduler_calls import SchedulerCall
from add_package.training.train_step import TrainStep
from add_package.training.weight_vector import from_vector, to_vector
from add_package.worker.devices import Device

log = logging.getLogger(__name__)


class Diverged(Exception):
    """A round has led to NaN or infinity in the weights or the buffers."""


class Replica:
    """The training step of one epoch, with its models and optimizers.

    It takes over the weights and the optimizers' state from the `previous` epoch's replica, so
    that they need not travel again.
    """

    def __init__(
        self,
        device: Device,
        setup: EpochSetup,
        pickles: tuple[bytearray, bytearray],
        paths: PathMap | None,
        previous: "Replica | None",
    ) -> None:
        """`pickles` are the assembled `function` and `tensors` of the setup."""
        self._device, self._setup, here = device, setup.copy, device.torch
        self._trained: list[nn.Parameter] = (
            previous._trained
            if previous
            else [nn.Parameter(torch.zeros(s, dtype=t, device=here)) for s, t, _ in setup.forms]
        )
        # These have full precision, whatever the parameters have. The residual is the part of
        # their change that the link has had no room for yet (error feedback).
        self._weights: torch.Tensor = previous._weights if previous else to_vector(self._trained)
        self._residual: torch.Tensor = previous._residual if previous else self._weights.clone()
        if setup.discard_residual:
            self._weights -= self._residual
            self._residual.zero_()

        self._first_constants, self._constants = function_payload.load_tensors(pickles[1], here)
        slots = [*self._trained, *self._constants]
        with rng.seeded(setup.copy.seed) as self._generators:
            (step, hooks, were_held), _ = function_payload.load_function(
                pickles[0], slots, here, paths
            )
        # This comes after the unpickling, which imports the user's modules, and they may set seeds.
        rng.seed_globals(setup.copy.seed)
        _replace_hooks(self._trained, hooks)
        for parameter, (_, _, requires_grad) in zip(self._trained, setup.forms, strict=True):
            parameter.requires_grad_(requires_grad)
        self._step: TrainStep = step
        self._moments: Moments = Moments(step)
        if setup.optimizer_states is not None:
            optimizer_state.load(step.optimizers, setup.optimizer_states)
        elif previous:
            optimizer_state.take_over(step.optimizers, previous._step.optimizers)
            param_groups.update(step, previous._moments.groups.own_changes())
        weight_checks.check_held(step, self._trained, were_held)
        self._arrange()
        master = torch.device(setup.copy.master_device)
        self._redirect = device_names.follow_worker(step.reached(), master, here)
        self._side_effects = SideEffects(
            step.models | {"hooks": hooks}, step.functions, step.looked_after
        )
        self._watch = FreezeWatch(step)
        self._buffer_ids = set(map(id, step.buffers()))
        self._first_buffers = self._on_cpu(step.buffers())
        self._has_stepped, self._idle_since = False, time.perf_counter()

    def train(
        self,
        request: RoundRequest,
        pull: Selection | None,
        loading: Batches,
        batches: Iterator[Any],
    ) -> tuple[RoundReport, Selection | None]:
        """Applies the pull and trains the batches. Also returns what travels of their change."""
        idle_seconds = time.perf_counter() - self._idle_since
        loading.wait_for_start()  # That time says nothing about this replica's speed.
        if pull:
            pull.add_to((self._weights, 1.0))
        if not request.batches:
            return RoundReport([], 0, [], Deviations({}, {}), {}, 0.0, idle_seconds), None
        from_vector(self._trained, self._weights)
        is_exact = all(p.dtype == self._weights.dtype for p in self._trained)
        before = self._weights if is_exact else to_vector(self._trained)

        results, calls, samples, times = [], [], 0, [time.perf_counter()]
        skipped = int(not self._has_stepped and len(request.batches) > 1)
        for batch, (_, moment) in zip(batches, request.batches, strict=False):
            with self._redirect(), autocast_to(self._setup.autocast, self._device.torch):
                run = self._moments.run if self._has_stepped else self._first_step
                result, made = run(batch, moment, request)
            self._watch.note_batch()
            results.append(result)
            calls += made
            samples += _count_samples(batch)
            times.append(time.perf_counter())
        if self._watch.has_news():
            raise FreezingChanged
        results, calls = detached((results, calls), "cpu")
        change, buffers = None, {}
        if results:
            buffers = _changed(self._on_cpu(self._step.buffers()), self._first_buffers)
            moved = to_vector(self._trained).sub_(before)
            if not all(t.isfinite().all() for t in (moved.sum(), *buffers.values())):
                raise Diverged
            self._weights += moved
            self._residual += moved
            change = select(self._residual, request.budget)
            change.add_to((self._residual, -1.0))
            change = change.moved(self._device.prepare_download)
            self._device.synchronize()
        self._idle_since = time.perf_counter()
        # An epoch's first step may have set kernels up.
        skipped *= len(results) > 1
        seconds = (self._idle_since - times[skipped]) / max(len(results) - skipped, 1)
        if results and loading.was_interrupted():
            seconds = statistics.median_low(end - start for start, end in pairwise(times))
        deviations = self._moments.counting.take_deviations()
        report = RoundReport(results, samples, calls, deviations, buffers, seconds, idle_seconds)
        return report, change

    def _on_cpu(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns copies of tensors. A network has hundreds, and CUDA is awaited only once."""
        copies = [t.detach().to("cpu", non_blocking=t.is_cuda, copy=True) for t in tensors]
        self._device.synchronize()
        return copies

    def _arrange(self) -> None:
        memory_format.arrange(self._step.modules, self._device, self._setup)
        optimizer_state.match_strides(self._step.optimizers)

    def _first_step(
        self, batch: Any, moment: Moment, request: RoundRequest
    ) -> tuple[Any, list[SchedulerCall]]:
        """Runs a step that also checks the weights, and whether the model takes their layout."""
        self._has_stepped, states = True, list(map(rng.get_state, self._generators))
        with called_weights(self._step.reached()) as used:
            try:
                outcome = self._moments.run(batch, moment, request)
            except RuntimeError as error:
                if not self._setup.may_use_channels_last:
                    raise
                # Calling `view` on an activation needs it. Any other error is raised again below.
                log.info("The replica tries the usual layout, after %r.", error)
                self._start_again(states)
                outcome = self._moments.run(batch, moment, request)
        known = set(map(id, [*self._trained, *self._constants]))
        weight_checks.check_used(used, self._trained, known)
        return outcome

    def _start_again(self, generator_states: list[Any]) -> None:
        """Undoes a step that has failed part of the way, and goes back to the usual layout."""
        for generator, state in zip(self._generators, generator_states, strict=True):
            rng.set_state(generator, state)
        from_vector(self._trained, self._weights)
        for parameter in self._trained:
            parameter.grad = None
        self._setup = self._setup._replace(may_use_channels_last=False)
        self._arrange()
        with torch.no_grad():
            for buffer, first in zip(self._step.buffers(), self._first_buffers, strict=True):
                buffer.copy_(first)

    def final_state(self, with_optimizers: bool) -> FinalState:
        """Returns what has changed in this epoch and cannot be averaged."""
        step = self._step
        changed = _changed(self._on_cpu(self._constants), self._first_constants).items()
        self._moments.reset_counters()
        return FinalState(
            {i: t for i, t in changed if id(self._constants[i]) not in self._buffer_ids},
            self._moments.groups.own_changes(),
            [scaler.state_dict() for scaler in step.scalers],
            self._side_effects.changed(),
            optimizer_state.read(step.optimizers) if with_optimizers else None,
        )


def _count_samples(batch: Any) -> int:
    """Returns the likely size of a batch, by which a buffer that counts samples is known."""
    leaves = torch_compat.tree_leaves((batch,))
    return next((len(leaf) for leaf in leaves if getattr(leaf, "ndim", 0)), 1)


def _changed(tensors: list[torch.Tensor], firsts: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """Returns those of some CPU tensors that differ from their first values, by index.

    NaN equals nothing, so a tensor that had one from the start is taken to be unchanged.
    """
    return {
        index: now
        for index, (now, first) in enumerate(zip(tensors, firsts, strict=True))
        if not (now.is_sparse or torch.equal(now, first) or first.isnan().any())
    }


def _replace_hooks(parameters: list[nn.Parameter], hooks: list[torch_compat.Hooks]) -> None:
    for parameter, (on_gradient, on_accumulated) in zip(parameters, hooks, strict=True):
        torch_compat.clear_gradient_hooks(parameter.requires_grad_())
        for hook in on_gradient:
            parameter.register_hook(hook)
        for hook in on_accumulated:
            parameter.register_post_accumulate_grad_hook(hook)
