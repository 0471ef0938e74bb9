"""A plan that turns out slower than staying is given up, and is tried again when things change."""

import copy
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import add_package as ap
from add_package.execution.master_timer import MasterTimer
from add_package.execution.stage_runner import StageRunner
from add_package.planning import master_speed, planner, track_record
from add_package.planning.plan import Calibration, Placement, Plan
from add_package.planning.profiler import NOMINAL_WORKER
from add_package.planning.track_record import Objection, TrackRecord
from faults import before
from support import EXACT, conv, randn

WORKERS = [NOMINAL_WORKER._replace(id="a", is_remote=True)]


def record(*spread, local=()):
    found = TrackRecord()
    found.local.extend(local)
    for seconds in spread:
        found.note_spread(seconds, WORKERS)
    return found


@pytest.mark.parametrize(
    ("spread", "local", "expected"),
    [
        ([30], [], None),
        ([30, 11], [], Objection.SLOWER),
        ([4, 30], [], None),
        ([4, 4, 30, 30], [], Objection.SLOWER),
        ([7, 7], [], Objection.UNSURE),
        ([7, 7], [9], Objection.UNSURE),
        ([7, 7], [12], None),
        ([7, 7], [9, 9], None),
    ],
)
def test_two_calls_decide_and_a_small_gain_is_checked(spread, local, expected):
    assert record(*spread, local=local).objection(10, 10) == expected


@pytest.mark.parametrize(
    ("faults", "expected"),
    [([0, 1], None), ([1, 1], Objection.SLOWER), ([0, 1, 1], Objection.SLOWER)],
)
def test_a_single_fault_is_not_held_against_the_workers(faults, expected):
    found = TrackRecord()
    for fault in faults:
        found.note_spread(30, WORKERS, is_disturbed=bool(fault))
    assert found.objection(10, 10) == expected


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_the_master_is_timed_once_for_each_call_that_stays(
    master, pin_plan, monkeypatch, is_checkpointed
):
    pin_plan(workers=(1e3, 1e3), master=1e9)
    fast, timers = ap.distribute(nn.Sequential(conv(3, 64), conv(64, 64)), master), []
    before(monkeypatch, MasterTimer, "note_forward", None, lambda timer, *_: timers.append(timer))
    x = randn(8, 3, 64, 64).requires_grad_()
    (checkpoint(fast, x, use_reentrant=False) if is_checkpointed else fast(x)).sum().backward()
    assert timers and len(timers[0]._plan.record.local) == len(timers)


@pytest.mark.parametrize("norm", ["exact", "tile"])
def test_the_masters_time_covers_all_of_the_backward_pass(master, pin_plan, monkeypatch, norm):
    pin_plan(workers=(1e3, 1e3), master=1e9)
    model = nn.Sequential(conv(3, 64), nn.BatchNorm2d(64), conv(64, 64)).double()
    fast, flops, noted = ap.distribute(model, master, norm=norm), FlopCounterMode(display=False), []
    monkeypatch.setattr(MasterTimer, "_now", lambda _: 1 + flops.get_total_flops())
    before(monkeypatch, MasterTimer, "_note", None, lambda _, seconds: noted.append(seconds))
    loss = fast(randn(32, 3, 16, 16)).square().sum()
    with flops:
        loss.backward()
    assert noted[-1] == flops.get_total_flops() > 0


@pytest.mark.parametrize(
    ("change", "is_tried"),
    [
        ({"id": "b"}, True),
        ({"flops": 1e11}, True),
        ({"bytes_per_second": 1e8}, True),
        ({"bytes_per_second": 6e7}, False),
        ({"flops": 1e9}, False),
    ],
)
def test_workers_that_have_lost_are_tried_again_when_they_get_better(change, is_tried):
    now = [WORKERS[0]._replace(**change)]
    lost = record(20, 20)
    assert lost.expire(10, now) == is_tried
    assert lost.objection(10, 10) == (None if is_tried else Objection.SLOWER)


def test_and_otherwise_the_later_the_more_they_lost(monkeypatch):
    close, far, now = record(10, 10), record(20, 20), time.monotonic()
    monkeypatch.setattr(track_record.time, "monotonic", lambda: now + 100)
    assert (close.expire(10, WORKERS), far.expire(10, WORKERS)) == (True, False)


@pytest.mark.parametrize("is_training", [False, True])
def test_a_link_that_only_real_calls_show_to_be_slow_is_left_from_the_third_call(
    master, pin_plan, monkeypatch, is_training
):
    """By the forecast the workers take no time. In truth each call waits for 2 s."""
    figures = {"master": 5e10, "bytes_per_second": 1e20, "latency": 0, "is_remote": True}
    pin_plan(workers=(1e15, 1e15), **figures)
    model = nn.Sequential(conv(3, 32), nn.BatchNorm2d(32), conv(32, 32)).double().train(is_training)
    x, twin = randn(8, 3, 64, 64), copy.deepcopy(model)
    fast = ap.distribute(twin, master)
    stall = [2]
    before(monkeypatch, StageRunner, "run", None, lambda _, n, *a: time.sleep(stall[0] * (n == 0)))
    jobs = []
    with torch.set_grad_enabled(is_training):
        for _ in range(6):
            outputs = [each(x) for each in (fast, model)]
            torch.testing.assert_close(*outputs, **EXACT)
            for output in outputs if is_training else ():
                output.square().sum().backward()
            jobs.append(fast.last_run.jobs)
    assert jobs[0] and not any(jobs[2:])
    assert "s here" in fast.last_run.on_master["conv2d"]
    # A minute later, the link is well again.
    stall[0] = 0
    for module, name in (
        (track_record, "_RETRY_SECONDS"),
        (track_record, "_RETRY_RATIO"),
        (planner, "_REPLAN_SECONDS"),
    ):
        monkeypatch.setattr(module, name, 0)
    fast._add_package.local_cache._decisions.clear()
    with torch.set_grad_enabled(is_training):
        torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert fast.last_run.jobs
    gradients = [[p.grad for p in each.parameters()] for each in (twin, model)]
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-7)


@torch.no_grad()
def test_a_master_that_was_busy_when_it_was_probed_is_probed_again(master, pin_plan, monkeypatch):
    speeds = iter([1e3, 1e13])
    monkeypatch.setattr(master_speed, "_speeds", {})
    monkeypatch.setattr(master_speed, "_measure", lambda device: next(speeds, 1e13))
    monkeypatch.setattr(master_speed, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(planner, "_REPLAN_SECONDS", 0)
    pin_plan(workers=(1e11, 1e11))
    fast, jobs = ap.distribute(nn.Sequential(conv(3, 64), conv(64, 64)), master), []
    for _ in range(2):
        fast(randn(8, 3, 64, 64))
        jobs.append(fast.last_run.jobs)
    assert jobs[0] and not jobs[1]


@pytest.mark.parametrize(
    ("timings", "factor", "is_settled"),
    [
        ([0.5], 0.5, False),
        ([1.4], 1, False),
        ([3], 2, False),
        ([3, 3], 3, False),
        ([1, 1], 1, True),
    ],
)
def test_a_master_that_turns_out_slow_does_not_keep_the_call(timings, factor, is_settled):
    calibration = Calibration()
    refused = [Placement(None, None, 1.0)]
    plan = Plan([], calibration, calibration.basis, TrackRecord(), WORKERS, 0, 1.0, refused)
    calibration.local.extend(timings)
    assert (calibration.local_factor, plan.is_settled) == (factor, is_settled)
