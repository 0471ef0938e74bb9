"""Chooses where the stages of a run end, which is how often its tiles exchange borders.

A longer stage computes more of its halo twice, and each boundary costs a wait and its borders'
bytes. Dynamic programming finds the cheapest boundaries. It follows one band, from the end of a
possible stage back through its layers, and counts how far that band's span grows in each.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from add_package.tiling import cost
from add_package.tiling.fusion import SplitSpec
from add_package.tiling.graph import operand_shapes
from add_package.tiling.regions import Span, clamp
from add_package.tiling.rule import AxisLink, axes_of
from add_package.tiling.sizing import ExchangePrices

# A stage is not followed further once it wastes this many times what its cheapest boundary costs.
# Two stages are then better than one by more than any choice of their ends could make up.
_HOPELESS_RATIO = 3
# Within the length of one stage, at most this many ends are tried. That keeps the search linear
# where stages are long, and there one end is about as good as the next.
_ENDS_PER_STAGE = 24
# The span that is followed is the middle one of this many, so that it can grow on both sides.
_PARTS = 3


class _Layer(NamedTuple):
    """A node, as far as the bands' axis concerns it."""

    value: int
    effort: float
    grain: int
    # Its operands that the axis cuts. One without a link is needed whole.
    operands: Sequence[tuple[int, AxisLink | None]]


class _Tail(NamedTuple):
    """The cheapest way found to compute the layers from some place on."""

    cost: float
    # Where its first stage ends.
    end: int
    # The share of each earlier value that is sent for its sake. A border is sent only once.
    borders: dict[int, float]


