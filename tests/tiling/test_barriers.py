"""Statistics across tiles, and dropout."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap
from add_package.bench.models import resnet18
from add_package.execution.passes import Passes
from faults import at_phase, kill_all
from forward_cases import calls_of
from op_cases import between_convolutions, over_channels
from support import (
    EXACT,
    SPLITS,
    Net,
    check,
    client,
    conv,
    master_key,
    outcome,
    randn,
    randomize,
    small_cnn,
    wait_until,
)


@pytest.mark.parametrize("split", SPLITS)
def test_resnet_trains_exactly(cluster, split):
    run = check(randomize(resnet18(width=4).double()), cluster, randn(5, 3, 67, 45), split=split)
    assert run.on_master == {}


def test_statistics_cover_the_pixels_that_no_output_needs(in_process):
    check(small_cnn(norm=True), in_process, randn(2, 3, 7, 7), split="space", tile=4)
    model = Net(
        lambda self, x: self.norm(self.a(x))[..., 2:4, :3], a=conv(), norm=nn.GroupNorm(1, 3)
    )
    check(model.double(), in_process, randn(2, 3, 12, 12), split="space", tile=4)


def test_running_statistics_are_updated_even_if_the_result_is_dropped(in_process):
    model = Net(lambda self, x: (self.body(x), x)[1], body=small_cnn(norm=True))
    check(model, in_process, randn(4, 3, 8, 8), split="batch")


@pytest.mark.parametrize("split", ["batch", "space"])
def test_a_large_mean_costs_no_precision(in_process, split):
    """A sum of squares would lose every digit of this variance."""
    x = torch.randn(8, 3, 16, 16) + 1e4
    fast = ap.distribute(nn.BatchNorm2d(3), in_process, split=split, tile=4)
    expected = F.batch_norm(x.double(), None, None, training=True)
    torch.testing.assert_close(fast(x).double(), expected, rtol=0, atol=3e-3)
    assert fast.last_run.jobs > 0
    check(nn.BatchNorm2d(3).double(), in_process, randn(8, 3, 16, 16) + 1e5, split=split, tile=4)


STATISTICS = {
    "std": lambda x: x.std((0, 2, 3), keepdim=True),
    "var_mean": lambda x: sum(torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)),
    "norm": lambda x: x.norm(),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, 1, (0, 2, 3), keepdim=True),
    "einsum": lambda x: torch.einsum("bchw,bdhw,bhw->c", x, x.cos(), x[:, 0])[:, None, None],
}


@pytest.mark.parametrize(("split", "tile"), [("batch", 2), ("space", 4)])
@pytest.mark.parametrize("name", STATISTICS)
def test_a_statistic_is_a_barrier_within_one_run(in_process, monkeypatch, name, split, tile):
    runs = calls_of(monkeypatch, Passes, "forward")
    model = Net(lambda self, x: (y := self.a(x)) * STATISTICS[name](y), a=conv())
    check(model, in_process, randn(3, 3, 9, 7), split=split, tile=tile)
    assert [bool(run.program.barriers) for run in runs] == [True]


def test_attention_over_channels_is_one_run_of_strips(in_process, monkeypatch):
    runs, model = calls_of(monkeypatch, Passes, "forward"), between_convolutions(over_channels)
    check(model, in_process, randn(2, 3, 13, 10), split="space", tile=(5, 10))
    assert [(run.program.grid, len(run.program.barriers)) for run in runs] == [((3,), 3)]


@pytest.mark.parametrize("name", ["std", "norm"])
@pytest.mark.parametrize("rows", [4, 9])
def test_a_statistic_of_a_constant_has_pytorchs_gradient(in_process, name, rows):
    x = randn(2, 3, 9, 7)
    x[:, :, :rows] = 0.1 if name == "std" else 0
    model = Net(lambda self, x: x * STATISTICS[name](x * 2))
    check(model, in_process, x, split="space", tile=4)


def test_a_large_mean_costs_a_variance_no_precision(in_process):
    x = torch.randn(2, 3, 16, 16) + 1e4
    fast = ap.distribute(
        Net(lambda self, x: x.relu().var((2, 3))), in_process, split="space", tile=4
    )
    torch.testing.assert_close(fast(x).double(), x.double().var((2, 3)), rtol=1e-3, atol=0)
    assert fast.last_run.jobs == 16


@pytest.mark.parametrize("split", ["batch", "space"])
def test_in_a_training_step_no_inner_activation_travels(cluster, pinned, split):
    model, x = resnet18(width=8), torch.randn(16, 3, 224, 224)
    fast = ap.distribute(model, cluster, split=split)
    fast(x).sum().backward()
    weights, run = sum(p.nbytes for p in model.parameters()), fast.last_run
    statistics = 4000 * run.jobs
    # A tile in space also reads its halo, which in this network is the rest of the image.
    assert run.bytes_sent < x.nbytes * (2 if split == "space" else 1) + weights + statistics
    assert run.bytes_received < 2 * weights + statistics
    assert run.remote_fraction == 1


@pytest.mark.parametrize("split", ["batch", "auto"])
def test_norm_tile_has_the_statistics_of_each_group_of_samples(in_process, pinned, split):
    model, x = randomize(small_cnn(norm=True)), randn(11, 3, 8, 8)
    twin, norms = copy.deepcopy(model), [copy.deepcopy(model[1]) for _ in range(3)]
    for norm in norms:
        norm.weight, norm.bias = model[1].weight, model[1].bias

    def by_groups(x):
        groups = zip(norms, model[0](x).split(4), strict=True)
        return model[2:](torch.cat([norm(group) for norm, group in groups]))

    fast = ap.distribute(twin, in_process, split=split, norm="tile", tile=4)
    actual, expected = outcome(twin, fast, [x]), outcome(model, by_groups, [x])
    sizes = [len(group) for group in x.split(4)]
    for name in ("running_mean", "running_var", "num_batches_tracked"):
        mean = sum(getattr(norm, name) * n for norm, n in zip(norms, sizes, strict=True)) / len(x)
        expected["buffers"][f"1.{name}"] = mean.to(getattr(model[1], name))
    torch.testing.assert_close(actual, expected, **EXACT)
    assert fast.last_run.jobs == (6 if split == "batch" else 0)


def test_norm_tile_has_the_second_derivative_of_each_group_of_samples(in_process):
    model, images = randomize(small_cnn(norm=True)), randn(8, 3, 8, 8)
    twin = copy.deepcopy(model)
    fast = ap.distribute(twin, in_process, split="batch", norm="tile", tile=4)

    def penalized(net, forward):
        x = images.clone().requires_grad_()
        (slope,) = torch.autograd.grad((y := forward(x).tanh()).sum(), x, create_graph=True)
        (slope.square().sum() + y.sum()).backward()
        return x.grad, [p.grad for p in net.parameters()]

    expected = penalized(model, lambda x: torch.cat([model(group) for group in x.split(4)]))
    torch.testing.assert_close(penalized(twin, fast), expected, **EXACT)
    assert fast.last_run.jobs


DROPOUTS = [nn.Dropout, nn.Dropout2d, nn.AlphaDropout, nn.FeatureAlphaDropout]


@pytest.fixture
def hashed_masks(monkeypatch):
    """Every mask counts as too large for the master to draw."""
    monkeypatch.setattr("add_package.tiling.rules.dropout.LARGEST_DRAWN_MASK", 0)
    monkeypatch.setattr("add_package.recording.templates._cache", {})


@pytest.mark.parametrize("split", [*SPLITS, "auto"])
@pytest.mark.parametrize("layer", DROPOUTS)
def test_dropout_has_pytorchs_own_masks(in_process, layer, split):
    model = nn.Sequential(conv(), layer(0.3), conv(), layer(0.6, inplace=True))
    x, remote = randn(3, 3, 9, 7), None if split == "auto" else 1
    for form in (torch.contiguous_format, torch.channels_last):
        model.zero_grad()
        check(model, in_process, x.contiguous(memory_format=form), split=split, remote=remote)


def test_a_mask_travels_as_one_bit_for_each_element(cluster, pinned):
    model, x = nn.Sequential(conv(1, 64), nn.Dropout(), conv(64, 1)), randn(2, 1, 64, 64)
    fast = ap.distribute(model, cluster, split="batch")
    fast(x)
    assert fast.last_run.jobs == 2
    assert fast.last_run.bytes_sent < 1.2 * (x.nbytes + 64 * x.numel() / 8)


def test_the_tile_still_counts_input_pixels_when_a_mask_is_larger_than_the_input(
    in_process, pinned
):
    model = nn.Sequential(conv(), nn.Upsample(scale_factor=4), nn.Dropout(), conv())
    assert check(model, in_process, randn(1, 3, 16, 16), split="space", tile=8).jobs == 4 + 4


@pytest.mark.parametrize("layer", DROPOUTS)
def test_a_hashed_mask_has_pytorchs_distribution(in_process, pinned, hashed_masks, layer):
    x = torch.full((64, 64, 4, 4), 0.7, dtype=torch.float64)
    fast = ap.distribute(layer(0.3), in_process, split="space", tile=2)
    ours, theirs = fast(x), layer(0.3)(x)
    assert fast.last_run.jobs == 4
    torch.testing.assert_close(ours.unique(), theirs.unique(), **EXACT)
    kept = (ours == ours.max()).double()
    assert abs(kept.mean() - 0.7) < 0.03
    per_channel = layer in (nn.Dropout2d, nn.FeatureAlphaDropout)
    assert (kept.std((2, 3)).max() == 0) == per_channel
    for dim in (0, 1) if per_channel else range(4):
        pairs = torch.stack([kept.flatten(), kept.roll(1, dim).flatten()])
        assert abs(torch.corrcoef(pairs)[0, 1]) < 0.06


def test_one_hashed_mask_serves_overlaps_backward_and_replays(cluster, hashed_masks, monkeypatch):
    model, x = nn.Sequential(conv(), nn.Dropout(0.4), conv(kernel=5)), randn(2, 3, 12, 12)
    torch.manual_seed(1)
    mask = ap.distribute(model[1], cluster, split="batch")(torch.ones_like(x))
    expected = outcome(model, lambda x: model[2](model[0](x) * mask), [x])
    for split, tile in (("space", 6), ("batch", 1), ("channel", 1), ("auto", None), ("space", 8)):
        twin = copy.deepcopy(model)
        fired = at_phase(monkeypatch, 1, lambda: kill_all(cluster)) if tile == 8 else None
        actual = outcome(twin, ap.distribute(twin, cluster, split=split, tile=tile), [x])
        torch.testing.assert_close(actual, expected, **EXACT)
    assert fired


def test_a_call_with_a_hashed_mask_never_goes_straight_to_the_model(in_process, hashed_masks):
    model, x = nn.Sequential(conv(), nn.Dropout()).eval(), randn(2, 3, 6, 6)
    stays, spreads = (ap.distribute(model, in_process, split=split) for split in ("auto", "batch"))
    stays(x), model[1].train()
    results = [(torch.manual_seed(0), fast(x))[1] for fast in (stays, stays, spreads)]
    torch.testing.assert_close(results[:2], results[2:] * 2, **EXACT)
    assert stays.last_run.jobs == 0 < spreads.last_run.jobs


def test_each_dropout_draws_anew_and_eval_turns_it_off(in_process):
    model = Net(lambda self, x: [F.dropout(x, 0.5, self.training) for _ in range(2)])
    fast, x = ap.distribute(model, in_process, split="batch"), torch.ones(4, 3, 8, 8)
    masks = [*fast(x), *fast(x)]
    assert len({mask.numpy().tobytes() for mask in masks}) == 4
    assert fast.last_run.jobs > 0
    assert all(torch.equal(y, x) for y in fast.eval()(x))


def test_a_forward_without_a_backward_is_let_go_of(cluster):
    fast = ap.distribute(small_cnn(norm=True), cluster, split="batch")
    y, store = fast(randn(4, 3, 8, 8)), cluster._queue._jobs.blobs
    hold = y.grad_fn.segment._passes._lineage._blobs.run.digest
    published = lambda: client(cluster._address).get(master_key(cluster, "live"))  # noqa: E731
    assert hold in published()
    del y
    wait_until(lambda: hold not in published())
    assert not store._inputs
