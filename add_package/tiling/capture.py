"""Turns one PyTorch call into graph nodes.

PyTorch itself, run on tensors without data, says whether the call is valid, and gives the shape,
dtype, strides and aliasing of its results. A capture function adds only the nodes that compute
them. The outcome is a `Template`, cached by the call's signature.
"""

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F

from add_package import torch_compat
from add_package.tiling.graph import INPUT, Node, Shape
from add_package.torch_compat import memory

Capture = Callable[..., "Operand | Sequence[Operand]"]
CAPTURES: dict[Callable[..., Any], Capture] = {}
# The functions that captures were registered for, as "torch.relu", "Tensor.relu" or "F.relu".
FUNCTIONS: dict[str, Callable[..., Any]] = {}
NAMESPACES = {"torch": torch, "Tensor": torch.Tensor, "F": F, "linalg": torch.linalg}

# For a channels-last operand, these get other strides without data than with it in some versions
# of torch. They are tried on ones.
_STRIDES_MISPREDICTED = re.compile("log_sigmoid|max_unpool|channel_shuffle|roll|pad|group_norm")
# For these, fake tensors give a dimension of size 1 another stride than real and meta tensors do.
# That of a batch of one decides whether the layers after it are channels-last.
_RESHAPES, _META = re.compile("view|reshape|unflatten|view_as|reshape_as"), torch.device("meta")
# A real trial of more elements would cost more than the layout of a result is worth.
_LARGEST_TRIED = 1 << 24

_C = TypeVar("_C", bound=Capture)


class NoRule(Exception):
    """This call must run on the master. The message says why."""


class Invalid(NoRule):
    """Plain PyTorch probably rejects this call."""


def captures(names: str, within: str = "torch Tensor F") -> Callable[[_C], _C]:
    """Registers `capture(call, <the op's parameters>)` for every function of these names."""

    def register(capture: _C) -> _C:
        for namespace in within.split():
            for name in names.split():
                function = getattr(NAMESPACES[namespace], name, None)
                if inspect.isgetsetdescriptor(function):
                    function = function.__get__
                if callable(function):
                    CAPTURES[function] = capture
                    FUNCTIONS[f"{namespace}.{name}"] = function
        return capture

    return register


@dataclass(frozen=True)
class Operand:
    """Stands for a tensor in a call's arguments."""

    # Its place among the call's nodes, of which the tensor arguments are the first.
    index: int
    shape: Shape
    dtype: torch.dtype
    grad: bool
    strides: Shape = ()
    device: torch.device | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def empty(self) -> torch.Tensor:
        """Returns an uninitialised tensor with this shape, dtype, layout and device."""
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def ones(self) -> torch.Tensor:
        """Returns such a tensor filled with ones, even if its strides overlap."""
        tensor = self.empty()
        tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1]).fill_(1)
        return tensor


class TemplateOutput(NamedTuple):
    """One result of a call: its node, and the layout that plain PyTorch gives it."""

    node: int
    strides: Shape
    # Whether plain PyTorch returns a view of the first tensor argument.
    is_view: bool


class RunningStats(NamedTuple):
    """Buffers to update once the node `moments` has been computed."""

    moments: int
    mean: int
    var: int
    momentum: float
    # For each group of samples, the number of elements behind each statistic.
    counts: tuple[int, ...]


@dataclass
class Template:
    """The nodes and results of one call, which every call with its signature can reuse."""

    # The call's tensor arguments, then what is drawn at random or computed from them.
    nodes: list[Node]
    # By node: what draws its value from PyTorch's generator, anew for each call.
    draws: dict[int, Callable[[], torch.Tensor]] = field(default_factory=dict)
    outputs: list[TemplateOutput] = field(default_factory=list)
    # The type of the result, when it is several tensors.
    container: Callable[[list[torch.Tensor]], Any] | None = None
    # The result is the first argument itself: changed, or (if `outputs` is empty) as it was.
    returns_self: bool = False
    running_stats: RunningStats | None = None
    # By tensor argument: the positions that it may hold as an index. Each call must be checked.
    index_bounds: dict[int, range] = field(default_factory=dict)
    # False if, in training, plain PyTorch would draw other random numbers for this call.
    draws_as_plain: bool = True


