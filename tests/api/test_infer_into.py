"""`infer_into` keeps its arrays, and large values between runs, out of the master's memory."""

import copy
import errno
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.api.arrays import scratch, views
from add_package.bench.models import UNet
from add_package.execution.feedback import TileTooLarge
from add_package.execution.passes import Passes
from array_fixtures import Watched, assert_holds, blank, infer
from support import EXACT, Net, conv, randn, randomize, small_cnn, traced_memory


def open_array(kind, path, shape, dtype):
    if kind == "memmap":
        return np.memmap(path, dtype, "w+", shape=shape)
    return pytest.importorskip("zarr").open(
        path, mode="w", shape=shape, dtype=dtype, chunks=(37,) * len(shape)
    )


@pytest.mark.parametrize("kind", ["memmap", "zarr"])
@pytest.mark.parametrize("tile", [16, 128], ids=["small tiles", "large tiles"])
def test_infer_into_reads_and_writes_tile_by_tile(cluster, tmp_path, monkeypatch, kind, tile):
    monkeypatch.setattr(views, "_SMALL_BYTES", 1000)
    monkeypatch.setattr(scratch, "_RELEASE_BYTES", 1000)
    model = randomize(UNet(2, depth=2).double().eval())
    image = np.random.default_rng(0).integers(0, 999, (tile * 3, tile * 2)).astype(">u2")
    source = open_array(kind, tmp_path / "source", image.shape, image.dtype)
    source[:] = image
    out = open_array(kind, tmp_path / "out", (1, *image.shape), "f8")
    fast = ap.distribute(model, cluster, split="space", tile=tile)
    watched = Watched(source), Watched(out)
    for arrays in (watched, (source, out)):
        out[:] = 0
        ap.infer_into(fast, *arrays)
        expected = model(torch.tensor(image.astype(float))[None, None])[0]
        torch.testing.assert_close(torch.tensor(out[:]), expected, **EXACT)
    assert all(0 < array.largest < image.size / 2 for array in watched)
    assert (fast.last_run.remote_fraction, fast.last_run.on_master) == (1, {})


def test_the_master_holds_neither_array_even_with_a_barrier(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("add_package.execution.dispatch._WINDOW_BYTES", 1 << 20)
    model = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.InstanceNorm2d(2), nn.Conv2d(2, 1, 1))
    source, out = (open_array("memmap", tmp_path / name, (1, 1, 2048, 2048), "f4") for name in "ab")
    source[:] = np.random.default_rng(0).random(source.shape, np.float32)
    fast = ap.distribute(model, cluster, split="space", tile=256)
    ap.infer_into(fast, source[..., :9, :9], np.empty((9, 9)))
    with traced_memory() as peak:
        ap.infer_into(fast, source, out)
        assert peak() < source.nbytes * 0.75
    torch.testing.assert_close(torch.tensor(out), model(torch.tensor(source)), rtol=1e-3, atol=1e-3)


def test_infer_into_takes_batches_heads_and_small_ops_on_the_master(cluster):
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), Net(lambda _, x: x.detach().histc(2) * x)
    model, x, out = (
        nn.Sequential(small_cnn(), *head),
        randn(40, 3, 8, 8),
        torch.empty(40, 2).double(),
    )
    fast = ap.distribute(model, cluster)
    ap.infer_into(fast, x.numpy(), out)
    torch.testing.assert_close(out, model(x), **EXACT)
    assert (fast.last_run.remote_fraction, list(fast.last_run.on_master)) == (1, ["histc"])


def test_infer_into_keeps_large_values_outside_across_a_small_op_on_the_master(
    cluster, monkeypatch
):
    monkeypatch.setattr(views, "_SMALL_BYTES", 1000)
    seen = []

    def gated(self, x):
        y = self.conv(x)
        seen[:] = y, y.mean((2, 3), keepdim=True)
        return self.conv(y * seen[1].detach().histc(1)) - x

    model, x, out = Net(gated, conv=conv()), randn(1, 3, 20, 20), np.empty((3, 20, 20))
    ap.infer_into(ap.distribute(model, cluster, split="space", tile=8), x, out)
    large, small = seen
    torch.testing.assert_close(torch.tensor(out), model(x)[0], **EXACT)
    torch.testing.assert_close(small, seen[1], **EXACT)
    with pytest.raises(ap.Error, match="out of the master's memory"):
        large.tolist()


@pytest.mark.parametrize("kind", ["memmap", "zarr"])
def test_infer_into_refuses_two_handles_on_one_file(cluster, tmp_path, kind):
    source = open_array(kind, tmp_path / "both", (3, 9, 9), "f8")
    with pytest.raises(ap.Error, match="out is source"):
        ap.infer_into(
            ap.distribute(conv(), cluster),
            source,
            open_array(kind, tmp_path / "both", (3, 9, 9), "f8"),
        )


def test_infer_into_refuses_before_it_writes(cluster, monkeypatch):
    monkeypatch.setattr(views, "_SMALL_BYTES", 1000)
    source, out = np.ones((2, 3, 16, 16)), np.zeros((2, 3, 16, 16))
    cases = {
        r"out has the shape \(2, 3, 16, 16\), and the model's result \(2, 2, 8, 8\)": small_cnn(),
        r"Call model\.eval\(\)": nn.BatchNorm2d(3).double(),
        "must run on the master": Net(lambda self, x: self.conv(x).histc(2), conv=conv()),
        "returns a tuple": Net(lambda self, x: (self.conv(x),), conv=conv()),
    }
    for message, model in cases.items():
        with pytest.raises(ap.Error, match=message):
            ap.infer_into(ap.distribute(model, cluster), source, out)
    fast = ap.distribute(conv(), cluster)
    frozen = np.broadcast_to(0.0, out.shape)
    for message, arrays in {
        "read-only": (source, frozen),
        "out is source": (out, out[:]),
        "is a list": ([], out),
    }.items():
        with pytest.raises(ap.Error, match=message):
            ap.infer_into(fast, *arrays)
    assert not out.any()


