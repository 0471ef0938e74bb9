"""The calls that have been recorded and not yet computed."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from add_package.errors import Error
from add_package.master import internals
from add_package.master.deferred import Deferred, defer, is_pending
from add_package.master.templates import main_device
from add_package.master.weights import Snapshot, same_bits
from add_package.tiling.capture import NoRule, RunningStats, Template, memory
from add_package.tiling.graph import INPUT, WEIGHT, Node, Shape
from add_package.tiling.rule import RULES


class Leaf(NamedTuple):
    """A plain operand, with the value that it had when its op was recorded."""

    # Where its gradient goes. For an input, a private copy that also holds the value.
    tensor: torch.Tensor
    snapshot: Snapshot | None = None


class Guard(NamedTuple):
    """A tensor that plain PyTorch would have saved for backward."""

    tensor: torch.Tensor
    version: int


class Update(NamedTuple):
    stats: RunningStats
    mean: torch.Tensor
    var: torch.Tensor


@dataclass
class Pending:
    # Computes this graph.
    compute: Callable[[], None]
    # Gives a weight's snapshot, or None for an activation.
    snapshot: Callable[[torch.Tensor], Snapshot | None]

    graph: list[Node] = field(default_factory=list)
    # By value.
    leaves: dict[int, Leaf] = field(default_factory=dict)
    devices: dict[int, torch.device] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    strides: dict[int, Shape] = field(default_factory=dict)
    guards: dict[int, list[Guard]] = field(default_factory=dict)
    updates: dict[int, Update] = field(default_factory=dict)
    # For each view, the value whose memory it shares.
    bases: dict[int, int] = field(default_factory=dict)
    # Inputs that are too large for the master, each with where it is.
    placeholders: dict[int, Any] = field(default_factory=dict)

    _deferred: list[weakref.ref[Deferred]] = field(default_factory=list)
    _entered: dict[tuple[int, bool], tuple[Guard, int]] = field(default_factory=dict)
    _updated_memory: set[int] = field(default_factory=set)

    def record(
        self, name: str, template: Template, tensors: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        """Appends a call, and returns its results."""
        if template.returns_self:
            self._check_in_place(tensors[0], template.nodes[template.outputs[0].node])
        device, values = main_device(tensors), list[int]()
        used = {arg for node in template.nodes for arg in node.args}
        for index, node in enumerate(template.nodes):
            if index < len(tensors):
                values.append(self._enter(tensors[index], node) if index in used else -1)
                continue
            values.append(value := len(self.graph))
            self.graph.append(node._replace(args=tuple(values[arg] for arg in node.args)))
            self.devices[value], self.names[value] = device, name
            if node.is_leaf:
                self.leaves[value] = Leaf(_draw(node, device))
            elif node.grad:
                saved = (node.args[place] for place in RULES[node.op].saves)
                plain = [
                    tensors[i] for i in saved if i < len(tensors) and not is_pending(tensors[i])
                ]
                self.guards[value] = [Guard(tensor, internals.version(tensor)) for tensor in plain]
        if stats := template.running_stats:
            update = Update(stats, tensors[stats.mean], tensors[stats.var])
            self.updates[values[stats.moments]] = update
            self._updated_memory.update(map(memory, (update.mean, update.var)))

        results = []
        for index, strides, is_view in template.outputs:
            value = values[index]
            self.strides[value] = strides
            if is_view:
                self.bases[value] = self.bases.get(values[0], values[0])
            if template.returns_self:
                assert isinstance(tensors[0], Deferred)
                tensors[0]._value = value
                return tensors[:1]
            results.append(self._defer(value))
        return results

    def placeholder(
        self, node: Node, device: torch.device, place: object, deferred: Deferred | None = None
    ) -> torch.Tensor:
        """`deferred` is one that has stood for this value in an earlier graph."""
        self.placeholders[value := len(self.graph)] = place
        self.graph.append(node._replace(op=INPUT, args=(), attrs=()))
        self.devices[value] = device
        self.strides[value] = (
            torch.empty(node.shape, device="meta") if deferred is None else deferred
        ).stride()
        return self._defer(value, deferred)

    def _defer(self, value: int, deferred: Deferred | None = None) -> torch.Tensor:
        if deferred is None:
            deferred = defer(self.graph[value], self.strides[value], self.devices[value])
        deferred.bind(self.graph, value, self.compute)
        self._deferred.append(weakref.ref(deferred))
        return deferred

    def will_update(self, tensors: list[torch.Tensor]) -> bool:
        """Whether one of them is a running statistic that a recorded call has yet to update."""
        if not self._updated_memory:
            return False
        dense = (x for x in tensors if type(x) is not Deferred and x.layout == torch.strided)
        return any(memory(tensor) in self._updated_memory for tensor in dense)

    def reads(self, tensor: torch.Tensor) -> bool:
        return (id(tensor), True) in self._entered

    def owns(self, deferred: Deferred) -> bool:
        """False for one that is settled, or of another call, or of a graph whose run failed."""
        return deferred._real is None and deferred._graph is self.graph

    def take_deferred(self) -> list[Deferred]:
        """Those that somebody still holds."""
        held = self._held()
        self._deferred.clear()
        for deferred in held:
            self._value_of(deferred)
        return held

    def _value_of(self, deferred: Deferred) -> int:
        """A version of torch that slips past `internals` must not lose a gradient in silence."""
        if deferred.requires_grad and not self.graph[deferred._value].grad:
            raise Error(
                f"In torch {torch.__version__}, an autograd.Function took a tensor that "
                "the workers had yet to compute. Please report this; split='none' avoids it."
            )
        return deferred._value

    def _held(self) -> list[Deferred]:
        return [deferred for ref in self._deferred if (deferred := ref()) is not None]

    def _check_in_place(self, target: torch.Tensor, result: Node) -> None:
        """In place, a deferred tensor just takes a new value. That must be all there is to it."""
        if not isinstance(target, Deferred):
            raise NoRule("it changes, in place, a tensor that is on the master")
        if self.graph[target._value].grad != result.grad:
            raise NoRule("it changes a tensor in place, under another grad mode")
        base = self.bases.get(target._value, target._value)
        if base in self.bases.values():
            others = (other._value for other in self._held() if other is not target)
            if any(self.bases.get(value, value) == base for value in others):
                raise NoRule("it changes, in place, a tensor that shares its memory with another")

    def _enter(self, tensor: torch.Tensor, node: Node) -> int:
        if isinstance(tensor, Deferred):
            return self._value_of(tensor)
        key, version = (id(tensor), node.grad), internals.version(tensor)
        if key in self._entered:
            guard, value = self._entered[key]
            leaf = self.leaves[value]
            before = leaf.snapshot.tensor if leaf.snapshot else leaf.tensor
            if (
                guard.version == version
                and before.shape == tensor.shape
                and same_bits(before, tensor)
            ):
                return value
        value, snapshot = len(self.graph), self.snapshot(tensor)
        # A later change in place would move the tensor in autograd's graph; a copy stays put.
        is_stable = snapshot is not None and (tensor.is_leaf or not node.grad)
        self.leaves[value] = Leaf(tensor if is_stable else tensor.clone(), snapshot)
        self.graph.append(node._replace(op=WEIGHT if snapshot else INPUT))
        self.devices[value] = tensor.device
        self._entered[key] = Guard(tensor, version), value
        return value


def _draw(node: Node, device: torch.device) -> torch.Tensor:
    if node.dtype.is_floating_point:
        return torch.rand(node.shape, dtype=node.dtype, device=device)
    return torch.randint(2**62, node.shape, device="cpu")