class Signature(NamedTuple):
    """All that decides what a call does, its tensors' values apart."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Operand]
    grad_enabled: bool
    autocast: torch.dtype | None
    # Samples per BatchNorm group, or None for the whole batch.
    norm_group: int | None

    def call_with(self, tensors: Sequence[Any]) -> Any:
        """Makes the call, with these tensors in place of its operands."""
        return self.function(*substitute(self.args, tensors), **substitute(self.kwargs, tensors))


def substitute(value: Any, replacements: Sequence[Any]) -> Any:
    """Replaces each `Operand` in nested arguments by the item at its index."""
    if isinstance(value, Operand):
        return replacements[value.index]
    if isinstance(value, dict):
        return {name: substitute(item, replacements) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(substitute(item, replacements) for item in value)
    return value


class _Trial(NamedTuple):
    """What the call did to tensors without data: its result, and whether it changed the first."""

    result: Any
    first: torch.Tensor
    changed_first: bool


class Call:
    """One PyTorch call while it is captured. A capture function adds its nodes through this."""

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        leaves = [Node(INPUT, (), (), x.shape, x.dtype, x.grad) for x in signature.operands]
        self.template = Template(leaves)

    @property
    def results(self) -> list[torch.Tensor]:
        """Returns plain PyTorch's results, without their data."""
        result = self._trial.result
        results = list(result) if isinstance(result, list | tuple) else [result]
        if not all(isinstance(item, torch.Tensor) for item in results):
            raise NoRule("it does not return tensors")
        if any(item.numel() == 0 or item.is_complex() for item in results):
            raise NoRule("its result is empty or complex")
        return results

    @property
    def result(self) -> torch.Tensor:
        return self.results[0]

    def add(
        self,
        op: str,
        operands: Sequence[Operand | None],
        *attrs: Any,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        differentiable: bool = True,
    ) -> Operand:
        """Adds a node, by default with the shape and dtype of the call's result."""
        present = [operand for operand in operands if operand is not None]
        shape = tuple(self.result.shape if shape is None else shape)
        dtype = dtype or self.result.dtype
        grad = differentiable and self.signature.grad_enabled and dtype.is_floating_point
        grad = grad and any(operand.grad for operand in present)
        nodes = self.template.nodes
        nodes.append(Node(op, tuple(x.index for x in present), _plain(attrs), shape, dtype, grad))
        return Operand(len(nodes) - 1, shape, dtype, grad)

    def cast(self, x: Operand, dtype: torch.dtype) -> Operand:
        """Returns `x` in that dtype, and adds a node only if it has another."""
        return x if x.dtype == dtype else self.add("cast", [x], shape=x.shape, dtype=dtype)

    def of_one_dtype(self, *operands: Operand | None) -> list[Operand]:
        """Casts operands to the result's dtype. They must agree, unless autocast converts them."""
        present = [operand for operand in operands if operand is not None]
        dtypes = {operand.dtype for operand in present}
        if not all(dtype.is_floating_point for dtype in dtypes):
            raise Invalid("its operands are not floating-point")
        if len(dtypes) > 1 and (self.signature.autocast is None or torch.float64 in dtypes):
            raise Invalid("its operands differ in dtype")
        return [self.cast(operand, self.result.dtype) for operand in present]

    def random(
        self, draw: Callable[[], torch.Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> Operand:
        """Adds an input that the master makes with `draw` on each call."""
        operand = self.add(INPUT, [], shape=shape, dtype=dtype)
        self.template.draws[operand.index] = draw
        return operand

    def uniform(self, shape: Sequence[int]) -> Operand:
        """Adds an input that the master draws with `torch.rand` on each call."""
        dtype = self.result.dtype
        return self.random(
            partial(torch.rand, shape, dtype=dtype, device=self._device), shape, dtype
        )

    def assume(self, result: torch.Tensor, first: torch.Tensor) -> None:
        """Takes a known result in place of a trial. It is `first` itself for an op in place."""
        self._trial = _Trial(result, first, changed_first=result is first)

    def build(self) -> Template:
        """Runs the capture function, and returns the call's template."""
        signature, template = self.signature, self.template
        capture = CAPTURES[signature.function]
        operands = self._autocast_operands()
        args, kwargs = substitute(signature.args, operands), substitute(signature.kwargs, operands)
        try:
            inspect.signature(capture).bind(self, *args, **kwargs)
        except TypeError:
            raise NoRule("there is no rule for these arguments") from None
        made = capture(self, *args, **kwargs)

        results, trial = self.results, self._trial
        template.returns_self = trial.result is trial.first
        if template.returns_self and not trial.changed_first:
            leaves = template.nodes[: len(signature.operands)]
            return Template(leaves, returns_self=True, draws_as_plain=template.draws_as_plain)
        if not isinstance(trial.result, torch.Tensor):
            template.container = type(trial.result)
        is_doubtful = _STRIDES_MISPREDICTED.match(signature.function.__name__)
        if (is_doubtful and not trial.first.is_contiguous()) or self._keeps_an_odd_stride():
            results = [signature.call_with([operand.ones() for operand in signature.operands])]
        for x, result in zip([made] if isinstance(made, Operand) else made, results, strict=True):
            is_view = not template.returns_self and memory(result) == memory(trial.first)
            strides = result.stride()
            if is_view and _RESHAPES.fullmatch(signature.function.__name__):
                first = signature.operands[0]
                strides = replace(first, device=_META).empty().view(result.shape).stride()
            template.outputs.append(TemplateOutput(x.index, strides, is_view))
        return template

    def _keeps_an_odd_stride(self) -> bool:
        """Says whether the result may inherit the short batch stride of one reshaped image.

        Arithmetic with a number does that on real tensors, and not on fake ones.
        """
        first, *others = self.signature.operands
        is_odd = first.ndim > 3 and first.shape[0] == 1 and 0 < first.strides[0] < first.strides[2]
        is_arithmetic = self.template.nodes[-1].op == "pointwise" and not others
        return is_odd and is_arithmetic and math.prod(first.shape) < _LARGEST_TRIED

    def _autocast_operands(self) -> list[Operand]:
        """Returns the operands, cast as autocast would where it changes the op's dtype."""
        operands = self.signature.operands
        if self.signature.autocast is None:
            return operands
        dtype = self.result.dtype
        with contextlib.suppress(Invalid), torch.autocast(self._device.type, enabled=False):
            if Call(self.signature).result.dtype == dtype:
                return operands
        eligible = (torch.float16, torch.bfloat16, torch.float32)
        return [self.cast(x, dtype) if x.dtype in eligible else x for x in operands]

    @property
    def _device(self) -> torch.device:
        devices = [operand.device for operand in self.signature.operands if operand.device]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    @cached_property
    def _trial(self) -> _Trial:
        """Runs the call on fake tensors, or raises `Invalid`."""
        with torch.inference_mode(False), torch.no_grad(), torch_compat.fake_tensors():
            # Attention chooses its kernel, and so its strides, by what requires a gradient.
            tensors = [x.empty().requires_grad_(x.grad) for x in self.signature.operands]
            version = torch_compat.version(tensors[0])
            try:
                result = self.signature.call_with(tensors)
            except Exception as error:
                raise Invalid("its result's shape cannot be known in advance") from error
            return _Trial(result, tensors[0], torch_compat.version(tensors[0]) != version)


def _plain(value: Any) -> Any:
    """Returns an attribute in the form that it has after a trip to a worker."""
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise NoRule("an argument is too large")
    if value is None or isinstance(value, int | float | str | torch.dtype):
        return value
    raise NoRule("there is no rule for these arguments")


def per_axis(value: int | Sequence[int], count: int) -> tuple[int, ...]:
    """Returns one number for each axis. PyTorch also takes one for all, bare or in a sequence."""
    numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(number, int) for number in numbers) or len(numbers) not in (1, count):
        raise Invalid("there is no rule for these arguments")
    return numbers * (count // len(numbers))  # type: ignore[return-value]


def dimensions(dims: Any, ndim: int) -> tuple[int, ...]:
    """Returns a `dim` argument as non-negative numbers. None or empty means all."""
    listed = dims if isinstance(dims, list | tuple) else [] if dims is None else [dims]
    if ndim == 0 or not all(type(dim) is int for dim in listed):
        raise NoRule("there is no rule for these arguments")
    return tuple(dim % ndim for dim in listed) or tuple(range(ndim))


def spatial_rank(call: Call) -> int:
    """Reads the rank from the function's name, as in conv2d or max_pool3d_with_indices."""
    return int(next(char for char in call.signature.function.__name__ if char.isdigit()))
