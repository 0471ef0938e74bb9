"""What `split="auto"` chooses, what `explain` says of it, and slow workers.

Where a test needs a slow link or a slow master, it gives the planner those figures.
"""

import copy

import pytest
import torch
from torch import nn

import add_package as ap
from add_package.bench.models import denoiser, lenet, resnet18
from add_package.planning.plan import Calibration
from add_package.planning.profiler import profiler_of
from add_package.recording import recorder, snapshots
from support import EXACT, Net, check, conv, randn, small_cnn

FLOAT = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def figures(pin_plan):
    """Sets what the probes find: each worker's FLOP/s, the master's, and the link's bytes/s."""

    def set_to(workers=(3e10, 3e10), master=3e10, link=1e9, latency=1e-3):
        pin_plan(
            workers=workers, master=master, bytes_per_second=link, latency=latency, is_remote=True
        )

    return set_to


def test_real_probes_give_a_forecast_and_change_nothing(master):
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
        for m in profiler_of(master._queue).profiles()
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
    # A first call that took twice its forecast, as on a busy machine, would be planned again.
    monkeypatch.setattr(Calibration, "local_factor", 1.0)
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
            patch.setattr(snapshots.WeightSnapshots, "snapshot", None)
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
        profiler_of(master._queue).limit_memory(worker.name, 50 << 20)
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
