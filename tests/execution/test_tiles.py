"""Awkward sizes, layouts and values; and what travels."""

import copy

import pytest
import torch
from torch import nn

import add_package as ap
from add_package.bench.models import denoiser, resnet18
from support import EXACT, SPLITS, Net, check, conv, outcome, randn, randomize, small_cnn


def test_an_odd_image_through_strides_and_pooling_equals_the_untiled_result(cluster, pinned):
    layers = [
        conv(3, 4, 5, stride=2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        conv(4, 2),
        nn.AvgPool2d(2),
    ]
    run = check(nn.Sequential(*layers), cluster, randn(1, 3, 257, 131), split="space", tile=50)
    # 50 pixels are 56 on the stride grid: 5x3 tiles, forward and backward.
    assert run.jobs == 2 * 5 * 3


def test_an_image_smaller_than_the_tile_is_one_tile(cluster, pinned):
    assert check(small_cnn(), cluster, randn(1, 3, 5, 7), split="space", tile=512).jobs == 2


def test_a_tile_has_a_size_per_axis(cluster, pinned):
    with torch.no_grad():
        assert (
            check(conv(), cluster, randn(1, 3, 20, 30), split="space", tile=(10, 6)).jobs == 2 * 5
        )


def test_a_run_ends_where_its_halo_outgrows_the_tile(cluster, pinned, fused):
    model, x = nn.Sequential(*[conv() for _ in range(12)]), randn(1, 3, 48, 8)
    with torch.no_grad():
        fused = check(model, cluster, x, split="space", tile=24)
        broken = check(model, cluster, x, split="space", tile=8)
    assert (fused.jobs, broken.jobs) == (2, 3 * 6)


INPUTS = {
    "strided": lambda: randn(4, 3, 20, 18)[::2, :, 1::2, ::2],
    "transposed": lambda: randn(9, 10, 3, 2).permute(3, 2, 1, 0),
    "channels-last": lambda: randn(2, 3, 10, 9).contiguous(memory_format=torch.channels_last),
    "expanded": lambda: randn(1, 1, 10, 9).expand(2, 3, 10, 9),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", INPUTS)
def test_any_layout_of_the_input_gives_the_same_values(cluster, name, split):
    check(small_cnn(), cluster, INPUTS[name](), split=split)


@pytest.mark.parametrize("split", SPLITS)
def test_empty_and_zero_dimensional_tensors_keep_their_shape(cluster, split):
    check(small_cnn(), cluster, randn(0, 3, 8, 8), split=split, remote=None)
    check(nn.Tanh(), cluster, randn(), split=split)
    model = Net(lambda self, x, scale: (self.conv(x) * scale).sum(), conv=conv())
    check(model, cluster, randn(2, 3, 8, 8), randn(), split=split)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_keeps_its_dtype(cluster, dtype):
    model, x = small_cnn().to(dtype), torch.randn(2, 3, 10, 10, dtype=dtype)
    check(model, cluster, x, split="space", tile=4, tolerance={"rtol": 0.03, "atol": 0.1})


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_nan_and_infinity_spread_as_in_plain_pytorch(cluster, split, poison):
    x = randn(2, 3, 16, 16)
    x[1, 0, 7, 8] = poison
    for model in (small_cnn(), small_cnn(norm=True)):
        twin = copy.deepcopy(model)
        fast = ap.distribute(twin, cluster, split=split)
        actual, expected = outcome(twin, fast, [x]), outcome(model, model, [x])
        assert fast.last_run.remote_fraction == 1
        if split == "space":  # In a halo, 0 * inf makes NaN of what would be infinite.
            for gradient in (
                *actual["weight gradients"].values(),
                *expected["weight gradients"].values(),
            ):
                gradient[gradient.isinf()] = torch.nan
        torch.testing.assert_close(actual, expected, **EXACT)
    close = {"rtol": 1e-4, "atol": 1e-4, "equal_nan": True}
    with torch.no_grad():
        check(small_cnn(norm=True).float().eval(), cluster, x.float(), split=split, tolerance=close)


def test_a_nan_that_no_output_reads_still_reaches_the_weight_gradients(cluster):
    model, x = nn.Sequential(conv(kernel=1), nn.MaxPool2d(2)), randn(1, 3, 9, 9)
    x[0, 0, 8, 8] = torch.nan
    check(model, cluster, x, split="space", tile=4)
    assert model[0].weight.grad.isnan().any()


@pytest.mark.parametrize("split", SPLITS)
def test_inference_shortcuts_change_only_rounding(cluster, split):
    model = randomize(resnet18(width=8)).eval()
    with torch.no_grad():
        close = {"rtol": 1e-4, "atol": 1e-5}
        check(model, cluster, torch.randn(3, 3, 70, 50), split=split, tolerance=close)


@pytest.mark.parametrize(
    ("build", "shape"), [(denoiser, (1, 3, 384, 384)), (resnet18, (8, 3, 128, 128))]
)
def test_a_second_call_sends_no_weights(cluster, dealt, unseen_weights, build, shape):
    model, x = build().eval(), torch.randn(shape)
    weights = sum(p.nbytes for p in model.parameters() if p.dim() > 1)
    fast = ap.distribute(model, cluster, split="batch" if len(x) > 1 else "space")
    with torch.no_grad():
        fast(x)
        first = fast.last_run
        fast(x + 1)
    assert first.bytes_sent - fast.last_run.bytes_sent >= weights
    assert x.nbytes <= fast.last_run.bytes_sent <= 1.5 * x.nbytes
    assert fast.last_run.remote_fraction == 1
    assert set(first.jobs_by_worker) == {worker.name for worker in cluster.workers()}


def fused_adam(model):
    model(torch.randn(1, 3, 8, 8)).sum().backward()
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


CHANGES = {
    "fused Adam": fused_adam,
    ".data": lambda model: model[0].weight.data.mul_(2),
    "one element through NumPy": lambda model: model[0].weight.detach().numpy().put(50, 9),
    "a new .data": lambda model: setattr(model[0].weight, "data", model[0].weight.data + 1),
    "a new parameter": lambda model: setattr(model[4], "bias", nn.Parameter(torch.ones(2))),
    "a buffer": lambda model: model[1].running_mean.numpy().fill(1),
    "load_state_dict": lambda model: model.load_state_dict(small_cnn(norm=True).state_dict()),
    "an attribute": lambda model: setattr(model[1], "eps", 1.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_weight_that_changed_is_never_stale(cluster, name):
    model, x = small_cnn(norm=True).float().eval(), torch.randn(4, 3, 8, 8)
    fast = ap.distribute(model, cluster, split="batch", tile=1)
    with torch.no_grad():
        before = fast(x)
    CHANGES[name](model)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
        assert not torch.allclose(before, model(x))


def test_only_the_weights_that_changed_travel(cluster, pinned):
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(conv(3, 64, 7)), conv(64, 1, 1))
    fast, x = ap.distribute(model, cluster, split="batch"), randn(2, 3, 4, 4)
    fast(x)
    model[1].weight.data += 1
    torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert fast.last_run.bytes_sent < model[0].weight.nbytes / 10


def test_in_a_channel_split_each_filter_travels_once(cluster, pinned):
    model, x = conv(32, 256, 5), randn(1, 32, 3, 3)
    run = check(model, cluster, x, split="channel")
    assert run.bytes_sent < 1.1 * model.weight.nbytes
    assert run.bytes_received < 1.1 * model.weight.nbytes
    assert list(run.jobs_by_worker.values()) == [2, 2]


def test_a_narrow_wire_halves_the_traffic_and_refuses_to_overflow(cluster, pinned):
    model, x = small_cnn().float(), torch.randn(4, 3, 64, 64)
    close = {"rtol": 0.01, "atol": 0.5}
    full = check(copy.deepcopy(model), cluster, x, split="batch", tolerance=close)
    half = check(model, cluster, x, split="batch", wire=torch.float16, tolerance=close)
    assert half.bytes_sent < 0.55 * full.bytes_sent
    assert half.bytes_received < 0.55 * full.bytes_received
    fast = ap.distribute(model, cluster, split="batch", wire=torch.float16)
    with pytest.raises(ap.Error, match=r"overflows wire=torch\.float16"):
        fast(x * 1e6)
    model[3].bias.data += 1e6
    with pytest.raises(ap.Error, match=r"overflows wire=torch\.float16"):
        fast(x)
