"""Runs a program: one tile of it on a worker, or all of it at once on the master."""

import math
from collections import Counter

import torch

from add_package.errors import Error
from add_package.tiling.crops import crops
from add_package.tiling.graph import Node
from add_package.tiling.in_place import in_place_kernels, in_place_training_kernels
from add_package.tiling.inference_kernels import Kernel, Shortcuts
from add_package.tiling.program import Program, Tile
from add_package.tiling.regions import Part, Region, sizes, volume, whole
from add_package.tiling.rule import RULES, Reduction
from add_package.tiling.training_kernels import training_kernels

Tensors = dict[int, torch.Tensor]


def _compute(node: Node, parts: list[Part], out: Region, shortcut: Kernel | None = None) -> Part:
    """Computes a region of one node, and checks the shape and dtype that its rule made."""
    tensor = (shortcut or RULES[node.op].run)(node, parts, out)
    if tensor.shape != sizes(out) or tensor.dtype != node.dtype:
        raise Error(
            f"The rule for {node.op} {node.attrs} made {tuple(tensor.shape)} of {tensor.dtype}, "
            f"not {sizes(out)} of {node.dtype}. Please report this; split='none' avoids it."
        )
    return Part(
        tensor if node.grad or not tensor.requires_grad else tensor.detach(), out, node.shape
    )


def run_whole(program: Program, leaves: Tensors) -> Tensors:
    """Computes a program uncut. Ordinary autograd connects its outputs to `leaves`."""
    graph = program.graph
    parts = {value: Part.of(tensor) for value, tensor in leaves.items()}
    uses = Counter([*program.outputs, *(arg for node in graph for arg in node.args)])
    is_trained = any(node.grad for node in graph)
    kernels = (in_place_training_kernels if is_trained else in_place_kernels)(program)
    for value, node in enumerate(graph):
        if not node.is_leaf:
            with torch.set_grad_enabled(node.grad):
                operands = [parts[arg] for arg in node.args]
                parts[value] = _compute(node, operands, whole(node.shape), kernels.get(value))
                del operands
            _release(node, uses, parts)
    return {value: parts[value].tensor for value in program.outputs}


def _release(node: Node, uses: Counter[int], parts: dict[int, Part]) -> None:
    """Drops the operands of `node` that no later node reads."""
    for arg in node.args:
        uses[arg] -= 1
        if not uses[arg]:
            del parts[arg]


def combine(program: Program, barrier: int, partials: dict[Tile, torch.Tensor]) -> torch.Tensor:
    """Returns a barrier's total. The tiles' order is fixed, so that rounding is too."""
    node, tiles = program.graph[barrier], sorted(partials)
    rule, elements = RULES[node.op], math.prod(program.divided_shape(barrier))
    assert isinstance(rule, Reduction)
    stacked = torch.stack([partials[tile] for tile in tiles])
    shares = [volume(program.owned(tile)[barrier]) / elements for tile in tiles]
    weights = torch.tensor(shares, dtype=torch.float64, device="cpu")
    # On the CPU, because some GPUs lack float64.
    total = rule.combine(node, stacked.cpu(), weights.view(-1, *[1] * len(node.shape)))
    return total.to(stacked.device)


def uncombine(
    program: Program, barrier: int, partials: dict[Tile, torch.Tensor], gradient: torch.Tensor
) -> dict[Tile, torch.Tensor]:
    """Returns the gradient of each tile's partial, given that of the barrier's total."""
    leaves = {tile: partial.detach().requires_grad_() for tile, partial in partials.items()}
    with torch.enable_grad():
        total = combine(program, barrier, leaves)
    gradients = torch.autograd.grad(total, list(leaves.values()), gradient)
    return dict(zip(leaves, gradients, strict=True))


def add_gradients(sums: Tensors, gradients: Tensors, filters: set[int]) -> None:
    """Adds a tile's weight gradients to `sums`, which are at least float32."""
    for value, gradient in gradients.items():
        if value in sums:
            sums[value].add_(gradient)
        else:
            # Autograd may hand out one tensor as several gradients, but never a filter's.
            dtype = torch.promote_types(gradient.dtype, torch.float32)
            sums[value] = gradient.to(dtype, copy=value not in filters)