@pytest.mark.parametrize("small_bytes", [1000, 1 << 20], ids=["in files", "in memory"])
def test_values_between_runs_keep_their_layout_and_end_with_their_last_use(
    in_process, monkeypatch, small_bytes, fused
):
    monkeypatch.setattr(views, "_SMALL_BYTES", small_bytes)
    seen, alive, forward = [], [], Passes.forward

    def watched(self, inputs, strides, outputs):
        gc.collect()
        for array in inputs.values():
            if isinstance(array, views.Intermediate):
                assert array[np.s_[:, :, :4, :4]].stride(1) == 1
                seen.append(weakref.ref(array))
        alive.append(sum(ref() is not None for ref in seen))
        return forward(self, inputs, strides, outputs)

    monkeypatch.setattr(Passes, "forward", watched)
    model = nn.Sequential(*(nn.Conv2d(3, 3, 7, padding=3) for _ in range(4)))
    x, out = torch.randn(1, 3, 24, 24), torch.empty(3, 24, 24)
    infer(in_process, model, x, out)
    torch.testing.assert_close(out, model(x)[0])
    assert alive == [0, 1, 1, 1]


def test_a_run_that_is_planned_again_midway_leaves_every_chunk_right(in_process, monkeypatch):
    zarr, forward, failed = pytest.importorskip("zarr"), Passes.forward, []

    def fails_once(self, inputs, strides, outputs):
        if failed:
            return forward(self, inputs, strides, outputs)
        for target in outputs.values():
            target[np.s_[0:1, 0:3, 0:13, 0:15]] = torch.zeros(1, 3, 13, 15).double()
        failed.append(True)
        raise TileTooLarge

    monkeypatch.setattr(Passes, "forward", fails_once)
    model, x = conv(), randn(1, 3, 24, 24)
    out = zarr.create_array({}, shape=(3, 24, 24), chunks=(3, 10, 10), dtype="f8")
    infer(in_process, model, x, out)
    assert failed
    assert_holds(out, model(x)[0])


def test_a_result_that_the_model_keeps_is_not_rounded_by_out(in_process):
    def keeping(self, x):
        self.kept = self.conv(x)
        self.wide = self.kept[:, :1].expand(-1, 5, -1, -1)
        return self.kept

    model, x = Net(keeping, conv=conv()), randn(1, 3, 20, 20)
    infer(in_process, model, x, np.zeros((3, 20, 20), "int8"))
    torch.testing.assert_close(model.kept, model.conv(x), **EXACT)
    torch.testing.assert_close(model.wide[:, 4], model.conv(x)[:, 0], **EXACT)


def with_no_rule(self, x):
    y = self.conv(x)
    return self.conv(y * y.detach().histc(2)[0])


def test_a_wrong_out_is_refused_unread_even_if_the_model_needs_values(in_process):
    source = Watched(randn(3, 20, 20).numpy())
    with pytest.raises(ap.Error, match=r"\(3, 20, 21\), and the model's result \(1, 3, 20, 20\)"):
        infer(in_process, Net(with_no_rule, conv=conv()), source, blank(3, 20, 21))
    assert not source.reads


def test_a_rehearsal_leaves_no_trace_in_the_model_or_the_generator(in_process):
    def stateful(self, x):
        y = with_no_rule(self, x)
        self.calls += 1
        self.cache.setdefault("scale", y.abs().max().item())
        self.history.append(y.sum().item())
        self.total.add_(self.history[-1] + 1)
        return y * self.cache["scale"] + self.total + torch.rand(()) + sum(self.history)

    model = Net(stateful, conv=conv(), calls=0, cache={}, history=[], total=randn())
    twin, x, out = copy.deepcopy(model), randn(1, 3, 20, 20), blank(3, 20, 20)
    torch.manual_seed(1)
    infer(in_process, model, x, out)
    torch.manual_seed(1)
    assert_holds(out, twin(x)[0])
    assert model.calls == 1


def test_hooks_see_only_real_values(in_process):
    model, x, seen = conv(), randn(1, 3, 20, 20), []
    model.register_forward_hook(lambda module, args, y: seen.append(y.sum().item()))
    infer(in_process, model, x, blank(3, 20, 20))
    model(x)
    assert seen == [pytest.approx(seen[-1])] * 2


@pytest.mark.parametrize("how", ["shape", "error"])
def test_made_up_values_refuse_nothing_that_real_ones_allow(in_process, how):
    def choosy(self, x):
        y = self.conv(x)
        assert how == "shape" or y.max() > 100
        return y[y > 1] if how == "shape" else y

    model, x = Net(choosy, conv=conv()), 1000 * randn(1, 3, 20, 20)
    out = blank(*model(x).shape)
    infer(in_process, model, x, out)
    assert_holds(out, model(x))


def test_a_full_disk_is_named(in_process, monkeypatch, fused):
    def full(file, size):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(views, "_SMALL_BYTES", 1000)
    monkeypatch.setattr("add_package.system.reserve", full)
    model = nn.Sequential(conv(kernel=7), conv(kernel=7))
    with pytest.raises(ap.Error, match=r"No space left on device\. Set TMPDIR"):
        infer(in_process, model, randn(3, 24, 24), blank(3, 24, 24))
