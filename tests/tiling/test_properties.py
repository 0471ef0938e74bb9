"""Random layers, graphs, shapes and tiles against plain PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn

import add_package as ap
from exchange_fixtures import exchanging
from in_process_cluster import InProcessCluster
from support import SPLITS, Net, check, outcome, randn, randomize

CHANNELS = 4


def ints(low, high, count):
    return st.tuples(*[st.integers(low, high)] * count)


@st.composite
def convolutions(draw, rank, width=CHANNELS):
    kernel, stride, dilation = (draw(ints(1, high, rank)) for high in (4, 3, 3))
    options = {"groups": draw(st.sampled_from([1, 2, 4])), "bias": draw(st.booleans())}
    options |= {"padding": draw(ints(0, 4, rank)), "dilation": dilation}
    if draw(st.booleans()):
        options["padding_mode"] = draw(
            st.sampled_from(["zeros"] * 3 + ["reflect", "replicate", "circular"])
        )
        if draw(st.integers(0, 4)) == 0:
            stride, options["padding"] = 1, "same"
        return getattr(nn, f"Conv{rank}d")(width, width, kernel, stride, **options)
    options["output_padding"] = [draw(st.integers(0, step - 1)) for step in stride]
    return getattr(nn, f"ConvTranspose{rank}d")(width, width, kernel, stride, **options)


@st.composite
def pools(draw, rank):
    kernel, stride, ceil = draw(ints(1, 4, rank)), draw(ints(1, 4, rank)), draw(st.booleans())
    padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
    kind = draw(st.sampled_from(["MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool"]))
    layer = getattr(nn, f"{kind}{rank}d")
    if kind == "MaxPool":
        return layer(kernel, stride, padding, draw(ints(1, 2, rank)), ceil_mode=ceil)
    if kind == "AvgPool":
        return layer(kernel, stride, padding, ceil, draw(st.booleans()))
    return layer(draw(ints(1, 9, rank)))


@st.composite
def resizes(draw, rank):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    mode = draw(st.sampled_from(["nearest", "nearest-exact", *smooth]))
    corners = draw(st.booleans()) if mode in smooth else None
    if draw(st.booleans()):
        return nn.Upsample(draw(ints(1, 20, rank)), mode=mode, align_corners=corners)
    scales = tuple(draw(st.sampled_from([0.5, 1, 1.25, 1.5, 2, 3])) for _ in range(rank))
    return nn.Upsample(scale_factor=scales, mode=mode, align_corners=corners)


@st.composite
def crops(draw, rank):
    starts, steps, pads = (
        draw(ints(0, 2, rank)),
        draw(ints(1, 2, rank)),
        draw(ints(-1, 3, 2 * rank)),
    )
    index = (..., *(slice(start, None, step) for start, step in zip(starts, steps, strict=True)))
    return Net(lambda self, x: F.pad(x[index], pads, value=0.25))


def rolls(rank):
    dims = tuple(range(-rank, 0))
    return ints(-9, 9, rank).map(lambda shifts: Net(lambda self, x: x.roll(shifts, dims)))


def norms(rank):
    batch_norm = getattr(nn, f"BatchNorm{rank}d")
    return st.sampled_from(
        [
            lambda: batch_norm(CHANNELS, eps=0.1),
            lambda: batch_norm(CHANNELS).eval(),
            lambda: nn.GroupNorm(2, CHANNELS, eps=0.1),
            lambda: getattr(nn, f"InstanceNorm{rank}d")(CHANNELS, eps=0.1, affine=True),
            lambda: Net(lambda self, x: x * x.mean(list(range(2, x.dim())), True).sigmoid()),
            lambda: Net(lambda self, x: x.movedim(1, -1).softmax(-1).movedim(-1, 1)),
            nn.SiLU,
            nn.Tanh,
        ]
    ).map(lambda make: make())


def layers(rank):
    return st.one_of(kind(rank) for kind in (convolutions, pools, resizes, crops, rolls, norms))


def run_graph(self, x):
    values = [x]
    for layer, (source, skip, joint) in zip(self.layers, self.wiring, strict=True):
        y, other = layer(values[-1 - source % len(values)]), values[skip % len(values)]
        if joint:
            other = other if other.shape == y.shape else F.interpolate(other, y.shape[2:])
            y = [y + other, y * other, torch.cat([y[:, :1], other[:, 1:]], 1)][joint - 1]
        values.append(y)
    return values[-1], values[self.second_output % len(values)] * 2


def check_random(cluster, data, rank, model, splits=(*SPLITS, "space", "space")):
    shape = data.draw(ints(1, [60, 24, 9][rank - 1], rank), label="size")
    x = randn(data.draw(st.integers(1, 4), label="samples"), CHANNELS, *shape)
    split = data.draw(st.sampled_from(splits))
    sizes = ints(3, 12, rank) if split == "space" else st.integers(1, 3)
    model = randomize(model.double())
    try:
        with torch.no_grad():
            outputs = model(x)
    except (RuntimeError, ValueError):
        assume(False)
    # A dilated window that sees only padding makes PyTorch's backward write out of bounds.
    assume(all(0 < y.numel() < 50_000 and y.isfinite().all() for y in outputs))
    check(model, cluster, x, split=split, tile=data.draw(st.none() | sizes, label="tile"))


@given(st.data(), st.integers(1, 3))
def test_a_convolution_is_exact(in_process, data, rank):
    check_random(in_process, data, rank, data.draw(convolutions(rank)))


@given(st.data(), st.integers(1, 3))
def test_pooling_and_resizing_are_exact(in_process, data, rank):
    check_random(in_process, data, rank, data.draw(pools(rank) | resizes(rank)))


def random_graph(data, rank):
    chosen = [data.draw(convolutions(rank)), *data.draw(st.lists(layers(rank), max_size=5))]
    wire = st.tuples(st.sampled_from([0, 0, 0, 1]), st.integers(0, 5), st.integers(0, 3))
    wiring, second = [data.draw(wire) for _ in chosen], data.draw(st.integers(1, 6))
    return Net(run_graph, layers=nn.ModuleList(chosen), wiring=wiring, second_output=second)


@given(st.data(), st.sampled_from([1, 2, 2, 3]))
def test_a_random_graph_is_exact(in_process, data, rank):
    check_random(in_process, data, rank, random_graph(data, rank))


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_random_graph_is_exact_wherever_its_tiles_exchange(workers):
    @given(st.data(), st.sampled_from([1, 2, 2, 3]))
    def test(data, rank):
        ends = data.draw(st.none() | st.lists(st.booleans(), min_size=1, max_size=8), label="ends")
        grid = data.draw(st.integers(1, 5), label="tiles"), data.draw(ints(1, 4, workers))
        with exchanging(ends and (lambda place: ends[place % len(ends)]), *grid):
            check_random(cluster, data, rank, random_graph(data, rank), ["space"])

    with InProcessCluster(workers) as cluster:
        test()


@given(st.data(), st.sampled_from([2, 2, 3]), st.booleans())
def test_the_channels_last_kernels_of_float32_are_sound(cluster, pinned, data, rank, training):
    """Users do not ask for these kernels, so their faults are ours.

    A faulty one may kill its process, so this test and the next have real workers.
    """
    width = data.draw(st.sampled_from([4, 8, 12, 20, 32]))
    pair = [data.draw(convolutions(rank, width)) for _ in range(2)]
    model = nn.Sequential(pair[0], nn.Tanh(), pair[1])
    x = torch.randn(
        data.draw(st.integers(1, 5)), width, *data.draw(ints(5, 30 if rank == 2 else 7, rank))
    )
    try:
        expected = outcome(model.double(), model, [x.double()])
    except RuntimeError:
        assume(False)
    twin = copy.deepcopy(model).float()
    twin.zero_grad()
    fast = ap.distribute(twin, cluster, split=data.draw(st.sampled_from(SPLITS)))
    with torch.set_grad_enabled(training):
        actual = outcome(twin, fast, [x])
    for name in actual if training else ["outputs"]:
        torch.testing.assert_close(
            actual[name], expected[name], rtol=1e-3, atol=1e-2, check_dtype=False
        )
    assert (fast.last_run.remote_fraction, fast.last_run.retries) == (1, 0)


def test_a_narrow_strided_shortcut_trains_in_float32(cluster, pinned):
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 1, 2), nn.ConvTranspose2d(16, 8, 1, 2)
    )
    close = {"rtol": 1e-3, "atol": 1e-2}
    assert (
        check(model, cluster, torch.randn(16, 3, 58, 58), split="batch", tolerance=close).retries
        == 0
    )
