"""Inputs and activations that are larger than a worker's memory, or than the master's."""

import sys
import tracemalloc

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.api import infer_into
from add_package.bench.models import UNet
from add_package.planning.profiler import profiler_of
from support import EXACT, Net, check, conv, randn, randomize, small_cnn


def limit(cluster, size):
    for worker in cluster.workers():
        profiler_of(cluster._queue).limit_memory(worker.name, size)


@pytest.mark.parametrize(
    "options", [{"split": "space"}, {"split": "space", "tile": 999}, {"split": "batch"}]
)
def test_tiles_fit_the_workers_memory(master, options, pinned):
    limit(master, 1_500_000)
    x = randn(24, 3, 40, 40) if options["split"] == "batch" else randn(1, 3, 256, 256)
    run = check(small_cnn(), master, x, **options)
    assert run.jobs > 8
    assert run.bytes_sent < 3 * x.nbytes


def test_when_the_smallest_tile_does_not_fit_the_error_has_both_sizes(master):
    limit(master, 1_000_000)
    fast = ap.distribute(conv(), master, split="batch")
    with pytest.raises(ap.Error, match=r"smallest tile needs \d+\.\d MB, and \S+ has 1\.0 MB"):
        fast(randn(2, 3, 256, 256))


def test_auto_stays_local_when_no_tile_fits(master):
    limit(master, 100_000)
    run = check(
        nn.Sequential(conv(3, 128), conv(128, 128)), master, randn(8, 3, 16, 16), remote=None
    )
    assert "smallest tile needs" in run.on_master["conv2d"]


def test_a_worker_keeps_what_fits_and_recomputes_the_rest(monkeypatch, pinned):
    monkeypatch.setenv("ADD_PACKAGE_MEMORY", "2MB")
    with ap.local(1, device="cpu") as cluster:
        for norm in (False, True):
            run = check(small_cnn(norm), cluster, randn(1, 3, 200, 200), split="space")
            assert (run.retries, run.jobs > 8) == (0, True)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's memory")
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_tiles_shrink_after_a_real_out_of_memory_error(master, when, pinned):
    layers = conv(2, 64, 1), nn.ReLU(), conv(64, 2, 1)
    model, x = nn.Sequential(*layers).float(), torch.randn(1, 2, 1200, 1200)
    fast = ap.distribute(model, master, split="space", tile=1200)
    fast(x[..., :64, :64]).sum().backward()
    model.zero_grad()
    processes = [psutil.Process(worker.pid) for worker in master.workers()]

    def squeeze(*_):
        for process in processes:
            size = process.memory_info().vms + (300 << 20)
            process.rlimit(psutil.RLIMIT_AS, (size, psutil.RLIM_INFINITY))

    try:
        if when == "forward":
            squeeze()
        out = fast(x)
        assert (fast.last_run.jobs > 1) == (when == "forward")
        if when == "backward":
            squeeze()
        gradients = torch.autograd.grad(out.square().mean(), model.parameters())
    finally:
        for process in processes:
            process.rlimit(psutil.RLIMIT_AS, (psutil.RLIM_INFINITY,) * 2)
    assert fast.last_run.jobs > 4
    expected = model(x)
    torch.testing.assert_close(out, expected)
    plain = torch.autograd.grad(expected.square().mean(), model.parameters())
    torch.testing.assert_close(gradients, plain, rtol=1e-2, atol=1e-4)
    assert [process.pid for process in processes] == [worker.pid for worker in master.workers()]


class Watched:
    """An array that notes the largest piece that was read or written."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.largest = array, array.shape, array.dtype, 0

    def __getitem__(self, region):
        self.largest = max(self.largest, self.array[region].size)
        return self.array[region]

    def __setitem__(self, region, piece):
        self.largest = max(self.largest, piece.size)
        self.array[region] = piece


def open_array(kind, path, shape, dtype):
    if kind == "memmap":
        return np.memmap(path, dtype, "w+", shape=shape)
    return pytest.importorskip("zarr").open(
        path, mode="w", shape=shape, dtype=dtype, chunks=(37,) * len(shape)
    )


@pytest.mark.parametrize("kind", ["memmap", "zarr"])
@pytest.mark.parametrize("tile", [16, 128], ids=["several runs", "one run"])
def test_infer_into_reads_and_writes_tile_by_tile(cluster, tmp_path, monkeypatch, kind, tile):
    monkeypatch.setattr(infer_into, "_SMALL_BYTES", 1000)
    monkeypatch.setattr(infer_into, "_RELEASE_BYTES", 1000)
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
    tracemalloc.start()
    ap.infer_into(fast, source, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < source.nbytes * 0.75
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
    monkeypatch.setattr(infer_into, "_SMALL_BYTES", 1000)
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
    monkeypatch.setattr(infer_into, "_SMALL_BYTES", 1000)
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
