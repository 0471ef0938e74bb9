"""Lets the commonest pointwise ops overwrite an operand that nothing else needs.

That spares each of them a new tensor, and keeps a tile in the cache.
"""

import weakref
from dataclasses import dataclass

import torch

from add_package.tiling.graph import Node
from add_package.tiling.inference_kernels import Shortcuts
from add_package.tiling.program import Program
from add_package.tiling.regions import Part, Region
from add_package.tiling.rules.torch_calls import arguments_of

_NAMES = ("relu", "leaky_relu", "silu", "hardswish", "add", "mul")
# The ops whose result never shares memory with another value. Some pointwise ops return their
# operand, and so does a BatchNorm that was folded into the convolution before it.
_ALWAYS_NEW = ("conv", "linear", "normalize")


@dataclass(frozen=True)
class _InPlace:
    """The kernel of an op that overwrites one of its operands."""

    name: str
    operand: int

    def __call__(self, node: Node, parts: list[Part], out: Region) -> torch.Tensor:
        args, kwargs = arguments_of(node.attrs[0], [part.tensor for part in parts])
        op = getattr(torch.ops.aten, f"{self.name}_")
        return op(*(reversed(args) if self.operand else args), **kwargs)


_found: weakref.WeakKeyDictionary[Program, dict[int, _InPlace]] = weakref.WeakKeyDictionary()
_found_for_training: weakref.WeakKeyDictionary[Program, Shortcuts] = weakref.WeakKeyDictionary()


def in_place_kernels(program: Program) -> Shortcuts:
    """Returns the kernels for a program without a backward pass."""
    return Shortcuts(_overwriting(program))


def _overwriting(program: Program) -> dict[int, _InPlace]:
    """Returns a kernel for each such op that is the only reader of a value that this program makes.

    Inputs are never overwritten, since other tiles may read them too.
    """
    if program not in _found:
        graph, new, kernels = program.graph, set[int](), dict[int, _InPlace]()
        for value, node in enumerate(graph):
            free = [
                place
                for place, arg in enumerate(node.args)
                if arg in new and arg in program.only_readers
            ]
            if name := _name(node):
                forms = {(graph[arg].shape, graph[arg].dtype) for arg in node.args}
                if free and forms == {(node.shape, node.dtype)}:
                    kernels[value] = _InPlace(name, free[0])
            if name or node.op in _ALWAYS_NEW or (node.op == "batch_norm" and 0 in free):
                new.add(value)
        _found[program] = kernels
    return _found[program]


def in_place_training_kernels(program: Program) -> Shortcuts:
    """Returns the in-place kernels that autograd allows.

    They overwrite the result of a sum or of a normalisation, which autograd does not save. A value
    from an earlier stage is a leaf, and is never overwritten.
    """
    if program not in _found_for_training:
        graph, stage_of = program.graph, {v: i for i, own in enumerate(program.stages) for v in own}

        def is_allowed(value: int, kernel: _InPlace) -> bool:
            arg = graph[value].args[kernel.operand]
            is_unsaved = graph[arg].op == "normalize" or _name(graph[arg]) == "add"
            is_here = stage_of[arg] == stage_of[value] and graph[arg].grad == graph[value].grad
            return kernel.name in ("relu", "add") and is_unsaved and is_here

        kernels = _overwriting(program).items()
        _found_for_training[program] = {v: k for v, k in kernels if is_allowed(v, k)}
    return _found_for_training[program]


def _name(node: Node) -> str | None:
    """Returns the name of an op that can work in place, on any of its operands."""
    if node.op != "pointwise":
        return None
    function, args, kwargs = node.attrs[0]
    name = function.partition(".")[2].strip("_")
    is_simple = all(key == "negative_slope" for key, _ in kwargs) and len(args) <= 2
    # A second argument of the others is `inplace`.
    is_simple &= len(args) == 1 or name in ("leaky_relu", "add", "mul")
    return name if name in _NAMES and is_simple and args and isinstance(args[0], tuple) else None
