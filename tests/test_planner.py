"""What `split="auto"` chooses, what `explain` says of it, and slow workers.

Where a test needs a slow link or a slow master, it gives the planner those figures.
"""

import copy
import heapq
import math
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.bench.models import denoiser, lenet, resnet18
from add_package.master import dealer, recorder, search, weights
from add_package.master.speeds import ANYBODY, Speeds, speeds_of
from add_package.master.stepping import Stepper
from support import EXACT, Net, check, client, conv, randn, small_cnn, wait_until

FLOAT = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def figures(monkeypatch):
    """Sets what the probes find: each worker's FLOP/s, the master's, and the link's bytes/s."""
    original = Speeds._member

    def set_to(workers=(3e10, 3e10), master=3e10, link=1e9, latency=1e-3):
        def member(self, worker, *facts):
            flops = workers[int(worker.name[-1])]
            found = original(self, worker, *facts)
            return found._replace(
                flops=flops, bytes_per_second=link, is_remote=True, latency=latency
            )

        monkeypatch.setattr(Speeds, "_member", member)
        monkeypatch.setattr(Speeds, "probe", lambda self: None)
        monkeypatch.setattr(search, "masters_flops", lambda device, threads: master)

    return set_to


def test_real_probes_give_a_forecast_and_change_nothing(master, adaptive):
    model, x = small_cnn(norm=True).append(nn.Dropout()), randn(16, 3, 256, 256)
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fast = ap.distribute(model, master, split="batch")
    text = ap.explain(fast, x)
    assert "split by batch into 2 tiles" in text
    assert "forward and backward" in text
    assert "limited by" in text
    assert 0 < text.seconds < 100
    assert fast.last_run.jobs == 0
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(
        1e8 < m.flops < 1e13 and m.bytes_per_second > 1e6
        for m in speeds_of(master._queue).members()
    )
    with pytest.raises(TypeError, match=r"the result of ap\.distribute"):
        ap.explain(model, x)


@pytest.mark.parametrize(
    ("make", "shape", "split"),
    [
        (denoiser, (1, 3, 128, 128), "space"),
        (denoiser, (16, 3, 32, 32), "batch"),
        (lambda: conv(1024, 2048).float(), (1, 1024, 3, 3), "channel"),
    ],
)
@torch.no_grad()
def test_auto_chooses_a_split_that_suits_the_work(master, figures, make, shape, split):
    figures(workers=(3e9, 3e9), master=1e9)
    model, x = make(), torch.randn(shape)
    assert f"split by {split}" in ap.explain(ap.distribute(model, master), x)
    assert len(check(model, master, x, tolerance=FLOAT).jobs_by_worker) >= 1


def test_a_small_model_on_a_slow_link_stays_local_says_why_and_is_not_recorded_again(
    master, figures, monkeypatch
):
    figures(link=1e6)
    for model, x, why in (
        (lenet(), torch.randn(8, 1, 32, 32), "too little arithmetic"),
        (resnet18(width=16), torch.randn(8, 3, 64, 64), "limited by the link"),
    ):
        fast = ap.distribute(model, master)
        text = ap.explain(fast, x)
        assert "stays local" in text
        assert why in text
        fast(x).sum().backward()
        with monkeypatch.context() as patch:
            patch.setattr(recorder.Recorder, "__init__", None)
            patch.setattr(weights.Weights, "snapshot", None)
            torch.testing.assert_close(fast(x), model(x))
        assert (fast.last_run.jobs, fast.last_run.remote_fraction) == (0, 0)
        assert why in fast.last_run.on_master["conv2d"]
    assert "8 Mbit/s. A cable" in text
    assert "Advice: ap.train_epoch" in text and "ap.train_epoch" in str(fast.last_run)
    with torch.no_grad():
        assert "train_epoch" not in ap.explain(fast, x)


def test_explain_leaves_no_pretended_value_in_the_model(master):
    def centred(self, x):
        self.mean = self.conv(x).detach().mean() if self.mean is None else self.mean
        return x - self.mean

    model = Net(centred, conv=conv(), mean=None)
    ap.explain(ap.distribute(model, master), randn(2, 3, 4, 4))
    assert model.mean is None


def test_explain_advises_wire_and_freezing(master, figures):
    figures(link=1e6)
    with torch.no_grad():
        thin = ap.distribute(conv(), master, split="batch")
        assert "wire=torch.bfloat16" in ap.explain(thin, randn(8, 3, 256, 256))
    figures()
    for worker in master.workers():
        speeds_of(master._queue).limit_memory(worker.name, 50 << 20)
    deep = ap.distribute(resnet18(width=8), master, split="batch")
    assert "Freeze BatchNorm" in ap.explain(deep, torch.randn(256, 3, 64, 64))


