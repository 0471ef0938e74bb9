"""Uses each public name, argument and attribute of release 0.1.0, on the cluster of `up`.

python public_names.py CLUSTER_URL REDIS_URL
"""

import concurrent.futures
import copy
import os
import sys

import joblib
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import add_package as ap

EXACT = {"rtol": 1e-6, "atol": 1e-9}


class Model(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 3))
        self.double().eval()

    def forward(self, x, scale=1):
        return scale * super().forward(x)

    def predict(self, x):
        return self(x).argmax(1)


def clusters(cluster, url):
    assert isinstance(cluster, ap.Cluster) and isinstance(cluster, concurrent.futures.Executor)
    workers = cluster.workers()
    assert [(w.host, w.device) for w in workers] == [("laptop2", "cpu")] * 2
    assert cluster.submit(os.getpid).result() in {worker.pid for worker in workers}
    assert all(worker.name in cluster._repr_html_() for worker in workers)
    other = ap.connect(url=url)
    assert {w.name for w in other.workers()} == {w.name for w in workers}
    other.shutdown(wait=True, cancel_futures=True)


def wrappers(cluster, model, x):
    for options in (
        {"split": "auto", "tile": None, "norm": "exact", "wire": None},
        {"split": "none"},
        {"split": "batch", "tile": 1},
        {"split": "space", "tile": 8},
        {"split": "space", "tile": (8, 6)},
        {"split": "channel", "tile": 2},
        {"split": "batch", "norm": "tile", "tile": 2},
        {"split": "batch", "wire": torch.float16},
        {"split": "batch", "wire": torch.bfloat16},
    ):
        fast = ap.distribute(model=model, cluster=cluster, **options)
        tolerance = {"rtol": 0, "atol": 0.05} if options.get("wire") else EXACT
        torch.testing.assert_close(fast(x, scale=2), model(x, scale=2), **tolerance)
        assert fast.last_run.remote_fraction == 1 or options["split"] in ("auto", "none")

    fast = ap.distribute(model, split="batch")
    assert isinstance(fast, nn.Module) and fast.to("cpu").train().eval() is fast
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert fast.state_dict().keys() == model.state_dict().keys()
    assert torch.equal(fast.predict(x), model.predict(x)) and fast.last_run.jobs
    torch.save(fast, "fast.pt")
    for twin in (copy.deepcopy(fast), torch.load("fast.pt", weights_only=False)):
        torch.testing.assert_close(twin(x), model(x), **EXACT)
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        fast = ap.distribute(model, other, split="batch")
        torch.testing.assert_close(fast(x), model(x), **EXACT)
        assert fast.last_run.jobs


def reports(cluster, model, x):
    fast = ap.distribute(model, cluster, split="space", tile=8)
    fast(x).sum().backward()
    run = fast.last_run
    assert run.jobs == sum(run.jobs_by_worker.values()) > 0
    assert set(run.jobs_by_worker) <= {worker.name for worker in cluster.workers()}
    assert min(run.bytes_sent, run.bytes_received, run.seconds) > 0 and run.retries >= 0
    assert (run.remote_fraction, run.on_master) == (1, {})
    assert "laptop2" in str(run) and "laptop2" in run._repr_html_()
    run.save_trace(path="trace.json")

    report = ap.verify(fast, x, scale=2)
    assert report and report.ok and report.remote_fraction == 1
    assert max(report.output_difference, report.gradient_difference) < 1e-9
    plan = ap.explain(fast, x, scale=2)
    assert isinstance(plan, str) and min(plan.seconds, plan.local_seconds) > 0
    out = np.zeros((2, 12, 12))
    ap.infer_into(fast=fast, source=x[0].numpy(), out=out)
    torch.testing.assert_close(torch.tensor(out), model(x)[0], **EXACT)


def training(cluster, x):
    """An epoch this short is the plain loop."""
    model, loss_fn = Model(), nn.MSELoss()
    twin, loader = copy.deepcopy(model).train(), DataLoader(TensorDataset(x, x[:, :2, 4:, 4:]), 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loss = ap.train_epoch(
        model=model,
        loader=loader,
        loss_fn=loss_fn,
        optimizer=optimizer,
        cluster=cluster,
        scheduler=scheduler,
    )
    assert loss == pytest.approx(loss_fn(twin(x), x[:, :2, 4:, 4:]).item())
    assert scheduler.get_last_lr() == [0.05]
    assert ap.train_epoch(model, loader, loss_fn, optimizer, cluster) < loss


def tasks(cluster):
    future = cluster.submit(lambda values, fn: fn(values), cluster.put(value=[1, 2, 3]), fn=sum)
    assert future.result() == 6 and not future.cancel()
    assert list(cluster.map(pow, [2, 3, 4], [2, 2, 2], timeout=200, chunksize=2)) == [4, 9, 16]
    patient = cluster.options(retries=1, time_limit=200, gpu=False)
    assert patient.submit(ap.device).result() == torch.device("cpu")
    assert isinstance(ap.device(), torch.device)
    assert isinstance(cluster.options(gpu=True), concurrent.futures.Executor)
    error = cluster.submit(int, "x").exception()
    assert isinstance(error, ValueError) and error.__cause__
    pids = {worker.pid for worker in cluster.workers()}
    for options in ({}, {"cluster": cluster}):
        with joblib.parallel_config(backend="add_package", **options):
            assert set(joblib.Parallel(2)(joblib.delayed(os.getpid)() for _ in "ab")) <= pids


def errors(cluster, model, x, redis_url):
    assert issubclass(ap.NoWorkers, ap.Error) and issubclass(ap.WorkerLost, ap.Error)
    with pytest.raises(ap.Error):
        ap.distribute(model, cluster, split="sideways")
    os.environ["ADD_PACKAGE_MEMORY"] = "1kB"
    with ap.local(workers=1, device="cpu", redis_url=redis_url) as small:
        with pytest.raises(ap.Error):
            ap.distribute(model, small, split="batch")(x)
        assert isinstance(small.options(retries=0).submit(os._exit, 1).exception(), ap.WorkerLost)


if __name__ == "__main__":
    url, redis_url = sys.argv[1:]
    torch.manual_seed(0)
    model, x = Model(), torch.randn(4, 3, 16, 16, dtype=torch.float64)
    assert isinstance(ap.__version__, str)
    with ap.connect() as cluster:
        clusters(cluster, url)
        wrappers(cluster, model, x)
        reports(cluster, model, x)
        training(cluster, x)
        tasks(cluster)
        errors(cluster, model, x, redis_url)
