"""A tensor whose value has not been computed yet. Once it is, the object becomes a real tensor."""

import copy
import operator
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

from add_package import torch_compat
from add_package.errors import Error
from add_package.tiling.capture import NoRule
from add_package.tiling.graph import Node, Shape

if TYPE_CHECKING:
    from add_package.recording.recorder import Recorder

_PROPERTIES = """shape ndim dtype device layout requires_grad is_leaf itemsize nbytes
    is_cpu is_cuda is_mps is_meta is_nested is_sparse is_quantized is_mkldnn"""
_QUERIES = """size dim ndimension numel nelement stride element_size get_device is_contiguous
    is_floating_point is_complex __len__"""
# These functions can be answered without the value.
METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _QUERIES.split()),
    *(torch.numel, torch.is_floating_point, torch.is_complex, torch.result_type),
}
_FILLS = "empty", "zeros", "ones", "full"
# These make a new tensor with the dtype and device of another, and do not read its value.
FACTORIES = {
    *(getattr(torch.Tensor, f"new_{name}") for name in (*_FILLS, "tensor")),
    *(getattr(torch, f"{name}_like") for name in (*_FILLS, "rand", "randn")),
}
# These give their first argument the dtype, device or shape of the second, and do not read that.
CONVERSIONS = {
    getattr(torch.Tensor, name) for name in ("to", "type_as", "expand_as", "view_as", "reshape_as")
}


@dataclass
class Promise:
    """The value of a pending graph that a deferred tensor stands for."""

    graph: list[Node]
    value: int
    # Flushing it computes the graph, and so settles the tensor.
    recorder: "Recorder"
    # The computed value, if the tensor could not become it and goes on standing in for it.
    real: torch.Tensor | None = None


# Promises are kept by the tensor's id, because subclasses copy `__dict__` from tensor to tensor.
_promises: dict[int, tuple[Promise, weakref.ref[torch.Tensor]]] = {}
# Its `subclass_results` is a dict while a subclass's `__torch_function__` runs for the recorder.
thread_state = threading.local()


class Unrecordable(NoRule):
    """A subclass has handed a deferred tensor to compiled code, such as its own constructor."""


class Deferred(torch.Tensor):
    """A tensor with a shape, a dtype and a device, but no memory. Using its value computes it."""

    # The class that it has once it is computed.
    real_class: type[torch.Tensor] = torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in METADATA and is_pending(args[0] if args else None):
            with torch_compat.without_subclasses():
                return func(*args, **(kwargs or {}))
        args, kwargs = settled((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Computes the operands of compiled code. A gradient through that raises an error."""
        if getattr(thread_state, "subclass_results", None) is not None:
            raise Unrecordable
        args, kwargs = torch_compat.map_tensors(
            lambda x: _value_of(x).detach(), (args, kwargs or {}), Deferred
        )
        return func(*args, **kwargs)


@cache
def _deferred_class(real_class: type[torch.Tensor]) -> type[Deferred]:
    """Returns a deferred class whose tensors have a subclass's methods and pass for instances."""
    if real_class is torch.Tensor:
        return Deferred
    members = {
        "real_class": real_class,
        "__new__": lambda cls, *args, **kwargs: real_class(*args, **kwargs),
    }
    return type(real_class)(real_class.__name__, (Deferred, real_class), members)  # type: ignore[misc]


def real_class(kind: type) -> type:
    """Returns the class that a tensor of the class `kind` has once it is computed."""
    return kind.real_class if issubclass(kind, Deferred) else kind


class _RejectGradient(torch.autograd.Function):
    """Makes a deferred tensor require a gradient, which must never arrive here."""

    @staticmethod
    def forward(ctx: Any, grad_source: torch.Tensor, make: Callable[[], Deferred]) -> Deferred:
        return make()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise Error(
            "The model passed a tensor to compiled code, such as a C++ extension, before the "
            "workers had computed it, so its gradient cannot flow back. Wrap that call in an "
            "autograd.Function, or distribute the parts of the model before and after it."
        )


with torch.inference_mode(False):
    _GRAD_SOURCE = torch.zeros((), device="cpu", requires_grad=True)


def defer(node: Node, strides: Shape, device: torch.device, kind: type = torch.Tensor) -> Deferred:
    """Returns a deferred tensor for a node, which the caller must then `bind`."""

    def make() -> Deferred:
        return torch_compat.tensor_without_memory(
            _deferred_class(kind), node.shape, strides, dtype=node.dtype, device=device
        )

    return _RejectGradient.apply(_GRAD_SOURCE, make) if node.grad else make()


def bind(deferred: Deferred, graph: list[Node], value: int, recorder: "Recorder") -> None:
    """Gives a deferred tensor its promise, for as long as the tensor lives."""
    promise = Promise(graph, value, recorder)
    # A callback in Python would swallow a Ctrl-C that came while it ran.
    _promises[id(deferred)] = promise, weakref.ref(deferred, partial(_promises.pop, id(deferred)))


def promise_of(deferred: torch.Tensor) -> Promise:
    return _promises[id(deferred)][0]


def is_pending(tensor: object) -> bool:
    """Returns whether this is a deferred tensor whose value has yet to be computed."""
    found = _promises.get(id(tensor))
    return found is not None and found[0].real is None


def without_value(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an uninitialised tensor for a pending one, for an op that does not read it."""
    if type(tensor) is not Deferred or not is_pending(tensor):
        return tensor
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def settle(deferred: Deferred, real: torch.Tensor) -> torch.Tensor:
    """Gives a deferred tensor its value, and returns the tensor to use in place of `real`.

    The two objects trade places, so whoever kept the deferred one, in whatever container, holds an
    ordinary tensor. PyTorch allows that only while its own code holds neither.
    """
    kind = deferred.real_class
    if torch_compat.is_held_by_torch(deferred) or torch_compat.is_held_by_torch(real):
        if kind is not torch.Tensor:
            real = real.as_subclass(kind)
            real.__dict__ = vars(deferred)
        promise = promise_of(deferred)
        promise.real, promise.graph = real, []
        return real
    # In this order, another thread sees either a deferred tensor or a whole real one.
    torch_compat.swap_contents(deferred, real)
    deferred.__class__ = kind  # type: ignore[assignment]
    del _promises[id(deferred)]
    return deferred


def _value_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the real tensor for a deferred one, and has it computed first if need be."""
    promise, _ = _promises.get(id(tensor), (None, None))
    if promise and promise.real is None:
        promise.recorder.flush()
    if not isinstance(tensor, Deferred):
        return tensor
    promise = promise_of(tensor)
    if promise.real is None and promise.graph[promise.value].is_leaf:
        raise Error(
            f"The op above must run on the master, and infer_into keeps its operand, of the shape "
            f"{tuple(tensor.shape)}, out of the master's memory. Move that op out of the model."
        )
    if promise.real is None:
        raise Error("This tensor has no value: the distributed call that was to compute it failed.")
    return promise.real


def settled(tree: Any, only: set[int] | None = None) -> Any:
    """Returns nested arguments with their deferred tensors (or those of these ids) computed."""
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