def test_layers_that_are_mostly_weights_stay_on_the_master(master, figures):
    figures(workers=(1e10, 1e10), master=3e9, link=2e7)
    body = [conv(3, 32), nn.ReLU(), conv(32, 32), nn.AdaptiveAvgPool2d(4), nn.Flatten()]
    model = nn.Sequential(*body, nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 3)).double()
    run = check(model, master, randn(8, 3, 48, 48))
    assert "sending its weights" in run.on_master["linear"]
    assert run.bytes_sent < 2e6


def test_faster_workers_get_larger_tiles_and_a_useless_one_none(master, figures):
    model = nn.Sequential(conv(3, 32), nn.BatchNorm2d(32), conv(32, 32)).double()
    x = randn(16, 3, 32, 32)
    figures(workers=(3e9, 1e9), master=1e8)
    fast = ap.distribute(model, master)
    torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert sorted((tile.worker[-1], tile.region[0]) for tile in fast.last_run._tiles) == [
        ("0", (0, 12)),
        ("1", (12, 16)),
    ]
    figures(workers=(3e9, 1e7), master=1e8)
    assert [name[-1] for name in check(model, master, x).jobs_by_worker] == ["0"]


def test_the_plan_corrects_itself_when_spreading_was_a_mistake(master, figures):
    """The probes overrate the workers. Their real timings say otherwise."""
    figures(workers=(1e15, 1e15), master=3e14, link=1e20, latency=0)
    fast, x = ap.distribute(denoiser(), master), torch.randn(4, 3, 64, 64)
    jobs = []
    with torch.no_grad():
        for _ in range(4):
            fast(x)
            jobs.append(fast.last_run.jobs)
    assert jobs[0] > 0
    assert 0 in jobs


@pytest.mark.parametrize("grad", [False, True])
def test_a_worker_four_times_slower_is_planned_less_work(
    master, adaptive, dealt, monkeypatch, grad
):
    """The tiles are real. Their times are set, since a busy machine would blur real ones."""
    (slow, quick), note, plans = master.workers(), Stepper._note, []

    def timed(stepper, tile, pin, result):
        result.body["seconds"] = 0.4 if result.worker_id == slow.id else 0.1
        plans.append({member.name: len(own) for member, own in stepper._forecast.tiles.items()})
        note(stepper, tile, pin, result)

    monkeypatch.setattr(Stepper, "_note", timed)
    monkeypatch.setattr("add_package.master.dispatch._STRAGGLER_SECONDS", math.inf)
    model, x = small_cnn(), randn(16, 3, 16, 16)
    fast = ap.distribute(model, master, split="batch", tile=1)
    with torch.set_grad_enabled(grad):
        for _ in range(3):
            out = fast(x)
            if grad:
                out.sum().backward()
    torch.testing.assert_close(out, model(x), **EXACT)
    # Tiles that keep state go where they are planned. The others are dealt, as in the next test.
    jobs = fast.last_run.jobs_by_worker if grad else plans[-1]
    assert 0 < 2 * jobs[slow.name] < jobs[quick.name]


@pytest.mark.parametrize("expected", [0.4, 0.2], ids=["as forecast", "slower than forecast"])
def test_a_worker_four_times_slower_is_dealt_fewer_tiles(monkeypatch, expected):
    clock, seconds = SimpleNamespace(now=0.0), {"slow": 0.4, "quick": 0.1}
    monkeypatch.setattr(dealer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    slow, quick = (ANYBODY._replace(id=name) for name in seconds)
    forecast = SimpleNamespace(tile_seconds={slow: expected, quick: 0.1}, tiles={quick: range(40)})
    table, ends, jobs = dealer.Dealer(forecast, seconds.keys), [], Counter()
    while jobs.total() < 40:
        goes, worker = table.deal()
        if goes:
            start = max([clock.now, *(end for end, other in ends if other == worker)])
            heapq.heappush(ends, (start + seconds[worker], worker))
            jobs[worker] += 1
        else:
            clock.now, worker = heapq.heappop(ends)
            table.note_done(worker)
    assert jobs["slow"] in (7, 8)
    assert max(ends)[0] < 1.1 * 40 / (1 / 0.4 + 1 / 0.1)


def test_nobody_waits_for_a_worker_that_stands_still(master, adaptive):
    """The test would pass without racing, too, but only after the worker has been replaced."""
    worker, waiting = master.workers()[0], f"add-package:{master._address.cluster}:waiting"
    # The tiles of a worker that is not idle would be taken from it without a race.
    wait_until(lambda: int(client(master._address).hget(waiting, worker.id) or 0))
    stopped = psutil.Process(worker.pid)
    stopped.suspend()
    try:
        run = check(small_cnn(norm=True), master, randn(4, 3, 8, 8), split="batch", tile=1)
        assert stopped.status() == psutil.STATUS_STOPPED
    finally:
        stopped.resume()
    assert (len(run.jobs_by_worker), run.retries) == (1, 2)
