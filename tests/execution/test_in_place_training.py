"""In training, a ReLU or a sum overwrites its operand only where autograd does not need that."""

import pytest
import torch
from torch import nn

from add_package.tiling import in_place
from support import check


class Block(nn.Module):
    def __init__(self, join):
        super().__init__()
        self.join = join
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3)) for _ in range(2)
        )

    def forward(self, x):
        return self.join(x, self.first(x), self.second)


JOINS = {
    "residual": lambda x, y, layer: (layer(y.relu()) + x).relu(),
    "swapped": lambda x, y, layer: (x + layer(y.relu())).relu(),
    "read twice": lambda x, y, layer: layer(y.relu()).relu() * y,
    "saved result": lambda x, y, layer: layer(y.relu() + x).sigmoid() + x,
    "sum of sums": lambda x, y, layer: layer(y + x + x).relu() + 1,
}


@pytest.mark.parametrize("split", ["batch", "space"])
@pytest.mark.parametrize("join", JOINS)
def test_outputs_and_gradients_equal_plain_pytorch(in_process, monkeypatch, join, split):
    overwrites, run = [], in_place._InPlace.__call__

    def counted(*args):
        overwrites.append(torch.is_grad_enabled())
        return run(*args)

    monkeypatch.setattr(in_place._InPlace, "__call__", counted)
    monkeypatch.setattr(in_place, "_found", {})
    monkeypatch.setattr(in_place, "_found_for_training", {})
    x = torch.randn(4, 3, 12, 12, dtype=torch.float64)
    check(Block(JOINS[join]).double(), in_process, x, split=split)
    assert any(overwrites)
