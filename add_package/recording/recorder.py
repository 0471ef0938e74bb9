"""Watches the user's own `forward`, and defers every op that has a rule.

Anything else, `.item()` included, first has the recorded part computed (a flush) and then runs on
the master as it always would. Ops after it are recorded again.
"""

import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from add_package import torch_compat
from add_package.errors import BadOption
from add_package.interrupts import deliver, guarded, interruptible, shielded
from add_package.recording import functions, subclasses
from add_package.recording.call import RecordedCall
from add_package.recording.checkpointing import Recomputation
from add_package.recording.containers import tensors_in
from add_package.recording.deferred import (
    CONVERSIONS,
    FACTORIES,
    METADATA,
    Deferred,
    is_pending,
    settled,
    without_value,
)
from add_package.recording.pending_graph import PendingGraph
from add_package.recording.snapshots import Snapshot
from add_package.recording.templates import template_for
from add_package.tiling.capture import CAPTURES, NoRule, Template
from add_package.tiling.graph import Node
from add_package.tiling.rule import RULES
from add_package.tiling.rules.convolution import conv, conv_transpose, convolution_flops

# These change where a tensor stands in autograd's graph, which is joined only at the flush.
_GRAD_SETTERS = {
    torch.Tensor.requires_grad_,
    torch.Tensor.detach_,
    inspect.getattr_static(torch.Tensor, "requires_grad").__set__,
}


