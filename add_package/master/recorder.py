"""Watches the user's own `forward`, and defers every call that has a rule.

Anything else, `.item()` included, first has the recorded part computed and then runs on the master
as it always would. Calls after it are recorded again.
"""

import contextlib
import dataclasses
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from add_package.errors import BadOption
from add_package.master import internals
from add_package.master.context import Context
from add_package.master.deferred import FACTORIES, METADATA, Deferred, is_pending, settle, settled
from add_package.master.pending import Pending
from add_package.master.templates import template_for
from add_package.master.weights import Snapshot
from add_package.tiling.capture import CAPTURES, NoRule, Template
from add_package.tiling.graph import Node
from add_package.tiling.rule import RULES
from add_package.tiling.rules.convolution import conv, conv_transpose, convolution_flops

_active = threading.local()
_recorders: set["Recorder"] = set()
# These change where a tensor stands in autograd's graph, which is joined only at the flush.
_REGRAFTING = {
    torch.Tensor.requires_grad_,
    torch.Tensor.detach_,
    inspect.getattr_static(torch.Tensor, "requires_grad").__set__,
}


@contextlib.contextmanager
def recording(context: Context, arguments: Any) -> Iterator["Recorder"]:
    """Within this, the workers compute whatever has a rule. At its end, all values are real."""
    outer: Recorder | None = getattr(_active, "recorder", None)
    with context.report._timing(), contextlib.ExitStack() as stack:
        if outer:
            outer.flush()
            stack.enter_context(outer.standing_by())
        recorder = _active.recorder = Recorder(context)
        _recorders.add(recorder)
        stack.callback(_recorders.discard, recorder)
        stack.callback(setattr, _active, "recorder", outer)
        recorder.mark(tensors_in(arguments, deep=True))
        with internals.intercepting_opaque_calls(_opaque_call, _flush_active), recorder:
            yield recorder
        recorder.flush()


