"""Inputs that differ in size on every call: what is recorded, searched and prepared again."""

import gc
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import add_package as ap
from add_package.api import new_sizes
from add_package.execution import program_cache
from add_package.execution.master_timer import MasterTimer
from add_package.planning import search, similar
from add_package.recording.recorder import Recorder
from add_package.tiling import inference_kernels
from add_package.tiling.rules import dropout
from support import EXACT, conv, randn, randomize, small_cnn

FLOAT = {"rtol": 1e-3, "atol": 1e-4}


@pytest.fixture
def counts(monkeypatch):
    """Counts the recorded calls, the whole searches, and the BatchNorms that workers fold."""
    counts = Counter()

    def count(owner, name, as_name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([as_name]) or real(*args))

    count(Recorder, "__init__", "recordings")
    count(search.Search, "_candidates", "searches")
    count(inference_kernels, "_fold", "folds")
    return counts


@pytest.fixture
def slow_master(pin_plan, monkeypatch):
    """Workers are a hundred times as fast as the master, and recording costs it 10,000 s."""
    pin_plan(workers=(1e7, 1e7), master=1e5)
    monkeypatch.setattr("fixed_profiler.FixedProfiler.is_trivial", lambda *args: False)
    monkeypatch.setattr("fixed_profiler.FixedProfiler.recording_seconds", lambda *args: 1e4)
    monkeypatch.setattr(MasterTimer, "note_forward", lambda *args: None)


def call(fast, model, *shape):
    """Compares one call with the plain model's, and returns its number of jobs."""
    x = randn(*shape)
    torch.manual_seed(1)
    actual = fast(x)
    torch.manual_seed(1)
    torch.testing.assert_close(actual, model(x), **EXACT)
    return fast.last_run.jobs


@pytest.mark.parametrize("grad", [True, False])
def test_new_sizes_of_a_call_that_stays_local_are_not_recorded(in_process, counts, grad):
    fast = ap.distribute(model := small_cnn(), in_process)
    with torch.set_grad_enabled(grad):
        assert not any(call(fast, model, 1, 3, 20 - i % 5, 20 + i) for i in range(20))
        assert counts["recordings"] == 1
        assert "its size is new" in fast.last_run.on_master["forward"]
        for _ in range(3):
            call(fast, model, 1, 3, 12, 12)
        assert counts["recordings"] == 1  # It is smaller than one that was planned.
        for _ in range(3):
            call(fast, model, 1, 3, 25, 25)
        assert counts["recordings"] == 2  # It is larger, and it repeats.
        call(fast, model, 1, 3, 60, 60)
        assert counts["recordings"] == 3
        model.eval()
        call(fast, model, 1, 3, 21, 21)
        assert counts["recordings"] == 4


def test_other_workers_and_the_passing_of_time_end_what_was_learnt(in_process, counts, monkeypatch):
    fast = ap.distribute(model := small_cnn(), in_process)
    call(fast, model, 1, 3, 20, 20)
    in_process.workers = in_process.workers[:1]
    monkeypatch.setattr(new_sizes, "LIFETIME_SECONDS", 0)
    call(fast, model, 1, 3, 20, 21)
    call(fast, model, 1, 3, 20, 22)
    assert counts["recordings"] == 3


def test_large_sizes_are_spread_among_small_ones_that_stay(in_process, counts, slow_master):
    fast = ap.distribute(model := nn.Sequential(conv(3, 32), conv(32, 32)), in_process)
    assert call(fast, model, 1, 3, 42, 42) == 0
    assert call(fast, model, 1, 3, 43, 44) == 0
    assert counts["recordings"] == 1
    assert call(fast, model, 1, 3, 84, 84) > 0  # Near enough to be estimated.
    assert call(fast, model, 1, 3, 30, 45) == 0
    assert call(fast, model, 1, 3, 83, 85) > 0


def test_new_sizes_follow_the_choice_and_calibration_of_a_similar_one(in_process, counts, decide):
    decide("spread")
    fast = ap.distribute(model := small_cnn(), in_process)
    assert all(call(fast, model, 1, 3, 20 + i, 30 - i) for i in range(6))
    assert counts["searches"] == 1
    plans = fast._add_package._planner._plans.values()
    assert [plan.calibration.calls for plan in plans] == [6] * 6
    assert call(fast, model, 1, 3, 80, 80)
    assert call(fast, model, 4, 3, 12, 12)
    in_process.workers = in_process.workers[:1]
    assert call(fast, model, 1, 3, 21, 21)
    assert counts["searches"] == 4


def test_a_deep_network_that_cannot_gain_is_searched_once_it_repeats(
    in_process, counts, slow_master, monkeypatch
):
    monkeypatch.setattr(similar, "_DEEP_NODES", 5)
    fast = ap.distribute(model := small_cnn(), in_process)
    call(fast, model, 1, 3, 20, 20)
    call(fast, model, 1, 3, 20, 21)
    assert (counts["recordings"], counts["searches"]) == (1, 0)
    call(fast, model, 1, 3, 20, 20)
    assert (counts["recordings"], counts["searches"]) == (2, 1)