class TileRun:
    """One tile on its way through the stages: each forward, then each backward in reverse.

    Each stage has an autograd graph of its own. A value that crosses to a later stage enters it
    as a leaf, whose gradient waits here until the backward pass reaches the stage that made it.
    """

    def __init__(
        self,
        program: Program,
        tile: Tile,
        grad: bool,
        shortcuts: Shortcuts | None = None,
    ) -> None:
        """Without `grad`, nothing is kept for a backward pass, and `shortcuts` may be taken."""
        self._shortcuts = (
            training_kernels(program) | in_place_training_kernels(program)
            if grad
            else in_place_kernels(program) | (shortcuts or {})
        )
        self._program, self._layout, self._grad = program, program.layout(tile), grad
        self._uses = Counter(arg for v in self._layout.reads for arg in program.graph[v].args)
        self._parts: dict[int, Part] = {}
        # The regions of each value that are read, and its crops to those in this stage.
        self._regions_read: dict[int, dict[Region, None]] = {}
        self._crops: dict[int, dict[Region, Part]] = {}
        for value, regions in self._layout.reads.items() if grad else ():
            for arg, region in zip(program.graph[value].args, regions, strict=True):
                self._regions_read.setdefault(arg, {})[region] = None
        self._leaves: Tensors = {}
        # These keep their autograd graphs: what went to the master, and what a later stage reads.
        self._results: Tensors = {}
        self._crossing: Tensors = {}
        self._waiting_gradients: Tensors = {}

    def forward(self, stage: int, given: Tensors, weights: dict[int, Part]) -> Tensors:
        """Takes the inputs or the latest totals, and returns this stage's outputs and partials."""
        program, layout = self._program, self._layout
        for value in program.stage_weights[stage]:
            if value in self._uses:
                self._parts[value], self._leaves[value] = weights[value], weights[value].tensor
        for value, tensor in given.items():
            if value in self._uses:
                self._enter(value, Part(tensor, layout.held[value], program.graph[value].shape))
        results = {}
        values = [value for value in program.stages[stage] if value in layout.reads]
        for value in values:
            with torch.set_grad_enabled(self._grad and program.graph[value].grad):
                if (result := self._run_node(value)) is not None:
                    results[value] = result
        self._crops.clear()
        if self._grad:
            self._results.update(
                {v: tensor for v, tensor in results.items() if tensor.requires_grad}
            )
            for value in values:
                if value in self._parts and self._parts[value].tensor.requires_grad:
                    self._crossing[value] = self._parts[value].tensor
                    self._enter(value, self._parts[value])
        return {value: tensor.detach() for value, tensor in results.items()}

    def _enter(self, value: int, part: Part) -> None:
        """Makes a value a leaf of the next stage's autograd graph."""
        leaf = part.tensor.detach().requires_grad_(self._grad and self._program.graph[value].grad)
        self._parts[value] = part._replace(tensor=leaf)
        if leaf.requires_grad:
            self._leaves[value] = leaf

    def _run_node(self, value: int) -> torch.Tensor | None:
        """Computes one node, and returns what the master gets of it."""
        node, layout = self._program.graph[value], self._layout
        reads = zip(node.args, layout.reads[value], strict=True)
        parts = [self._crop(arg, region) for arg, region in reads]
        _release(node, self._uses, self._parts)
        for arg in node.args:
            if arg not in self._parts:
                self._crops.pop(arg, None)
        rule = RULES[node.op]
        if isinstance(rule, Reduction) and value in self._program.barriers:
            return rule.partial(node, parts)
        part = _compute(node, parts, layout.held[value], self._shortcuts.get(value))
        if value in self._uses:
            self._parts[value] = part
        return part.window(layout.owned[value]) if value in layout.owned else None

    def _crop(self, value: int, region: Region) -> Part:
        part, regions = self._parts[value], self._regions_read.get(value, ())
        if len(regions) < 2 or not (part.tensor.requires_grad and torch.is_grad_enabled()):
            return part.crop(region)
        if value not in self._crops:
            self._crops[value] = crops(part, list(regions))
        return self._crops[value][region]

    def backward(self, stage: int, gradients: Tensors) -> Tensors:
        """Runs one stage backward, given the gradients of its outputs and partials.

        Returns this tile's share in the gradients of the inputs, totals and weights that it read.
        """
        program = self._program
        ends, seeds = [], []
        for value in program.stages[stage]:
            for made, received in (
                (self._results, gradients),
                (self._crossing, self._waiting_gradients),
            ):
                tensor, gradient = made.pop(value, None), received.get(value)
                if tensor is not None and gradient is not None:
                    ends.append(tensor)
                    seeds.append(gradient)
            self._waiting_gradients.pop(value, None)
            self._leaves.pop(value, None)
        read = {arg for value in program.stages[stage] for arg in program.graph[value].args}
        leaves = {v: leaf for v, leaf in self._leaves.items() if v in read and leaf.requires_grad}
        if not ends or not leaves:
            return {}
        found = torch.autograd.grad(ends, list(leaves.values()), seeds, allow_unused=True)
        shares = {}
        for value, gradient in zip(leaves, found, strict=True):
            if gradient is None:
                continue
            if value not in self._crossing:
                shares[value] = gradient
            elif value in self._waiting_gradients:
                self._waiting_gradients[value] = self._waiting_gradients[value] + gradient
            else:
                self._waiting_gradients[value] = gradient
        return shares
