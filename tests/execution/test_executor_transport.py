"""The same tiles on another system's Executor."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import add_package as ap
from add_package.execution import executor_worker
from support import SPLITS, check, conv, randn, randomize, small_cnn, wait_until


@pytest.mark.parametrize("split", SPLITS)
def test_dask_computes_the_tiles_and_the_master_the_barriers(dask, split, pinned):
    model = randomize(small_cnn(norm=True).append(nn.GroupNorm(1, 2).double()))
    run = check(model, dask.get_executor(), randn(4, 3, 16, 16), split=split)
    assert ("batch_norm" in run.on_master) == (split != "channel")
    assert run.retries == 0


@torch.no_grad()
def test_dask_gets_the_weights_once_per_worker(dask, pinned):
    model, x = conv(256, 256), randn(12, 256, 3, 3)
    fast = ap.distribute(model, dask, split="batch", tile=1)
    served = set()

    def call():
        torch.testing.assert_close(fast(x), model(x))
        served.update(fast.last_run.jobs_by_worker)
        return len(served) == 2

    def fetched(dask_worker):
        return sum(entry["total"] for entry in dask_worker.transfer_incoming_log)

    wait_until(call)
    before = sum(dask.run(fetched).values())
    for _ in range(3):
        dask.amm.run_once()  # It drops replicas.
        call()
        assert fast.last_run.bytes_sent < 2 * x.nbytes
    assert sum(dask.run(fetched).values()) - before < model.weight.nbytes


def test_weights_that_dask_has_lost_are_scattered_again_and_backward_needs_no_wrapper(dask):
    model, x = conv(), randn(2, 3, 4, 4)
    fast = ap.distribute(model, dask, split="batch")
    fast(x)
    dask.cancel(list(fast._add_package._transport._scattered.values()))
    dask.run(lambda: executor_worker._handler.cache_clear())
    out = fast(x)
    del fast
    ours, plain = (torch.autograd.grad(y.sum(), model.weight) for y in (out, model(x)))
    torch.testing.assert_close(ours, plain)


def test_any_executor_serves_and_its_errors_are_named():
    with ThreadPoolExecutor(3) as threads:
        assert check(small_cnn(norm=True), threads, randn(6, 3, 8, 8), split="batch").jobs >= 6
        fast = ap.distribute(nn.MaxUnpool2d(2), threads, split="batch")
        with pytest.raises(ap.Error, match="failed on the ThreadPoolExecutor"):
            fast(randn(2, 1, 2, 2), torch.full((2, 1, 2, 2), 99))


def test_an_executor_from_options_is_the_cluster_itself(cluster):
    run = check(small_cnn(norm=True), cluster.options(retries=1), randn(4, 3, 8, 8), split="batch")
    assert run.jobs_by_worker.keys() <= {worker.name for worker in cluster.workers()}
