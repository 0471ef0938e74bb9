"""Makes a space split exchange its borders, at boundaries that a test chooses, or never."""

import contextlib
from unittest import mock

import torch
from torch import nn

from add_package.planning.search import Search
from add_package.tiling.exchange.boundaries import Boundaries
from add_package.tiling.partition import partition
from add_package.tiling.sizing import ExchangePrices, TileSizing
from support import Net, conv


@contextlib.contextmanager
def exchanging(ends=lambda place: True, tiles=1, shares=()):
    """A stage begins at each node whose number `ends` accepts. With None, the planner chooses.

    Each band has at least that many `tiles`, and the bands' sizes are in proportion to `shares`.
    """
    sizing = TileSizing(exchange=ExchangePrices(1, 1), least_tiles=tiles)

    def as_asked(search):
        return search._fitted(search._request._replace(sizing=sizing), search._profiles)

    def places(boundaries, barriers, forced):
        count = len(boundaries._layers)
        return sorted({0, count, *forced, *filter(ends, range(count))})

    def with_shares(request):
        return partition.__wrapped__(
            request._replace(sizing=request.sizing._replace(shares=shares))
        )

    with (
        mock.patch.object(Search, "_as_asked", as_asked),
        mock.patch.object(Boundaries, "search", places if ends else Boundaries.search),
        mock.patch("add_package.planning.search.partition", with_shares),
    ):
        yield


def recomputing():
    """No tile exchanges its borders, as on an executor whose workers keep nothing."""
    return mock.patch.object(Search, "_exchanges", lambda search, profiles: [])


def dense_block(self, x):
    features = [x]
    for layer in self.layers[:-1]:
        features.append(layer(torch.cat(features, 1)).tanh())
    return x + 0.2 * self.layers[-1](torch.cat(features, 1))


def deep_net(blocks=6, width=4, norm=False):
    """Dense blocks, whose receptive field is wider than a small image."""

    def block():
        layers = [conv(width, 2), conv(width + 2, 2), conv(width + 4, width)]
        dense = Net(dense_block, layers=nn.ModuleList(layers))
        return nn.Sequential(dense, nn.GroupNorm(2, width).double()) if norm else dense

    return nn.Sequential(conv(3, width), *(block() for _ in range(blocks)), conv(width, 3))
