"""Attention, and the windows, tokens and lookups that come with it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap
from add_package.execution.passes import Passes
from add_package.tiling.cost import flops
from forward_cases import calls_of, two_layers
from op_cases import OPS, VISIBLE, attend, between_convolutions, self_attention, tokens
from support import EXACT, SPLITS, Net, check, conv, randn


@pytest.fixture
def runs(monkeypatch):
    return calls_of(monkeypatch, Passes, "forward")


def in_windows(x):
    n, c, h, w = x.shape
    grid = x.permute(0, 2, 3, 1).reshape(n, h // 4, 4, w // 4, 4, c).transpose(2, 3)
    windows = grid.reshape(-1, 16, c)
    mixed = (windows @ windows.mT).softmax(-1) @ windows
    return mixed.view(grid.shape).transpose(2, 3).reshape(n, h, w, c).permute(0, 3, 1, 2)


@pytest.mark.parametrize(("samples", "split", "tile"), [(1, "space", (8, 12)), (3, "batch", 1)])
def test_windows_do_not_end_a_run(in_process, runs, samples, split, tile):
    model = two_layers(lambda self, x: self.b(in_windows(self.a(x))))
    check(model, in_process, randn(samples, 3, 24, 12), split=split, tile=tile)
    assert [run.program.grid for run in runs] == [(3,)]


@pytest.mark.parametrize("name", ["multi-head attention", "transformer layer"])
def test_multi_head_attention_does_not_end_a_run_of_samples(in_process, runs, name):
    check(between_convolutions(OPS[name]), in_process, randn(3, 3, 13, 10), split="batch", tile=1)
    assert [run.program.grid for run in runs] == [(3,)]


@pytest.mark.parametrize("name", ["attention causal", "class token", "cat levels"])
def test_strips_of_rows_are_exact(in_process, runs, name, fused):
    model = between_convolutions(OPS[name])
    check(model, in_process, randn(2, 3, 13, 10), split="space", tile=(5, 10))
    cut = [run.program for run in runs if run.program.grid]
    assert {node.op for program in cut for node in program.graph} & {"attention", "cat"}


def test_joined_channels_are_each_shared_out(in_process, runs):
    model = Net(lambda self, x: torch.cat([x, self.a(x)], 1), a=conv(6, 2))
    check(model, in_process, randn(1, 6, 5, 5), split="channel", tile=1)
    assert runs[0].program.grid == (2,)


PADDING = torch.arange(130) > torch.tensor([[129], [100], [7]])
WITH_DROPOUT = {
    "masked": lambda x: attend(x, x.sin(), x.cos(), VISIBLE, 0.3),
    "causal and grouped": lambda x: attend(x, x[:, :2], x[:, 2:], None, 0.3, True, enable_gqa=True),
    "transformer layer": tokens(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "padded": self_attention(
        nn.MultiheadAttention(4, 2, 0.3, add_bias_kv=True, add_zero_attn=True, batch_first=True),
        key_padding_mask=PADDING,
    ),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", WITH_DROPOUT)
def test_attention_has_pytorchs_own_dropout_mask(in_process, name, split):
    model, tile = between_convolutions(WITH_DROPOUT[name]), (5, 10) if split == "space" else 2
    assert check(model, in_process, randn(3, 3, 13, 10), split=split, tile=tile).on_master == {}


def test_the_arithmetic_of_products_is_counted(in_process, runs):
    model = Net(lambda self, q, k, v: (attend(q, k, v), q @ k.mT))
    with torch.no_grad():
        check(model, in_process, randn(2, 3, 5), randn(2, 7, 5), randn(2, 7, 11), split="batch")
    graph = runs[0].program.graph
    counted = {node.op: flops(graph, value) for value, node in enumerate(graph)}
    assert (counted["attention"], counted["einsum"]) == (2 * 2 * 3 * 7 * 16, 2 * 2 * 3 * 7 * 5)


LOOKUPS = {
    "tensor": lambda x, index: x[:, index],
    "list": lambda x, index: x[:, index.tolist()],
    "index_select": lambda x, index: x.index_select(1, index),
    "gather": lambda x, index: x.gather(1, index.view(1, 2, 1, 1)),
    "embedding": lambda x, index: F.embedding(index, x[0, :, 0]),
}


@pytest.mark.parametrize("position", [3, -4, -1])
@pytest.mark.parametrize("name", LOOKUPS)
def test_each_calls_index_is_checked_as_pytorch_does(in_process, name, position):
    index, x = torch.tensor([2, 0]), randn(2, 3, 4, 4)
    model = two_layers(lambda self, x: LOOKUPS[name](self.a(x), index))
    fast = ap.distribute(model, in_process, split="batch")
    torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert fast.last_run.on_master == {}
    index[1] = position
    if position == -1 and name in ("tensor", "list"):
        torch.testing.assert_close(fast(x), model(x), **EXACT)
        return
    with pytest.raises((IndexError, RuntimeError)) as plain:
        model(x)
    with pytest.raises(plain.type) as ours:
        fast(x)
    assert str(ours.value) == str(plain.value)
