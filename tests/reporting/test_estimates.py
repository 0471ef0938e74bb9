"""Rates, the time left and the loss curve, on a clock that the test sets."""

import math
from types import SimpleNamespace

import pytest

from add_package.broker import master_status, rate, roster
from add_package.broker.master_status import MasterStatus, StatusCollector
from add_package.reporting import loss_curve, progress
from add_package.reporting.loss_curve import LossCurve
from add_package.reporting.progress import Progress
from add_package.tasks import sweep
from add_package.tasks.sweep import Sweep


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: 1000 + clock.now)
    for module in (rate, progress, loss_curve, master_status, sweep):
        monkeypatch.setattr(module, "time", clock)
    return clock


def watch(clock, run, ends, seconds):
    """Counts an item at each of the times `ends`, and returns the run's status of each second."""
    seen = []
    for clock.now, is_end in sorted(
        [(t, True) for t in ends] + [(t + 0.3, False) for t in seconds]
    ):
        run.add() if is_end else seen.append(run.describe())
    return seen


def runs_of(status):
    (report,) = roster.descriptions(MasterStatus, b"key", "status", [status.report(0, 0)])
    return [(run.name, run.detail, run.state) for run in report.runs]


def test_a_steady_rate_is_right_from_the_first_second_on(clock):
    run = Progress(None, "sweep", 200, "task")
    for second, seen in enumerate(watch(clock, run, [n / 6.5 for n in range(1, 201)], range(30))):
        assert seen.per_second == pytest.approx(6.5)
        assert seen.seconds_left == pytest.approx(200 / 6.5 - second - 0.3)


@pytest.mark.parametrize("lag", [0, 0.02, 0.4])
def test_two_workers_with_tasks_of_eight_seconds_do_a_quarter_a_second(clock, lag):
    ends = [8 * n + offset for n in range(1, 81) for offset in (0, lag)]
    seen = watch(clock, Progress(None, "sweep", 160, "task"), ends, range(640))
    assert {(s.per_second, s.seconds_left) for s in seen[:8]} == {(0, None)}
    between_bursts = [s.per_second for second, s in enumerate(seen) if second > 8 and second % 8]
    assert between_bursts == pytest.approx([0.25] * len(between_bursts), rel=0.05)


def test_a_slow_start_is_forgotten_and_a_stall_has_no_time_left(clock):
    run = Progress(None, "predict", 1000, "batch")
    settled, stalled = watch(clock, run, [20 + n / 10 for n in range(100)], [29, 45])
    assert settled.per_second == pytest.approx(10)
    assert (stalled.per_second, stalled.seconds_left) == (0, None)
    assert stalled.quiet_seconds == pytest.approx(15.4)


def test_later_epochs_count_for_the_time_left_in_all(clock):
    (seen,) = watch(clock, Progress(None, "fit", 10, "batch", later=3), [1, 2, 3, 4], [4])
    assert (seen.seconds_left, seen.seconds_left_in_all) == pytest.approx((5.7, 35.7))


@pytest.mark.parametrize(
    ("error", "done", "state"),
    [
        (ValueError, 2, "failed"),
        (KeyboardInterrupt, 2, "cancelled"),
        (GeneratorExit, 1, "cancelled"),
        (GeneratorExit, 2, "finished"),
    ],
)
def test_a_run_ends_as_its_block_does(error, done, state):
    with pytest.raises(error), Progress(None, "predict", 2, "batch") as run:
        run.add(done)
        raise error
    assert run.describe().state == state


def test_an_error_that_cannot_be_shown_is_still_raised():
    class Secretive(Exception):
        def __getattr__(self, name):
            raise KeyError(name)

    caught = None
    try:
        with Progress(StatusCollector(b"key", "m"), "predict", 2, "batch"):
            raise Secretive
    except Exception as error:
        caught = type(error)
    assert caught is Secretive


def test_a_loop_has_one_row_and_a_failed_sweep_stays(clock):
    status = StatusCollector(b"key", "m")
    for has_failed in (True, False, False):
        tasks = Sweep(status, "f", 1)
        tasks.note_submitted(1)
        tasks.note_failed(1) if has_failed else tasks.add()
        with Progress(status, "forward", 0, "tile"):
            pass
    assert sorted(runs_of(status)) == [
        ("f", "", "failed"),
        ("f", "call 2", "finished"),
        ("forward", "call 3", "finished"),
    ]


def test_a_cancelled_sweep_has_lasted_until_then(clock):
    tasks = Sweep(StatusCollector(b"key", "m"), "f", 2)
    tasks.note_submitted(2)
    tasks.add()
    clock.now = 30
    tasks.note_cancelled(1)
    clock.now = 50
    assert (tasks.describe().state, tasks.describe().seconds) == ("cancelled", 30)


def test_a_map_that_was_left_has_the_time_of_its_last_tasks_and_not_of_its_input(clock):
    tasks = Sweep(StatusCollector(b"key", "m"), "f", 5000)
    tasks.note_submitted(6)
    (seen,) = watch(clock, tasks, [1, 2, 3, 4], [4])
    assert seen.seconds_left == pytest.approx(4995.7)
    tasks.note_stopped()
    assert tasks.describe().seconds_left == pytest.approx(1.7)


def test_old_runs_are_forgotten_but_never_one_that_goes_on(clock):
    status = StatusCollector(b"key", "m")
    Progress(status, "long", 1, "task")
    for clock.now in range(1, 100):
        Progress(status, f"short {clock.now}", 0, "task").end("finished")
    assert [name for name, *_ in runs_of(status)] == [
        "long",
        *(f"short {n}" for n in range(93, 100)),
    ]
    assert len(status._runs) == 8


def test_submits_share_a_sweep_until_it_has_been_over_for_a_while(clock):
    status, sweeps = StatusCollector(b"key", "m"), []
    for clock.now in (0, 5, 60):
        sweeps.append(tasks := Sweep.for_submit(status, "f"))
        tasks.note_submitted(1)
        tasks.add()
    assert [(s.done, s.total, s.state) for s in sweeps[1:]] == [
        (2, 2, "finished"),
        (1, 1, "finished"),
    ]


def test_a_long_curve_stays_small_keeps_its_means_and_leaves_out_pauses(clock):
    curve = LossCurve()
    for _ in range(3):
        curve.begin_epoch()
        for step in range(4000):
            clock.now += 0.25
            curve.add(*((8.0, 4) if step % 2 else (0.0, 4)))
        clock.now += 500
    history = curve.describe()
    assert 80 <= len(history.points) <= 160 and history.epochs == [0, 1000, 2000]
    assert history.points[-1][0] == 3000
    assert [loss for _, loss in history.points] == pytest.approx(
        [1] * len(history.points), rel=0.02
    )


def test_a_loss_that_is_no_number_is_a_gap_and_a_step_without_one_has_no_curve(clock):
    curve = LossCurve()
    curve.begin_epoch()
    for clock.now, loss in enumerate([math.nan, 2.0, math.inf], 1):
        assert bool(curve.describe()) == (clock.now == 3)
        curve.add(loss, 1)
    assert curve.describe().points == [(1, None), (2, 2.0), (3, None)]
