"""What the master does on a slow link: it compresses tiles, and sends weights in the background."""

import gc

import pytest
import torch
from torch import nn

import add_package as ap
from add_package.broker.master_queue import MasterQueue
from add_package.execution import stage_runner
from add_package.execution.feedback import Feedback
from add_package.execution.messages import PreloadJob
from add_package.planning import link_compression
from add_package.wire.compression import Compression
from exchange_fixtures import exchanging
from faults import before
from fixed_profiler import FixedProfiler
from support import EXACT, Net, check, conv, randn, wait_until


def photographs(count, side):
    return (torch.randint(256, (count, 3, side, side)).double() / 255 - 0.45) / 0.22


@pytest.fixture
def link(pin_plan, monkeypatch):
    """Makes the second worker a remote one, on a link of so many bytes a second."""
    usual = FixedProfiler.profiles

    def profiles(profiler):
        near = {"is_remote": False, "bytes_per_second": 1e9}
        return [p._replace(**near) if p.name.endswith("0") else p for p in usual(profiler)]

    monkeypatch.setattr(FixedProfiler, "profiles", profiles)
    monkeypatch.setattr(FixedProfiler, "knows_link", lambda *_: True)
    monkeypatch.setattr(FixedProfiler, "core_flops", lambda _: 4e10)
    return lambda rate, **more: pin_plan(is_remote=True, bytes_per_second=rate, **more)


@pytest.mark.parametrize("split", ["batch", "space"])
@pytest.mark.parametrize(("rate", "most", "least"), [(1e9, 1.2, 1), (1e7, 0.2, 0), (1e6, 0.2, 0)])
def test_photographs_are_compressed_only_where_that_pays(master, link, split, rate, most, least):
    link(rate)
    model, x = nn.Sequential(conv(), nn.ReLU()), photographs(2, 192)
    check(model, master, x, split=split)
    with torch.no_grad():
        fast = ap.distribute(model, master, split=split)
        torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert least <= fast.last_run.bytes_sent / x.nbytes < most
    assert ("of compressed input" in ap.explain(fast, x)) == (not least)
    assert (fast.last_run.bytes_received < 0.9 * x.nbytes) == (rate == 1e6)


@pytest.mark.parametrize("is_remote", [False, True])
@torch.no_grad()
def test_bands_are_compressed_only_if_one_is_on_another_host(
    master, pin_plan, monkeypatch, is_remote
):
    pin_plan(is_remote=is_remote)
    # The level is chosen for all of a cluster's workers, though a run may use only some.
    monkeypatch.setattr(link_compression, "level_for", lambda *_: Compression.PALETTE)
    model, x = nn.Sequential(conv(), conv()), photographs(1, 256)
    with exchanging():
        fast = ap.distribute(model, master, split="space")
        torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert fast.last_run.bytes_between_workers
    assert (fast.last_run.bytes_sent < x.nbytes / 2) == is_remote


@torch.no_grad()
def test_a_call_that_only_the_centers_worker_could_take_says_why_the_others_cannot(master, link):
    link(1e3, workers=(1e8, 1e8), master=2e8)
    fast = ap.distribute(heavy_weights(), master)
    fast(randn(16, 3, 16, 16))
    assert fast.last_run.jobs == 0
    assert "to the other computers would take longer still" in str(fast.last_run)


@pytest.fixture
def held_back(monkeypatch):
    """Lists the jobs that bring weights, which reach no worker until they are called."""
    submit, held = MasterQueue.submit, []

    def hold(queue, submission, reply_to):
        if not isinstance(submission.job, PreloadJob):
            return submit(queue, submission, reply_to)
        held.append((submission, lambda: submit(queue, submission, reply_to)))

    monkeypatch.setattr(MasterQueue, "submit", hold)
    return held


def heavy_weights():
    return nn.Sequential(conv(3, 64), nn.ReLU(), conv(64, 64), nn.AdaptiveAvgPool2d(1))


@torch.no_grad()
def test_a_worker_gets_no_tile_until_its_weights_have_come(master, link, held_back):
    # From one list, either worker may take both tiles, and the real times then undo the plan.
    link(2e5, workers=(1e6, 1e6), master=1e6, share_a_list=False)
    model, x = heavy_weights(), randn(16, 3, 16, 16)
    fast = ap.distribute(model, master)

    def workers_used():
        torch.testing.assert_close(fast(x), model(x), **EXACT)
        return sorted(name[-1] for name in fast.last_run.jobs_by_worker)

    assert [workers_used() for _ in range(3)] == [["0"]] * 3
    ((_, release),) = held_back
    release()
    wait_until(lambda: workers_used() == ["0", "1"])
    assert len(held_back) == 1


@torch.no_grad()
def test_weights_stop_travelling_when_they_are_outdated_or_their_model_is_gone(
    master, link, held_back
):
    link(2e5, workers=(1e6, 1e6), master=1e6)
    model, x = heavy_weights(), randn(16, 3, 16, 16)
    fast = ap.distribute(model, master)
    fast(x)
    model[0].weight.add_(1)
    torch.testing.assert_close(fast(x), model(x), **EXACT)
    (old, _), (new, _) = held_back
    wait_until(lambda: old.is_withdrawn)
    assert not new.is_withdrawn
    del fast
    gc.collect()
    wait_until(lambda: new.is_withdrawn)


@torch.no_grad()
def test_twins_with_one_program_both_get_their_weights_across(master, link, held_back):
    link(2e5, workers=(1e6, 1e6), master=1e6)
    model = Net(lambda self, x, i: self.twins[i](x), twins=nn.ModuleList())
    model.twins.extend([heavy_weights(), heavy_weights()])
    fast, x = ap.distribute(model, master), randn(16, 3, 16, 16)
    for twin in (0, 1) * 4:
        torch.testing.assert_close(fast(x, twin), model(x, twin), **EXACT)
    assert len(held_back) == 4
    wait_until(lambda: [job.is_withdrawn for job, _ in held_back] == [True, True, False, False])


@torch.no_grad()
def test_calls_are_judged_after_all_if_the_weights_never_arrive(
    master, link, held_back, monkeypatch
):
    link(2e5, workers=(1e6, 1e6), master=1e6)
    fast, x, judged = ap.distribute(heavy_weights(), master), randn(16, 3, 16, 16), []
    before(monkeypatch, Feedback, "_learn", None, judged.append)
    fast(x)
    assert held_back and not judged
    monkeypatch.setattr(FixedProfiler, "straggler_seconds", lambda *_: 60)
    monkeypatch.setattr(stage_runner, "_WARM_UP_RATIO", 0)
    fast(x)
    assert judged


@pytest.mark.parametrize(("rate", "is_doubted"), [(1e6, True), (1e9, False)])
@torch.no_grad()
def test_a_link_that_was_probed_on_busy_computers_is_probed_again_before_more_zlib(
    master, link, monkeypatch, rate, is_doubted
):
    link(rate, workers=(1e3, 1e3), master=1e3)
    doubts = []
    monkeypatch.setattr(
        FixedProfiler, "doubt_links", lambda _, at_once=False: doubts.append(at_once)
    )
    fast = ap.distribute(heavy_weights().append(nn.Flatten()), master, split="batch")
    fast(randn(16, 3, 16, 16))
    assert any(doubts) == is_doubted