def run_recorded(context: Context, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with recording(context, (args, kwargs)) as recorder:
        result = function(*args, **kwargs)
    if recorder.left_stand_ins:
        result = settled(result)
    if outer := getattr(_active, "recorder", None):
        outer.mark(tensors_in(result, deep=True))
    return result


def active_recorder() -> "Recorder":
    return _active.recorder


def _opaque_call(name: str, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    recorder: Recorder | None = getattr(_active, "recorder", None)
    if recorder is None:  # A thread that the model started, or one that has nothing to do with it.
        return call(*settled(args), **settled(kwargs))
    if recorder.is_standing_by:
        return call(*args, **kwargs)
    return recorder.run_opaque(name, call, args, kwargs)


def _flush_active() -> None:
    """A thread without a recorder may have been started by any model that is being recorded."""
    own = getattr(_active, "recorder", None)
    for recorder in [own] if own else list(_recorders):
        if not recorder.is_standing_by:
            recorder.flush()


def tensors_in(value: Any, *, deep: bool = False) -> list[torch.Tensor]:
    """`deep` also looks into the records that a model takes and PyTorch's functions do not."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict) or (deep and isinstance(value, Mapping)):
        value = list(value.values())
    elif deep and dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif deep and isinstance(value, SimpleNamespace):
        value = list(vars(value).values())
    if not isinstance(value, list | tuple):
        return []
    return [tensor for item in value for tensor in tensors_in(item, deep=deep)]


class Recorder(TorchFunctionMode):
    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context
        self._pending = Pending(self.flush, self._snapshot)
        # Plain tensors that come from the call's inputs. Any other is a weight.
        self._activations: dict[int, weakref.ref[torch.Tensor]] = {}
        self._weight_numbers = count()
        self._hooks_at_start = internals.saved_tensor_hooks()
        self._opaque_reason: str | None = None
        self._tile_is_checked = False
        # A thread that the model starts may need a deferred tensor, and so flush, at any moment.
        self._lock = threading.RLock()
        self._busy_threads: set[int] = set()
        self._pid = os.getpid()
        self.left_stand_ins = False
        context.weights.begin_call()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA or self.is_standing_by:
            return func(*args, **kwargs)
        with self.standing_by():
            return self._call(func, args, kwargs)

    @property
    def is_standing_by(self) -> bool:
        """During our own work; and in a forked process, such as a DataLoader's."""
        return threading.get_ident() in self._busy_threads or os.getpid() != self._pid

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        thread = {threading.get_ident()} - self._busy_threads
        self._busy_threads.update(thread)
        try:
            yield
        finally:
            self._busy_threads.difference_update(thread)

    def mark(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) is not Deferred:
                self._activations[id(tensor)] = weakref.ref(tensor)

    def placeholder(self, node: Node, device: torch.device, place: object) -> torch.Tensor:
        """An input whose value is in a `place` that only the context's `evaluate` understands."""
        with self.standing_by():
            return self._pending.placeholder(node, device, place)

    def flush(self) -> None:
        """Computes what has been recorded, and settles the deferred tensors that are still held."""
        with self._lock, self.standing_by(), internals.unobserved():
            pending, self._pending = self._pending, Pending(self.flush, self._snapshot)
            held = pending.take_deferred()
            if not held and not pending.updates:
                return
            values = self._context.evaluate(self._context, pending, {x._value for x in held})
            for deferred in held:
                value = values.pop(deferred._value)
                if not isinstance(value, torch.Tensor):
                    self._pending.placeholder(
                        pending.graph[deferred._value], deferred.device, value, deferred
                    )
                    continue
                real = settle(deferred, value)
                self.left_stand_ins |= real is not deferred
                self.mark([real])

    def run_opaque(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs code that must get, and return, real tensors."""
        with self.standing_by():
            tensors = tensors_in((args, kwargs))
            if self._pending.will_update(tensors):
                self.flush()
            args, kwargs = settled((args, kwargs))
        before, self._opaque_reason = self._opaque_reason, f"it is inside {name}"
        try:
            result = function(*args, **kwargs)
        finally:
            self._opaque_reason = before
        if any(map(self._is_activation, tensors)):
            self._context.report.on_master.setdefault(
                name, "it brings its own forward and backward"
            )
            self.mark(tensors_in(result))
        return result

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        ref = self._activations.get(id(tensor))
        return type(tensor) is Deferred or (ref is not None and ref() is tensor)

    def _snapshot(self, tensor: torch.Tensor) -> Snapshot | None:
        if self._is_activation(tensor):
            return None
        # A computed weight is a new tensor in each call, but comes at the same point of it.
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        key = id(tensor) if is_parameter else ("computed", next(self._weight_numbers))
        return self._context.weights.snapshot(key, tensor)

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((args, kwargs))
        if self._pending.will_update(tensors) or (
            func in _REGRAFTING and self._pending.reads(args[0])
        ):
            self.flush()
        capture = CAPTURES.get(func)
        is_convolution, is_transposed = capture in (conv, conv_transpose), capture is conv_transpose
        if is_convolution:
            self.mark(tensors[:1])
        if not any(map(self._is_activation, tensors)):
            return func(*args, **kwargs)

        name, reason = _name(func), ""
        if func in FACTORIES and args and is_pending(args[0]):
            like = args[0]
            blank = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device=like.device
            )
            args = (blank, *args[1:])
        elif func not in FACTORIES:
            try:
                with self._lock:
                    return self._record(name, func, *self._own(tensors, args, kwargs))
            except NoRule as refusal:
                reason = str(refusal)
        was_waiting = any(map(is_pending, tensors))
        result = func(*settled(args), **settled(kwargs))
        results = tensors_in(result)
        self.mark(results)
        if reason and (results or was_waiting):
            self._context.report.on_master.setdefault(name, reason)
        if is_convolution and not result.is_meta:
            self._context.report._flops[False] += convolution_flops(
                tensors[0].shape, tensors[1].shape, result.shape, transposed=is_transposed
            )
        return result

    def _own(self, tensors: list[torch.Tensor], args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The arguments, with the values of deferred tensors that are not of the pending graph."""
        foreign = [x for x in tensors if type(x) is Deferred and not self._pending.owns(x)]
        if not foreign:
            return args, kwargs
        self.mark(settled(foreign))
        return settled((args, kwargs), only=set(map(id, foreign)))

    def _record(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._opaque_reason:
            raise NoRule(self._opaque_reason)
        if func not in CAPTURES:
            raise NoRule("it has no rule")
        if internals.saved_tensor_hooks() != self._hooks_at_start:
            raise NoRule("it is inside a checkpoint, or under other saved-tensor hooks")
        if transform := internals.active_transform():
            raise NoRule(transform)
        with torch._C.DisableTorchFunction():
            template, tensors = template_for(func, args, kwargs, self._context.options.norm_group)
            if not template.outputs:
                return tensors[0]
            if template.outputs[0].is_view and not is_pending(tensors[0]):
                raise NoRule("")  # A view of a plain tensor costs nothing, and is not reported.
            self._check_tile(template)
            results = self._pending.record(name, template, tensors)
        return template.container(results) if template.container else results[0]

    def _check_tile(self, template: Template) -> None:
        tile, last = self._context.options.tile, template.nodes[-1]
        if tile and len(tile) > 1 and not self._tile_is_checked:
            axes = RULES[last.op].roles(last).space
            self._tile_is_checked = axes > 0
            if axes not in (0, len(tile)):
                raise BadOption(
                    f"tile is {tile}, but this input has {axes} spatial axes. Give {axes}."
                )


def _name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", name)
    return name.strip("_") if name.endswith("__") else name
