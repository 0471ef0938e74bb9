"""In float32 inference, a widely dilated kernel runs row by row and skips the padding."""

import copy
import random

import pytest
import torch
from torch import nn

import add_package as ap
from add_package.tiling import inference_kernels
from exchange_fixtures import exchanging
from support import check, randomize

CLOSE = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}


@pytest.fixture
def by_rows(monkeypatch):
    """A list that grows whenever a tile is computed row by row."""
    calls, real = [], inference_kernels.empty_like
    monkeypatch.setattr(inference_kernels, "empty_like", lambda *a: calls.append(a[1]) or real(*a))
    return calls


def atrous(rng):
    kernel = rng.choice([2, 3, 5]), rng.choice([1, 3])
    dilation = rng.choice([4, 9, 30]), rng.choice([1, 6])
    # At least half of what keeps the size, and sometimes so much that outputs read only padding.
    padding = [
        (d * (k - 1) + 1) // 2 + rng.choice([0, 0, 5])
        for k, d in zip(kernel, dilation, strict=True)
    ]
    stride, groups, bias = rng.choice([1, 2, (3, 1)]), rng.choice([1, 2, 4]), rng.random() < 0.5
    layers = [nn.Conv2d(4, 8, kernel, stride, padding, dilation, groups, bias)]
    return randomize(nn.Sequential(*layers, *[nn.BatchNorm2d(8)] * rng.randrange(2))).eval()


@torch.no_grad()
@pytest.mark.parametrize("has_onednn", [True, False])
@pytest.mark.parametrize("split", ["space", "batch", "channel"])
def test_random_geometry_equals_plain_pytorch(
    in_process, pinned, by_rows, monkeypatch, split, has_onednn
):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", has_onednn)
    for rng in map(random.Random, range(25)):
        model, x = atrous(rng), torch.randn(2, 4, rng.randint(9, 40), rng.randint(9, 20))
        x[0, 0, 3, 3] = torch.nan
        tile = {"tile": rng.choice([6, 12, 24])} if split == "space" else {}
        check(model, in_process, x, split=split, tolerance=CLOSE, **tile)
    assert by_rows or split == "channel"


@torch.no_grad()
def test_bands_that_exchange_borders_skip_the_padding_too(in_process, pinned, by_rows):
    layers = [nn.Conv2d(4, 4, 3, padding=rate, dilation=rate) for rate in (1, 12, 24, 36)]
    model, x = nn.Sequential(*layers), torch.randn(1, 4, 64, 40)
    fast = ap.distribute(copy.deepcopy(model), in_process, split="space")
    with exchanging(ends=None):
        torch.testing.assert_close(fast(x), model(x), **CLOSE)
    assert fast.last_run.bytes_between_workers > 0
    assert by_rows
