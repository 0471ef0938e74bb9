"""Inputs and activations that are larger than a worker's memory, or than the master's."""

import sys

import psutil
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.planning.profiler import profiler_of
from support import check, conv, randn, small_cnn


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


@pytest.mark.parametrize("room", [10**6, 10**10])
def test_an_input_that_the_master_cannot_hold_is_tiled_though_staying_is_quicker(
    cluster, pin_plan, room
):
    pin_plan(master=1e18, room=room)
    run = check(nn.Sequential(conv(3, 32), conv(32, 32)), cluster, randn(1, 3, 96, 96), remote=None)
    assert run.remote_fraction == (room < 10**7)


def test_a_worker_keeps_what_fits_and_recomputes_the_rest(monkeypatch, pinned, fused):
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