class Boundaries:
    """The search for one run. A *place* is an index into `values`, at which a stage may begin."""

    def __init__(
        self,
        spec: SplitSpec,
        values: Sequence[int],
        outputs: Sequence[int],
        axis: int,
        prices: ExchangePrices,
        cut_lines: Callable[[int], float],
    ) -> None:
        """`cut_lines` says how many times the tiles of a stage cut across the image, given the
        bytes of its largest value."""
        self._graph, self._prices, self._cut_lines = spec.graph, prices, cut_lines
        self._bands, self._is_training = spec.sizing.workers, any(n.grad for n in spec.graph)
        self._machine = cost.GPU if spec.sizing.all_gpus else cost.CPU_WORKER
        self._dims = {
            v: dim
            for v in range(len(spec.graph))
            if v not in spec.constants and (dim := spec.cuttable(v).get(axis)) is not None
        }
        self._sizes = {value: spec.graph[value].shape[dim] for value, dim in self._dims.items()}
        units = min((size for size in self._sizes.values() if size >= _PARTS), default=_PARTS)
        ends = units // _PARTS, units - units // _PARTS
        self._owned: dict[int, Span] = {
            value: clamp((-(-ends[0] * size // units), -(-ends[1] * size // units)), size)
            for value, size in self._sizes.items()
        }
        efforts = cost.node_efforts(spec.graph, self._machine)
        self._layers = [self._layer(value, efforts[value]) for value in values]
        self._last_read = {a: place for place, v in enumerate(values) for a in spec.graph[v].args}
        self._last_read |= dict.fromkeys(outputs, len(values))

    def _layer(self, value: int, effort: float) -> _Layer:
        node = self._graph[value]
        axes = axes_of(node, operand_shapes(self._graph, value))
        axis = axes.get(self._dims.get(value, -1))
        links = axis.links if axis else [None] * len(node.args)
        operands = [
            (arg, link if link and link.dim == self._dims[arg] else None)
            for arg, link in zip(node.args, links, strict=True)
            if arg in self._dims
        ]
        return _Layer(value, effort, axis.grain if axis else 1, operands)

    def search(self, barriers: set[int], forced: set[int]) -> list[int]:
        """Returns the places at which stages begin, with `forced` among them, and then the end.

        The layers at the places in `barriers` read only what the band owns.
        """
        layers = self._layers
        for place in barriers:
            same = [(arg, AxisLink(0)) for arg, _ in layers[place].operands]
            layers[place] = _Layer(-1, 0, 1, same)
        tails = {len(layers): _Tail(0, 0, {})}
        # No span grows between two layers that have halos, so one end there serves for all.
        ends, halos, reach = list[int](), 0, 0
        for place in reversed(range(1, len(layers) + 1)):
            ends = [place] if place in forced else [*ends, place]
            halos += self._has_halo(layers[place - 1])
            if place - 1 not in tails or halos > reach // _ENDS_PER_STAGE:
                reach = self._extend(min(ends, key=lambda e: tails[e].cost), place, tails, forced)
                ends, halos = [], 0
        places = [0]
        while places[-1] < len(layers):
            places.append(tails[places[-1]].end)
        return places

    def _has_halo(self, layer: _Layer) -> bool:
        needs: dict[int, Span] = {}
        self._work_back(layer, self._owned.get(layer.value), needs)
        return any(self._excess(value, span) > 0 for value, span in needs.items())

    def _extend(self, end: int, past: int, tails: dict[int, _Tail], forced: set[int]) -> int:
        """Tries the stages that stop at `end`, at least until one begins before `past`.

        Returns how many layers with a halo the longest of them had.
        """
        after, needs = tails[end], dict[int, Span]()
        waste, largest, cheapest, reach, before = 0.0, 0, math.inf, 0, 0.0
        for place in reversed(range(end)):
            layer = self._layers[place]
            owned, span = self._owned.get(layer.value), needs.pop(layer.value, None)
            if owned and (not span or self._last_read.get(layer.value, 0) >= end):
                span = _hull(owned, span)
            span = self._work_back(layer, span, needs)
            # A value that is not cut is computed by every tile.
            waste += layer.effort * (self._excess(layer.value, span) if span else 1)
            largest = max(largest, self._graph[layer.value].nbytes if span else 0)
            borders = {
                v: share for v, need in needs.items() if (share := self._excess(v, need)) > 0
            }
            price = self._price(borders, after.borders)
            wasted = waste * self._cut_lines(largest)
            total = after.cost + wasted + price
            if place not in tails or total < tails[place].cost:
                for value, share in after.borders.items():
                    if value < self._layers[place].value or layer.value < 0:
                        borders[value] = max(share, borders.get(value, 0))
                tails[place] = _Tail(total, end, borders)
            reach, before = reach + (price > before), price
            if place in forced or (place < past and wasted > _HOPELESS_RATIO * cheapest):
                break
            cheapest = min(cheapest, price) if borders else cheapest
        return reach

    def _work_back(self, layer: _Layer, span: Span | None, needs: dict[int, Span]) -> Span | None:
        """Adds what a layer's span reads to `needs`, and returns the span that it computes."""
        if span and layer.grain > 1:
            span = span[0] - span[0] % layer.grain, span[1] + -span[1] % layer.grain
        for arg, link in layer.operands:
            size = self._sizes[arg]
            read = clamp(link.span(*(span or self._owned[arg])), size) if link else (0, size)
            needs[arg] = _hull(read, needs.get(arg))
        return span

    def _excess(self, value: int, span: Span) -> float:
        """Returns the share of a value that a span has beyond what the band owns."""
        start, stop = self._owned[value]
        return (max(start - span[0], 0) + max(span[1] - stop, 0)) / self._sizes[value]

    def _price(self, borders: dict[int, float], sent: dict[int, float]) -> float:
        """Returns the effort that a boundary costs: a wait, its bytes, and joining its pieces."""
        graph, prices = self._graph, self._prices
        new = sum(graph[v].nbytes * max(share - sent.get(v, 0), 0) for v, share in borders.items())
        joining = 2 * self._machine.per_byte * sum(graph[v].nbytes for v in borders)
        once = prices.per_exchange + prices.per_byte * new * (self._bands - 1) + joining
        return once * (1 + self._is_training)


def _hull(span: Span, other: Span | None) -> Span:
    return (min(span[0], other[0]), max(span[1], other[1])) if other else span
