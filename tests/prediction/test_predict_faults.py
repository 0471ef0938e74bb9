"""Each fault is shown to have fired, and every result still comes, once and in order."""

import os
import signal
import threading
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import add_package as ap
import task_fixtures
import training_fixtures
from add_package.prediction.dispatcher import Dispatcher
from support import EXACT, wait_for_workers, wait_until
from training_fixtures import Numbers, is_first

pytestmark = pytest.mark.usefixtures("predicting")


def check(cluster, event, after_ten=lambda: None, **options):
    """Returns the process that computed each batch."""
    model, results = torch.nn.Linear(1, 3).double(), []
    loader = DataLoader(Numbers(800, event), 4)

    def function(batch):
        return model(batch[0].double()[:, None]), os.getpid()

    for result in ap.predict(function, loader, cluster, **options):
        results.append(result)
        if len(results) == 10:
            after_ten()
    expected = model(torch.arange(800).double()[:, None])
    torch.testing.assert_close(torch.cat([y for y, _ in results]), expected, **EXACT)
    return [pid for _, pid in results]


def test_a_killed_worker_loses_nothing(cluster, tmp_path):
    def die_once(index):
        if index == 202 and is_first(tmp_path, "died"):
            os._exit(1)

    assert os.getpid() not in check(cluster, die_once)[1:] and (tmp_path / "died").exists()


def test_a_worker_whose_only_batch_stalled_is_tried_again(cluster, monkeypatch, tmp_path):
    def stall_once(index):
        if is_first(tmp_path, "stalled"):
            task_fixtures.note(tmp_path, "staller")
            time.sleep(0.3)

    def pids_of_a_pass():
        return list(ap.predict(lambda batch: os.getpid(), loader, cluster))

    loader = DataLoader(Numbers(16, stall_once))
    pids_of_a_pass()
    (staller,) = (w for w in cluster.workers() if w.pid in task_fixtures.runs(tmp_path, "staller"))

    def is_ready_last(dispatcher, worker):
        """As one on another host would be. The first to be ready gets a batch whatever its pace."""
        return worker.id == staller.id and not dispatcher.has_worker(here=False)

    monkeypatch.setattr(Dispatcher, "_must_queue", is_ready_last)
    wait_until(lambda: staller.pid in pids_of_a_pass())


@pytest.mark.skipif(os.name == "nt", reason="no SIGSTOP")
def test_a_closed_lid_is_not_waited_for(cluster, predicting, tmp_path):
    def fall_asleep_once(index):
        if index >= 300 and is_first(tmp_path, "slept"):
            task_fixtures.note(tmp_path, "sleeper")
            os.kill(os.getpid(), signal.SIGSTOP)

    def start_the_clock():
        wait_until((tmp_path / "slept").exists)
        predicting.grace_seconds = 0.5

    threading.Thread(target=start_the_clock).start()
    try:
        pids = check(cluster, fall_asleep_once)
        assert pids[-1] not in task_fixtures.runs(tmp_path, "sleeper")
    finally:
        for pid in task_fixtures.runs(tmp_path, "sleeper"):
            if psutil.pid_exists(pid):
                psutil.Process(pid).resume()


def test_a_redis_that_restarts_or_stays_away_loses_nothing(own_redis, monkeypatch, caplog):
    monkeypatch.setenv("ADD_PACKAGE_WAIT", "2")
    with ap.local(2, device="cpu", redis_url=own_redis.url) as cluster:
        wait_for_workers(cluster, 2)
        check(cluster, None, lambda: (own_redis.stop(), own_redis.start()))
        wait_for_workers(cluster, 2)
        assert check(cluster, None, own_redis.stop)[-1] == os.getpid()
        assert "This is the plain loop" in caplog.text
        own_redis.start()


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_worker_that_fails_is_named_and_costs_no_sample(cluster, caplog, tmp_path, on_error):
    (weak, strong), meet = cluster.workers(), training_fixtures.waiting_for(2, tmp_path)
    pid = weak.pid

    def fail(index):
        meet(index)
        if os.getpid() == pid:
            raise MemoryError("no room")

    assert check(cluster, fail, on_error=on_error)[-1] == strong.pid
    (warning,) = caplog.messages
    assert f"{weak.name} is left out" in warning


def test_with_every_worker_held_by_a_task_the_master_computes(cluster, predicting, tmp_path):
    predicting.master_computes = True
    hold = task_fixtures.unheard_of(task_fixtures.hold)
    held = [cluster.submit(hold, tmp_path, name) for name in "ab"]
    try:
        wait_until(lambda: all(task_fixtures.runs(tmp_path, name) for name in "ab"))
        assert set(check(cluster, None)) == {os.getpid()}
    finally:
        task_fixtures.release(tmp_path)
    assert [future.result() for future in held] == ["a", "b"]


def test_two_passes_may_be_read_side_by_side(cluster):
    loader = DataLoader(Numbers(200), 4)
    passes = [ap.predict(lambda b, n=n: b[0].sum().item() * n, loader, cluster) for n in (1, 2, 3)]
    sums = [x.sum().item() for x, _ in loader]
    assert list(zip(*passes, strict=True)) == [(total, 2 * total, 3 * total) for total in sums]


def test_a_cluster_that_is_shut_down_in_mid_pass_is_an_error(master):
    with pytest.raises(ap.Error, match="shut down"):
        check(master, None, master.shutdown)
