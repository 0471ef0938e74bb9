"""Joins a segment to autograd, whether the workers compute it or the master does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from add_package import torch_compat
from add_package.errors import Error
from add_package.execution.exchange.band_passes import BandPasses
from add_package.execution.feedback import TileTooLarge
from add_package.execution.master_timer import MasterTimer
from add_package.execution.passes import Passes
from add_package.interrupts import guarded, interruptible
from add_package.recording.checkpointing import hidden_from_hooks
from add_package.recording.pending_graph import Guard, Leaf
from add_package.tiling.execute import Tensors, run_whole
from add_package.tiling.graph import Shape, ancestors
from add_package.tiling.program import Program


def run_on_master(
    program: Program, leaves: dict[int, Leaf], timer: MasterTimer | None = None
) -> Tensors:
    """Computes a program whole, with PyTorch's own ops and autograd."""
    tensors = {value: _as_recorded(program, value, leaf) for value, leaf in leaves.items()}
    with torch.set_grad_enabled(torch.is_grad_enabled()):  # Puts it back after an interrupt.
        outputs = interruptible(run_whole, program, tensors)
    if timer:
        weights = (tensors[value] for value, leaf in leaves.items() if leaf.snapshot)
        timer.note_forward(outputs.values(), weights)
    return outputs


def _as_recorded(program: Program, value: int, leaf: Leaf) -> torch.Tensor:
    """Returns a leaf's tensor, with the value that it had when its op was recorded."""
    if leaf.snapshot is None:
        return leaf.tensor
    if program.graph[value].grad:
        return _SnapshotValue.apply(leaf.tensor, [leaf.snapshot.tensor])
    return leaf.snapshot.tensor


class _SnapshotValue(torch.autograd.Function):
    """Has a snapshot's value in forward, and passes its gradient to the weight itself."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, earlier: list[torch.Tensor]) -> torch.Tensor:
        return earlier[0].detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def run_checkpointed(
    program: Program, leaves: dict[int, Leaf], timer: MasterTimer | None = None
) -> Tensors:
    """Does as `run_on_master`, but keeps no activation: backward computes them again."""
    trained = [value for value in leaves if program.graph[value].grad]
    outputs = _Checkpointed.apply(
        program, leaves, trained, *(leaves[value].tensor for value in trained)
    )
    if timer:
        timer.note_forward(outputs, ())
    return dict(zip(program.outputs, outputs, strict=True))


class _Checkpointed(torch.autograd.Function):
    """Activation checkpointing that saves no tensor, so the user's own checkpoint sees none."""

    @staticmethod
    def forward(ctx: Any, program: Program, leaves: Any, trained: list[int], *edges: Any) -> Any:
        ctx.parts = program, leaves, trained
        ctx.set_materialize_grads(False)
        values = {v: (leaf.snapshot or leaf).tensor.detach() for v, leaf in leaves.items()}
        found = run_on_master(program, {value: Leaf(tensor) for value, tensor in values.items()})
        # Copies, because a rule may return a view of its operand.
        outputs = {value: found[value].clone() for value in program.outputs}
        ctx.mark_non_differentiable(*(x for v, x in outputs.items() if not program.graph[v].grad))
        return tuple(outputs.values())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        program, leaves, trained = ctx.parts
        given = {v: g for v, g in zip(program.outputs, gradients, strict=True) if g is not None}
        with torch_compat.unobserved(), hidden_from_hooks():
            found = _gradients_by_recomputing(
                partial(run_on_master, program), leaves, trained, given
            )
        return None, None, None, *map(found.get, trained)


def _gradients_by_recomputing(
    run: Callable[[dict[int, Leaf]], Tensors],
    leaves: dict[int, Leaf],
    trained: list[int],
    gradients: Tensors,
) -> Tensors:
    """Returns the gradients of the `trained` leaves by another forward pass, and autograd."""
    if not gradients:
        return {}
    with torch.enable_grad():
        # Views, so that a leaf that is computed from another does not pass its gradient on.
        views = {v: x._replace(tensor=x.tensor.view_as(x.tensor)) for v, x in leaves.items()}
        outputs = run(views)
    found = torch.autograd.grad(
        [outputs[value] for value in gradients],
        [views[value].tensor for value in trained],
        list(gradients.values()),
        create_graph=torch.is_grad_enabled(),
        allow_unused=True,
    )
    return dict(zip(trained, found, strict=True))


