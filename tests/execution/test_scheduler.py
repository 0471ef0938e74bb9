"""Slow workers get fewer tiles, and nobody waits for one that stands still."""

import heapq
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest
import torch

import add_package as ap
from add_package.execution import scheduler
from add_package.execution.stage_runner import StageRunner
from add_package.planning.profiler import NOMINAL_WORKER
from support import EXACT, check, client, randn, small_cnn, wait_until


@pytest.mark.parametrize("grad", [False, True])
def test_a_worker_four_times_slower_is_planned_less_work(master, monkeypatch, grad):
    """The tiles are real. Their times are set, since a busy machine would blur real ones."""
    (slow, quick), note, plans = master.workers(), StageRunner._note, []

    def timed(runner, tile, reply):
        seconds = 0.4 if reply.worker_id == slow.id else 0.1
        times = reply.times._replace(computed=reply.times.computing + seconds)
        plans.append({profile.name: len(own) for profile, own in runner._forecast.tiles.items()})
        note(runner, tile, reply._replace(times=times))

    monkeypatch.setattr(StageRunner, "_note", timed)

    model, x = small_cnn(), randn(16, 3, 16, 16)
    fast = ap.distribute(model, master, split="batch", tile=1)
    with torch.set_grad_enabled(grad):
        for _ in range(3):
            out = fast(x)
            if grad:
                out.sum().backward()
    torch.testing.assert_close(out, model(x), **EXACT)
    # Tiles that keep state go where they are planned. The next test has the others.
    jobs = fast.last_run.jobs_by_worker if grad else plans[-1]
    assert 0 < 2 * jobs[slow.name] < jobs[quick.name]


@pytest.mark.parametrize("expected", [0.4, 0.2], ids=["as forecast", "slower than forecast"])
def test_a_worker_four_times_slower_is_given_fewer_tiles(monkeypatch, expected):
    clock, seconds = SimpleNamespace(now=0.0), {"slow": 0.4, "quick": 0.1}
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: clock.now))
    slow, quick = (NOMINAL_WORKER._replace(id=name) for name in seconds)
    forecast = SimpleNamespace(tile_seconds={slow: expected, quick: 0.1}, tiles={quick: range(40)})
    assigner, ends, jobs = scheduler.Scheduler(forecast, seconds, False), [], Counter()
    while jobs.total() < 40:
        if worker := assigner.assign(seconds):
            start = max([clock.now, *(end for end, other in ends if other == worker)])
            heapq.heappush(ends, (start + seconds[worker], worker))
            jobs[worker] += 1
        else:
            clock.now, worker = heapq.heappop(ends)
            assigner.note_done(worker)
    assert jobs["slow"] in (7, 8)
    assert max(ends)[0] < 1.1 * 40 / (1 / 0.4 + 1 / 0.1)


def test_nobody_waits_for_a_worker_that_stands_still(master):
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