class Recorder(TorchFunctionMode):
    """The mode that sees every op of one distributed call.

    An activation is a tensor that comes from the call's inputs, and any other is a weight. An op on
    weights alone runs at once.
    """

    def __init__(self, call: RecordedCall) -> None:
        super().__init__()
        self._call = call
        self._pending = PendingGraph(self)
        # The activations that are plain tensors, by id. A deferred tensor is always one.
        self._activations: dict[int, weakref.ref[torch.Tensor]] = {}
        self._weight_numbers = count()
        self._hooks_at_start = torch_compat.saved_tensor_hooks()
        self._opaque_reason: str | None = None
        self._tile_is_checked = False
        # A thread that the model starts may need a deferred tensor, and so flush, at any moment.
        self._lock = threading.RLock()
        self._paused_threads: set[int] = set()
        self._pid = os.getpid()
        self.left_stand_ins = False
        self.recomputation = Recomputation()
        call.weights.begin_call()

    @shielded
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Dynamo reads this method when it compiles a function that the recorder has let through.
        if torch.compiler.is_dynamo_compiling() or func in METADATA or self.is_paused:
            return func(*args, **kwargs)
        try:
            if func in CAPTURES and (subclass := subclasses.dispatch_target(types)):
                result = subclasses.dispatch(self, subclass, func, types, args, kwargs)
                if any(map(self._is_activation, tensors_in((args, kwargs)))):
                    self.mark_activations(tensors_in(result))
                return result
            if func is F.multi_head_attention_forward and self._can_record(types):
                with self:
                    return interruptible(torch_compat.python_body(func), *args, **kwargs)
            with self.standing_by():
                return subclasses.remember_result(
                    func, self._record_or_run(func, types, args, kwargs)
                )
        finally:
            deliver()

    @property
    def is_paused(self) -> bool:
        """Whether ops pass unrecorded: in our own work, and in a fork such as a DataLoader's."""
        return threading.get_ident() in self._paused_threads or os.getpid() != self._pid

    @contextlib.contextmanager
    def standing_by(self) -> Iterator[None]:
        """Pauses the recorder in this thread, so that it does not record our own work."""
        thread = {threading.get_ident()} - self._paused_threads
        self._paused_threads.update(thread)
        try:
            yield
        finally:
            self._paused_threads.difference_update(thread)

    def mark_activations(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if not isinstance(tensor, Deferred):
                self._activations[id(tensor)] = weakref.ref(tensor)

    def placeholder(self, node: Node, device: torch.device, place: object) -> torch.Tensor:
        """Adds an input whose value is in a `place` that only the call's `evaluate` understands."""
        with self.standing_by():
            return self._pending.placeholder(node, device, place)

    def flush(self) -> None:
        """Computes what has been recorded, and settles the deferred tensors that are still held."""
        guarded(self._flush)

    def _flush(self) -> None:
        with self._lock, self.standing_by(), torch_compat.unobserved():
            pending, self._pending = self._pending, PendingGraph(self)
            held = pending.close()
            if not held and not pending.updates:
                return
            values = self._call.evaluate(pending, held)
            if self._call.is_checkpointed:
                self.recomputation.trigger_from(values.values())
            for value in list(pending.unsettled):
                if isinstance(values[value], torch.Tensor):
                    pending.set_value(value, values.pop(value))
                else:  # `infer_into` has kept it out of memory, so the next graph takes it in.
                    (deferred,) = pending.unsettled.pop(value)
                    node = pending.graph[value]
                    self._pending.placeholder(node, deferred.device, values[value], deferred)
            self.left_stand_ins |= pending.left_stand_ins
            for write in pending.writes:
                write.carry_out()

    @shielded
    def run_opaque(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        """Runs a custom autograd Function or TorchScript, which takes and gives real tensors."""
        with self.standing_by():
            tensors = tensors_in((args, kwargs))
            if self._pending.writes or self._pending.will_update(tensors):
                self.flush()
            args, kwargs = settled((args, kwargs))
        before, self._opaque_reason = self._opaque_reason, f"it is inside {name}"
        try:
            result = interruptible(function, *args, **kwargs)
        finally:
            self._opaque_reason = before
        if any(map(self._is_activation, tensors)):
            self._call.report.on_master.setdefault(name, "it brings its own forward and backward")
            self.mark_activations(tensors_in(result))
        return result

    def can_inline(self, function: type, args: Any, kwargs: Any) -> bool:
        """Says whether this call of a custom autograd Function can be recorded op by op."""
        has_activation = any(map(self._is_activation, tensors_in((args, kwargs))))
        return (
            has_activation and self._can_record() and functions.can_inline(function, args, kwargs)
        )

    def inline(self, function: type, args: Any, kwargs: Any) -> Any:
        """Records the `forward` of a custom autograd Function whose gradient nobody needs."""

        def on_compiled() -> None:
            if not self.is_paused:
                self._call.report.on_master.setdefault(function.__name__, "it calls compiled code")
                self.flush()

        result = functions.inline(function, args, kwargs, on_compiled)
        self.mark_activations(tensors_in(result))
        return result

    @shielded
    def as_subclass(self, original: Callable[..., Any], tensor: torch.Tensor, kind: type) -> Any:
        """Does the work of `original`, which is `Tensor.as_subclass`, without a flush if it can."""
        with self._lock, self.standing_by():
            can_alias = isinstance(tensor, Deferred) and self._pending.can_alias(tensor)
            if can_alias and subclasses.can_defer(kind):
                return self._pending.alias(tensor, kind)
            result = original(settled(tensor), kind)
        if self._is_activation(tensor):
            self.mark_activations([result])
        return result

    def skips_compiling(self, may_skip: bool) -> bool:
        """Returns whether a compiled function is to run as its own Python code, and be recorded.

        Inside a checkpoint it must not, because the recomputation will be compiled.
        """
        if may_skip and not self._reason_not_to_record():
            self._call.skipped_compiling = True
            return True
        self.flush()
        return False

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        ref = self._activations.get(id(tensor))
        return isinstance(tensor, Deferred) or (ref is not None and ref() is tensor)

    def snapshot_if_weight(self, tensor: torch.Tensor) -> Snapshot | None:
        """Returns a weight's snapshot, or None for an activation."""
        if self._is_activation(tensor):
            return None
        # A computed weight is a new tensor in each call, but comes at the same point of it.
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        key = id(tensor) if is_parameter else ("computed", next(self._weight_numbers))
        return self._call.weights.snapshot(key, tensor)

    def _record_or_run(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Records an op, or else runs it on the master and reports why."""
        tensors = tensors_in((args, kwargs))
        if self._pending.will_update(self._read_by(func, args, kwargs, tensors)) or (
            func in _GRAD_SETTERS and self._pending.reads(args[0])
        ):
            self.flush()
        if func is torch.Tensor.type and not (args[1:] or kwargs) and is_pending(args[0]):
            return torch.empty(0, dtype=args[0].dtype, device=args[0].device).type()
        capture = CAPTURES.get(func)
        is_convolution, is_transposed = capture in (conv, conv_transpose), capture is conv_transpose
        if is_convolution:
            self.mark_activations(tensors[:1])
        if not any(map(self._is_activation, tensors)):
            return interruptible(func, *args, **kwargs)
        if func in CONVERSIONS and len(args) > 1 and not self._is_activation(args[0]):
            # A weight that follows an activation's dtype or shape is still a weight.
            args = (args[0], without_value(args[1]), *args[2:])
            return interruptible(func, *settled(args), **settled(kwargs))

        name, reason = _op_name(func), ""
        if func in FACTORIES and args:
            args = (without_value(args[0]), *args[1:])
        else:
            try:
                with self._lock:
                    operands = self._settle_foreign(tensors, args, kwargs)
                    if func is torch.Tensor.copy_ and self._pending.can_write_later(args, kwargs):
                        copy = self._record(name, torch.Tensor.clone, types, args[1:2], {})
                        return self._pending.write_later(args[0], copy)
                    return self._record(name, func, types, *operands)
            except NoRule as no_rule:
                reason = str(no_rule)
            if self._pending.will_update(tensors):
                self.flush()
        was_pending = any(map(is_pending, tensors))
        result = interruptible(func, *settled(args), **settled(kwargs))
        results = tensors_in(result)
        # A new vector, such as stochastic depth's one number for each sample, counts as a weight.
        if func not in FACTORIES or sum(size > 1 for size in result.shape) > 1:
            self.mark_activations(results)
        if reason and (results or was_pending):
            self._call.report.on_master.setdefault(name, reason)
        if _is_training_batch_norm(func, args, kwargs):
            self._call.has_norm_on_master = True
            if self._call.options.norm_group:
                warning = f"A BatchNorm did not get norm='tile', because {reason}."
                self._call.ignored_options.add(warning)
        if is_convolution and not result.is_meta:
            self._call.report._flops[False] += convolution_flops(
                tensors[0].shape, tensors[1].shape, result.shape, transposed=is_transposed
            )
        return result

    def _read_by(
        self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Returns those of an op's `tensors` whose values it needs, if it is recorded.

        A live BatchNorm only updates its running statistics, and updates are made in order. So one
        such layer can serve many times in a graph.
        """
        is_live = func is F.batch_norm and _is_training_batch_norm(func, args, kwargs)
        if is_live and self._is_activation(args[0]) and not self._pending.writes:
            return tensors_in((args[:1], args[3:], kwargs))
        return tensors

    def _settle_foreign(
        self, tensors: list[torch.Tensor], args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        """Returns the arguments, with the deferred tensors of other graphs computed."""
        foreign = [x for x in tensors if isinstance(x, Deferred) and not self._pending.owns(x)]
        if not foreign:
            return args, kwargs
        self.mark_activations(settled(foreign))
        return settled((args, kwargs), only=set(map(id, foreign)))

    def _can_record(self, types: Any = ()) -> bool:
        return not (self._reason_not_to_record() or subclasses.reason_not_to_record(types))

    def _reason_not_to_record(self) -> str | None:
        if self._opaque_reason:
            return self._opaque_reason
        if torch_compat.saved_tensor_hooks() != self._hooks_at_start:
            return "it is inside a checkpoint, or under other saved-tensor hooks"
        return torch_compat.active_transform()

    def _record(self, name: str, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Adds an op to the pending graph and returns its deferred result, or raises `NoRule`."""
        if func not in CAPTURES and not self._opaque_reason:
            raise NoRule("it is not among the ops that workers compute")
        if reason := self._reason_not_to_record() or subclasses.reason_not_to_record(types):
            raise NoRule(reason)
        with torch_compat.without_torch_function():
            template, tensors = template_for(func, args, kwargs, self._call.options.norm_group)
            self._call.draws_as_plain &= template.draws_as_plain
            if not template.outputs:
                return tensors[0]
            if template.outputs[0].is_view and not is_pending(tensors[0]):
                raise NoRule("")  # A view of a plain tensor costs nothing, and is not reported.
            self._check_tile(template)
            for index, valid in template.index_bounds.items():
                self._check_positions(tensors[index], valid)
            results = self._pending.record(name, template, tensors)
            # NumPy would read the statistics past the recorder, so their update cannot wait.
            if (stats := template.running_stats) and any(
                torch_compat.has_numpy_alias(tensors[index]) for index in (stats.mean, stats.var)
            ):
                self.flush()
        return template.container(results) if template.container else results[0]

    def _check_positions(self, index: torch.Tensor, valid: range) -> None:
        """Raises `NoRule` unless an index is valid. The master then raises PyTorch's own error."""
        if self._is_activation(index):
            raise NoRule("its index comes from the input")
        if not all(int(extreme) in valid for extreme in index.aminmax()):
            raise NoRule("an index is out of range")

    def _check_tile(self, template: Template) -> None:
        """Checks `tile` against the first op that has spatial axes."""
        tile, last = self._call.options.tile, template.nodes[-1]
        if tile and len(tile) > 1 and not self._tile_is_checked:
            axes = RULES[last.op].roles(last).space
            self._tile_is_checked = axes > 0
            if axes not in (0, len(tile)):
                raise BadOption(
                    f"tile is {tile}, but this input has {axes} spatial axes. Give {axes}."
                )


def _is_training_batch_norm(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    is_batch_norm = func is F.batch_norm or func is torch.batch_norm
    return is_batch_norm and bool(args[5] if len(args) > 5 else kwargs.get("training"))


def _op_name(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", name)
    return name.strip("_") if name.endswith("__") else name