class RemoteSegment:
    """A run on the workers, as autograd sees it.

    It lives as long as autograd's graph does, and frees its tensors when that graph would.
    """

    def __init__(
        self,
        passes: Passes | BandPasses,
        leaves: dict[int, Leaf],
        guards: dict[int, list[Guard]],
        in_smaller_tiles: Callable[[dict[int, Leaf]], Tensors],
    ) -> None:
        """`in_smaller_tiles` computes the run by a new plan, if backward runs out of memory."""
        self.report, self.program = passes.report, passes.program
        self._leaves, self._guards, self._in_smaller_tiles = leaves, guards, in_smaller_tiles
        self._trained = [value for value in leaves if self.program.graph[value].grad]
        self._passes: Passes | BandPasses | None = passes
        # The values whose part of the graph a backward pass has freed.
        self._freed: set[int] = set()

    def run(self, strides: dict[int, Shape], devices: dict[int, torch.device]) -> Tensors:
        """Returns the run's outputs, with a `grad_fn` that leads to `backward`."""
        edges = [self._leaves[value].tensor for value in self._trained]
        return dict(
            zip(self.program.outputs, _OnWorkers.apply(self, strides, devices, *edges), strict=True)
        )

    def forward(
        self, strides: dict[int, Shape], devices: dict[int, torch.device]
    ) -> list[torch.Tensor]:
        """Has the workers compute the outputs, and puts each on its device."""
        assert self._passes
        inputs = {value: self._leaves[value].tensor.detach() for value in self.program.inputs}
        outputs = self._passes.forward(inputs, strides, None, devices)
        return [outputs[value] for value in self.program.outputs]

    def backward(self, gradients: Tensors) -> list[torch.Tensor | None]:
        """Returns the gradient of each leaf that needs one, given those of the outputs."""
        with torch_compat.unobserved(), hidden_from_hooks(), self.report._timing():
            return self._backward(gradients)

    def _backward(self, gradients: Tensors) -> list[torch.Tensor | None]:
        if not gradients:
            return [None] * len(self._trained)
        graph = self.program.graph
        reached = ancestors(graph, gradients, by_gradient=True).difference(self._trained)
        self._check(reached)
        assert self._passes
        if torch.is_grad_enabled():
            self.report.on_master["backward"] = "create_graph=True asks for a second derivative"
            found = _gradients_by_recomputing(
                partial(run_on_master, self.program), self._leaves, self._trained, gradients
            )
        else:
            try:
                found = self._passes.backward(gradients)
                found = {v: g.to(self._leaves[v].tensor.device) for v, g in found.items()}
            except TileTooLarge:
                found = _gradients_by_recomputing(
                    self._in_smaller_tiles, self._leaves, self._trained, gradients
                )
        if not torch_compat.graph_is_retained():
            self._freed |= reached
            ends = (value for value in self.program.outputs if graph[value].grad)
            if all(ancestors(graph, [end], by_gradient=True) & self._freed for end in ends):
                self._passes, self._leaves, self._guards = None, {}, {}
                del self._in_smaller_tiles
        return [found.get(value) for value in self._trained]

    def _check(self, reached: set[int]) -> None:
        """Raises the two errors that plain PyTorch would, with the same type and first words."""
        if reached & self._freed:
            raise RuntimeError(
                "Trying to backward through the graph a second time, after its saved tensors were "
                "freed. Specify retain_graph=True in the first backward pass."
            )
        for tensor, version in (
            guard for value in reached for guard in self._guards.get(value, ())
        ):
            if torch_compat.version(tensor) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an "
                    f"inplace operation: a tensor of shape {list(tensor.shape)} is at version "
                    f"{torch_compat.version(tensor)}; expected version {version} instead."
                )


class _OnWorkers(torch.autograd.Function):
    """The one node in autograd's graph that stands for a whole run."""

    @staticmethod
    def forward(ctx: Any, segment: RemoteSegment, strides: Any, devices: Any, *edges: Any) -> Any:
        ctx.segment, program = segment, segment.program
        ctx.set_materialize_grads(False)
        outputs = segment.forward(strides, devices)
        pairs = zip(program.outputs, outputs, strict=True)
        ctx.mark_non_differentiable(*(x for value, x in pairs if not program.graph[value].grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch_compat.active_transform() or any(map(torch_compat.is_batched, gradients)):
            raise Error(
                "Batched gradients (is_grads_batched, vectorize=True or vmap) cannot go through "
                "the workers. Compute them one at a time, or call the model itself for this."
            )
        pairs = zip(ctx.segment.program.outputs, gradients, strict=True)
        found = guarded(ctx.segment.backward, {value: g for value, g in pairs if g is not None})
        return None, None, None, *found
