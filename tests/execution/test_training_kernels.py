"""On large float32 images, the gradient of filters comes from matrix products."""

import random

import pytest
import torch
from torch import nn

from add_package.tiling import training_kernels
from exchange_fixtures import deep_net, exchanging
from support import check

CLOSE = {"rtol": 1e-4, "atol": 1e-3, "equal_nan": True}


@pytest.fixture
def products(monkeypatch):
    """A list that grows with each such gradient. The kernel is used on any CPU."""
    calls, real = [], training_kernels._filter_gradient
    monkeypatch.setattr(training_kernels, "_HAS_SLOW_KERNEL", True)
    monkeypatch.setattr(
        training_kernels, "_filter_gradient", lambda *a: calls.append(1) or real(*a)
    )
    return calls


@pytest.mark.parametrize("split", ["space", "batch", "channel"])
def test_random_geometry_equals_plain_pytorch(in_process, pinned, products, monkeypatch, split):
    monkeypatch.setattr(training_kernels, "_LEAST_PIXELS", 0)
    for rng in map(random.Random, range(25)):
        monkeypatch.setattr(training_kernels, "_STRIP_PIXELS", rng.choice([1, 40, 1000]))
        kernel = rng.choice([(3, 3), (1, 5), (4, 1), (2, 7)])
        padding = rng.randrange(5), rng.randrange(4)
        model = nn.Conv2d(16, rng.choice([2, 5]), kernel, padding=padding, bias=rng.random() < 0.7)
        if model.bias is not None:
            model.bias.requires_grad_(rng.random() < 0.7)
        x = torch.randn(2, 16, rng.randint(8, 20), rng.randint(8, 20))
        tile = {"tile": rng.choice([6, 12])} if split == "space" else {}
        products.clear()
        check(model, in_process, x, split=split, tolerance=CLOSE, **tile)
        assert products


def test_bands_of_a_large_image_use_it(in_process, pinned, products):
    with exchanging():
        model, x = deep_net(3, 16).float(), torch.randn(1, 3, 128, 96)
        run = check(model, in_process, x, split="space", tolerance=CLOSE | {"atol": 0.02})
    assert products
    assert run.bytes_between_workers > 0


def test_a_nan_at_the_edge_reaches_only_the_weights_that_read_it(in_process, pinned, products):
    model, x = nn.Conv2d(16, 2, 3), torch.randn(2, 16, 48, 48)
    x[0, 0, 5, 0] = torch.nan
    check(model, in_process, x, split="batch", tolerance=CLOSE)
    assert products
    assert model.weight.grad[:, 0, :, 1:].isfinite().all()