@torch.no_grad()
@pytest.mark.parametrize(("plain_seconds", "stays"), [(0.5, True), (5.0, False)])
def test_timings_of_both_ways_overrule_the_forecast(in_process, decide, plain_seconds, stays):
    """The master is forecast to take 1.5 s, and the workers turn out to take 1 s."""
    decide("spread")
    fast = ap.distribute(model := small_cnn(), in_process)
    call(fast, model, 1, 3, 20, 20)
    (plan,) = fast._add_package._planner._plans.values()
    plans = [type(plan)(**vars(plan) | {"local_seconds": 1.5})]
    context = SimpleNamespace(plans=plans, report=type(fast.last_run)(seconds=1.0))
    family = new_sizes.SizeFamily()
    for width in (100, 101, 102):
        assert family.reasons_to_stay(((width,),)) is None
        family.note_recorded(((width,),), context, torch.device("cpu"))
    assert "timed here once" in family.reasons_to_stay(((103,),))["forward"]
    family.note_plain(((103,),), plain_seconds)
    assert (family.reasons_to_stay(((104,),)) is not None) == stays


@torch.no_grad()
def test_a_slow_plain_call_causes_no_planning_that_would_end_the_same(
    in_process, counts, slow_master
):
    fast = ap.distribute(model := small_cnn(), in_process)
    call(fast, model, 1, 3, 20, 20)
    cache = fast._add_package.local_cache
    cache.note_plain(cache.signature(randn(1, 3, 20, 20)), 1e9)
    call(fast, model, 1, 3, 20, 21)
    assert counts["recordings"] == 1


def test_a_size_that_might_not_fit_the_master_is_planned(in_process, counts, monkeypatch):
    monkeypatch.setattr(new_sizes, "free_memory", lambda device: 200_000)
    fast = ap.distribute(model := small_cnn(), in_process)
    call(fast, model, 1, 3, 20, 20)
    call(fast, model, 1, 3, 20, 21)
    assert counts["recordings"] == 1
    call(fast, model, 1, 3, 36, 36)
    assert counts["recordings"] == 2


def test_a_mask_that_is_too_large_to_draw_is_the_same_after_smaller_ones(in_process, monkeypatch):
    monkeypatch.setattr(dropout, "LARGEST_DRAWN_MASK", 1500)
    monkeypatch.setattr("add_package.recording.templates._cache", {})
    model, x = nn.Sequential(conv(), nn.Dropout()), randn(1, 3, 24, 24)
    fresh, used = (ap.distribute(model, in_process) for _ in range(2))
    call(used, model, 1, 3, 20, 20)
    outputs = []
    for function in (fresh, used, model):
        torch.manual_seed(1)
        outputs.append(function(x))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


@pytest.mark.parametrize("case", ["norm groups", "explicit split", "compiled", "checkpoint"])
def test_every_size_is_recorded_where_the_plain_model_may_differ(in_process, counts, case):
    model = small_cnn(norm=True)
    options = {"norm groups": {"norm": "tile", "tile": 2}, "explicit split": {"split": "space"}}
    if case == "compiled":
        model = nn.Sequential(torch.compile(model, backend="eager"))
    fast = ap.distribute(model, in_process, **options.get(case, {}))
    for width in (12, 11, 13):
        x = randn(4, 3, 12, width)
        checkpoint(fast, x, use_reentrant=False) if case == "checkpoint" else fast(x)
    assert counts["recordings"] == 3


def test_the_master_lets_go_of_the_programs_of_old_sizes(in_process, pinned, monkeypatch):
    monkeypatch.setattr("add_package.planning.planner._MOST_PLANS", 3)
    monkeypatch.setattr(similar, "_DEEP_NODES", 5)
    fast = ap.distribute(model := small_cnn(), in_process, split="batch")
    assert all(call(fast, model, 2, 3, 8, width) for width in range(8, 20))
    gc.collect()
    assert len(fast._add_package.weights._manifests) == 3


@torch.no_grad()
def test_workers_prepare_and_count_the_same_weights_once(in_process, counts, pinned):
    model = randomize(nn.Sequential(conv(3, 64), nn.BatchNorm2d(64), nn.ReLU(), conv(64, 64)))
    fast = ap.distribute(model.float().eval(), in_process, split="batch")
    caches = [handler.programs for handler, *_ in in_process._handlers.values()]
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())

    def compare(width):
        x = torch.randn(2, 3, 6, width)
        torch.testing.assert_close(fast(x), model(x), **FLOAT)
        assert len(fast.last_run.jobs_by_worker) == 2

    for width in range(6, 6 + 2 * program_cache._MOST_PROGRAMS):
        compare(width)
    gc.collect()
    assert counts["folds"] == 2
    for cache in caches:
        assert cache._cache.size < 3 * weights
        assert [len(filters._packed) <= 2 for filters in cache._filters.values()] == [True] * 2
    model[1].running_var.mul_(3)
    compare(6)
    model[1].eps = 0.5
    compare(6)
    assert counts["folds"] == 6
