"""The graph of the ops that have been recorded and not yet computed."""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from add_package import torch_compat
from add_package.errors import Error
from add_package.recording.deferred import (
    Deferred,
    bind,
    defer,
    is_pending,
    promise_of,
    settle,
    settled,
)
from add_package.recording.rewriting import unflatten_linear_layers
from add_package.recording.snapshots import Snapshot, same_bits
from add_package.recording.templates import main_device
from add_package.tiling.capture import NoRule, RunningStats, Template
from add_package.tiling.graph import INPUT, WEIGHT, Node, Shape
from add_package.tiling.rule import RULES
from add_package.torch_compat import memory
from add_package.wire.tensors import can_travel, private_copy

if TYPE_CHECKING:
    from add_package.recording.recorder import Recorder


class Leaf(NamedTuple):
    """A plain operand, with the value that it had when its op was recorded."""

    # The gradient goes here. For an input, this is a private copy that also holds the value.
    tensor: torch.Tensor
    snapshot: Snapshot | None = None


class Guard(NamedTuple):
    """A tensor that plain PyTorch would have saved for backward, with its version at the time."""

    tensor: torch.Tensor
    version: int


class StatsUpdate(NamedTuple):
    """An update of BatchNorm's running statistics, which waits until the graph is computed."""

    stats: RunningStats
    mean: torch.Tensor
    var: torch.Tensor


class Write(NamedTuple):
    """A `copy_` into a tensor on the master, which waits until the graph is computed."""

    target: torch.Tensor
    # A deferred tensor that nothing else refers to.
    source: torch.Tensor

    def carry_out(self) -> None:
        with torch.no_grad():
            self.target.copy_(settled(self.source))


