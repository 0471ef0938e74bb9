"""A tensor whose value has not been computed yet. Once it is, the object becomes a plain tensor."""

import copy
import operator
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from add_package.errors import Error
from add_package.master.internals import forbid_raw_access, is_held_by_torch, swap_contents
from add_package.tiling.graph import Node, Shape

_PROPERTIES = """shape ndim dtype device layout requires_grad is_leaf itemsize nbytes
    is_cpu is_cuda is_mps is_meta is_nested is_sparse is_quantized is_mkldnn"""
_QUERIES = """size dim ndimension numel nelement stride element_size get_device is_contiguous
    is_floating_point is_complex __len__"""
# What can be answered without the value.
METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _QUERIES.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex, torch.result_type),
}
# What makes a new tensor after the pattern of another.
FACTORIES = {
    *(
        getattr(torch.Tensor, f"new_{name}")
        for name in ("empty", "zeros", "ones", "full", "tensor")
    ),
    *(
        getattr(torch, f"{name}_like")
        for name in ("empty", "zeros", "ones", "full", "rand", "randn")
    ),
}


class Deferred(torch.Tensor):
    # Its place in the pending graph.
    _graph: list[Node]
    _value: int
    # Computes that graph, and so settles this tensor.
    _compute: Callable[[], None]
    # Where it could not become its value, it stands for it.
    _real: torch.Tensor | None = None

    def bind(self, graph: list[Node], value: int, compute: Callable[[], None]) -> None:
        self._graph, self._value, self._compute = graph, value, compute

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA and is_pending(args[0] if args else None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = settled((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only from compiled code. If that wants a gradient, `_Tripwire` objects."""
        args, kwargs = tree_map_only(
            Deferred, lambda x: _value_of(x).detach(), (args, kwargs or {})
        )
        return func(*args, **kwargs)


class _Tripwire(torch.autograd.Function):
    """Makes a deferred tensor require a gradient, which must never arrive here."""

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, make: Callable[[], Deferred]) -> Deferred:
        return make()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise Error(
            "The model passed a tensor to compiled code, such as a C++ extension, before the "
            "workers had computed it, so its gradient cannot flow back. Wrap that call in an "
            "autograd.Function, or distribute the parts of the model before and after it."
        )


with torch.inference_mode(False):
    _ANCHOR = torch.zeros((), device="cpu", requires_grad=True)


def defer(node: Node, strides: Shape, device: torch.device) -> Deferred:
    def make() -> Deferred:
        deferred = torch.Tensor._make_wrapper_subclass(
            Deferred, node.shape, strides, dtype=node.dtype, device=device
        )
        forbid_raw_access(deferred)
        return deferred

    return _Tripwire.apply(_ANCHOR, make) if node.grad else make()


def is_pending(tensor: object) -> bool:
    return type(tensor) is Deferred and "_real" not in vars(tensor)


def settle(deferred: Deferred, real: torch.Tensor) -> torch.Tensor:
    """Returns the tensor that now has the value. `real` must not be used again.

    The two objects trade places, so whoever kept the deferred one, in whatever container, holds an
    ordinary tensor. PyTorch allows that only while its own code holds neither.
    """
    if any(is_held_by_torch(x) or weakref.getweakrefcount(x) for x in (deferred, real)):
        deferred._real, deferred._graph = real, []
        return real
    # In this order, another thread sees either a deferred tensor or a whole plain one.
    swap_contents(deferred, real)
    deferred.__class__ = torch.Tensor  # type: ignore[assignment]
    del deferred._graph, deferred._value, deferred._compute
    return deferred


def _value_of(tensor: torch.Tensor) -> torch.Tensor:
    attributes = dict(vars(tensor))
    if "_compute" in attributes and "_real" not in attributes:
        attributes["_compute"]()
    if not isinstance(tensor, Deferred):
        return tensor
    if tensor._real is None and tensor._graph[tensor._value].is_leaf:
        raise Error(
            f"The op above must run on the master, and infer_into keeps its operand, of the shape "
            f"{tuple(tensor.shape)}, out of the master's memory. Move that op out of the model."
        )
    if tensor._real is None:
        raise Error("This tensor has no value: the distributed call that was to compute it failed.")
    return tensor._real


def settled(tree: Any, only: set[int] | None = None) -> Any:
    """The same nested arguments, with the deferred tensors (or those of these ids) computed."""
    if isinstance(tree, Deferred):
        return _value_of(tree) if only is None or id(tree) in only else tree
    if type(tree) is slice:
        return slice(*settled((tree.start, tree.stop, tree.step), only))
    if not isinstance(tree, list | tuple | dict):
        return tree
    items = list(tree.values() if isinstance(tree, dict) else tree)
    new = [settled(item, only) for item in items]
    if all(map(operator.is_, items, new)):
        return tree
    if isinstance(tree, dict):
        tree = copy.copy(tree)
        tree.update(zip(list(tree), new, strict=True))
        return tree
    return getattr(type(tree), "_make", type(tree))(new)