@dataclass
class PendingGraph:
    """The nodes recorded since the last flush, and what is needed to compute them.

    A value is the index of a node in `graph`, and is the key of every table here. The recorder
    calls `record` for each op, then `close`, and hands the graph to `RecordedCall.evaluate`, which
    passes each result to `set_value`.
    """

    recorder: "Recorder"
    graph: list[Node] = field(default_factory=list)
    leaves: dict[int, Leaf] = field(default_factory=dict)
    devices: dict[int, torch.device] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    strides: dict[int, Shape] = field(default_factory=dict)
    guards: dict[int, list[Guard]] = field(default_factory=dict)
    updates: dict[int, StatsUpdate] = field(default_factory=dict)
    writes: list[Write] = field(default_factory=list)
    # For each view, the value whose memory it shares.
    bases: dict[int, int] = field(default_factory=dict)
    # Inputs that are too large for the master, each with where it is.
    placeholders: dict[int, Any] = field(default_factory=dict)
    # Whether a deferred tensor could not become its value, and goes on standing in for it.
    left_stand_ins: bool = False
    # From `close` until each is settled: the deferred tensors that are still held, latest first.
    unsettled: dict[int, list[Deferred]] = field(default_factory=dict)

    _deferred: list[weakref.ref[Deferred]] = field(default_factory=list)
    # The leaf of each plain operand, by the tensor's id and whether it needs a gradient.
    _leaf_of: dict[tuple[int, bool], tuple[Guard, int]] = field(default_factory=dict)
    _updated_memory: set[int] = field(default_factory=set)
    # The values that have had more than one deferred tensor.
    _aliased: set[int] = field(default_factory=set)

    def record(
        self, name: str, template: Template, tensors: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Appends the nodes of one op, and returns deferred tensors for its results."""
        if template.returns_self:
            self._check_in_place(tensors[0], template.nodes[template.outputs[0].node])
        stats = template.running_stats
        if stats and (is_pending(tensors[stats.mean]) or is_pending(tensors[stats.var])):
            raise NoRule("it updates running statistics that are themselves computed")
        device, values = main_device(tensors), list[int]()
        used = {arg for node in template.nodes for arg in node.args}
        for index, node in enumerate(template.nodes):
            if index < len(tensors):
                values.append(self._add_operand(tensors[index], node) if index in used else -1)
                continue
            values.append(value := len(self.graph))
            self.graph.append(node._replace(args=tuple(values[arg] for arg in node.args)))
            self.devices[value], self.names[value] = device, name
            if node.is_leaf:
                self.leaves[value] = Leaf(template.draws[index]())
            elif node.grad:
                saved = (node.args[place] for place in RULES[node.op].saves)
                operands = (tensors[i] for i in saved if i < len(tensors))
                plain = (tensor for tensor in operands if not is_pending(tensor))
                self.guards[value] = [Guard(x, torch_compat.version(x)) for x in plain]
        if stats:
            update = StatsUpdate(stats, tensors[stats.mean], tensors[stats.var])
            self.updates[values[stats.moments]] = update
            self._updated_memory.update(map(memory, (update.mean, update.var)))

        results = []
        for index, strides, is_view in template.outputs:
            value = values[index]
            self.strides[value] = strides
            if is_view:
                self.bases[value] = self.bases.get(values[0], values[0])
            if template.returns_self:
                promise_of(tensors[0]).value = value
                return tensors[:1]
            results.append(self._defer(value))
        return results

    def placeholder(
        self, node: Node, device: torch.device, place: object, deferred: Deferred | None = None
    ) -> torch.Tensor:
        """Adds an input whose value is at `place`, and returns a deferred tensor for it.

        `deferred` is one that has stood for this value in an earlier graph.
        """
        self.placeholders[value := len(self.graph)] = place
        self.graph.append(node._replace(op=INPUT, args=(), attrs=()))
        self.devices[value] = device
        like = torch.empty(node.shape, device="meta") if deferred is None else deferred
        self.strides[value] = like.stride()
        return self._defer(value, deferred)

    def can_alias(self, deferred: Deferred) -> bool:
        """Returns whether `alias` can serve for this tensor without its being computed."""
        if not self.owns(deferred) or self.placeholders:
            return False
        return torch.is_grad_enabled() or not self.graph[promise_of(deferred).value].grad

    def alias(self, deferred: torch.Tensor, kind: type) -> torch.Tensor:
        """Returns another tensor for the same value, of that class, as `as_subclass` does."""
        self._aliased.add(value := self._value_of(deferred))
        made = defer(self.graph[value], self.strides[value], self.devices[value], kind)
        return self._defer(value, made)

    def _defer(self, value: int, deferred: Deferred | None = None) -> torch.Tensor:
        if deferred is None:
            deferred = defer(self.graph[value], self.strides[value], self.devices[value])
        bind(deferred, self.graph, value, self.recorder)
        self._deferred.append(weakref.ref(deferred))
        return deferred

    def can_write_later(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Returns whether a `copy_` with these arguments stores a statistic, and can wait.

        Keras keeps its running statistics so. Only an op can read the target in the meantime, and
        `will_update` then asks for a flush. Memory that PyTorch did not allocate may have other
        readers, unless it is a parameter's: Keras makes those from arrays that it then drops.
        """
        if kwargs or len(args) != 2 or torch.is_grad_enabled():
            return False
        target, source = args
        if type(target) not in (torch.Tensor, torch.nn.Parameter) or type(source) is not Deferred:
            return False
        if target.dim() > 1 or target.shape != source.shape or not can_travel(target):
            return False
        is_valid = target.is_contiguous() and not target.is_inference()
        is_private = target.untyped_storage().resizable() or type(target) is torch.nn.Parameter
        has_alias = torch_compat.has_numpy_alias(target) or (target.is_cpu and target.is_shared())
        return is_valid and is_private and not has_alias and self.owns(source)

    def write_later(self, target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
        """Notes a `copy_`, and returns its target as PyTorch does."""
        self.writes.append(Write(target, source))
        self._updated_memory.add(memory(target))
        return target

    def will_update(self, tensors: list[torch.Tensor]) -> bool:
        """Returns whether one of them is a running statistic that a recorded op will update."""
        if not self._updated_memory:
            return False
        dense = (x for x in tensors if not isinstance(x, Deferred) and x.layout == torch.strided)
        return any(memory(tensor) in self._updated_memory for tensor in dense)

    def reads(self, tensor: torch.Tensor) -> bool:
        """Returns whether this plain tensor is a leaf of the graph that gets a gradient."""
        return (id(tensor), True) in self._leaf_of

    def owns(self, deferred: Deferred) -> bool:
        """Returns False for a tensor that is settled, of another call, or of a failed graph."""
        return promise_of(deferred).graph is self.graph

    def close(self) -> set[int]:
        """Ends the recording, and returns the values whose deferred tensors somebody holds."""
        for deferred in self._live_deferred():
            self.unsettled.setdefault(self._value_of(deferred), []).insert(0, deferred)
        self._deferred.clear()
        held = set(self.unsettled)
        unflatten_linear_layers(self.graph, held | {self.bases.get(value, value) for value in held})
        return held

    def set_value(self, value: int, tensor: torch.Tensor) -> torch.Tensor:
        """Settles the deferred tensors of a computed value, and returns the tensor to go on with.

        The latest takes the place of `tensor`, and the others become views of it. That works only
        while no view has been made of `tensor`, so each value must come as soon as it is computed.
        """
        for index, deferred in enumerate(self.unsettled.pop(value, [])):
            with torch.set_grad_enabled(tensor.requires_grad):
                real = settle(deferred, tensor.view_as(tensor) if index else tensor)
            self.left_stand_ins |= real is not deferred
            self.recorder.mark_activations([real])
            tensor = tensor if index else real
        return tensor

    def _value_of(self, deferred: torch.Tensor) -> int:
        """Returns the value of a deferred tensor.

        A version of torch that slips past `intercepting` must not lose a gradient in silence.
        """
        value = promise_of(deferred).value
        if deferred.requires_grad and not self.graph[value].grad:
            raise Error(
                f"In torch {torch.__version__}, an autograd.Function took a tensor that "
                "the workers had yet to compute. Please report this; split='none' avoids it."
            )
        return value

    def _live_deferred(self) -> list[Deferred]:
        held = [deferred for ref in self._deferred if (deferred := ref()) is not None]
        self._deferred = [*map(weakref.ref, held)]
        return held

    def _check_in_place(self, target: torch.Tensor, result: Node) -> None:
        """Raises `NoRule` unless an in-place op can simply give its target a new value."""
        if not isinstance(target, Deferred):
            raise NoRule("it changes, in place, a tensor that is on the master")
        changed = promise_of(target).value
        if self.graph[changed].grad != result.grad:
            raise NoRule("it changes a tensor in place, under another grad mode")
        base = self.bases.get(changed, changed)
        if base in self._aliased or base in self.bases.values():
            others = (
                promise_of(other).value for other in self._live_deferred() if other is not target
            )
            if any(self.bases.get(value, value) == base for value in others):
                raise NoRule("it changes, in place, a tensor that shares its memory with another")

    def _add_operand(self, tensor: torch.Tensor, node: Node) -> int:
        """Returns the value of an operand. A plain tensor without a fresh leaf gets one."""
        if isinstance(tensor, Deferred):
            return self._value_of(tensor)
        key, version = (id(tensor), node.grad), torch_compat.version(tensor)
        if key in self._leaf_of:
            guard, value = self._leaf_of[key]
            leaf = self.leaves[value]
            before = leaf.snapshot.tensor if leaf.snapshot else leaf.tensor
            is_same_version = guard.version == version and before.shape == tensor.shape
            if is_same_version and same_bits(before, tensor):
                return value
        value, snapshot = len(self.graph), self.recorder.snapshot_if_weight(tensor)
        # A later change in place would move the tensor in autograd's graph; a copy stays put.
        is_stable = snapshot is not None and (tensor.is_leaf or not node.grad)
        self.leaves[value] = Leaf(tensor if is_stable else private_copy(tensor), snapshot)
        self.graph.append(node._replace(op=WEIGHT if snapshot else INPUT))
        self.devices[value] = tensor.device
        self._leaf_of[key] = Guard(tensor, version), value
        return value
