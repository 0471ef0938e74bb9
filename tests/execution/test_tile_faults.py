"""Workers, Redis and the master fail at named points, and no number changes."""

import contextlib
import copy
import os
import signal
import sys
import threading
from dataclasses import replace
from functools import partial

import msgspec
import psutil
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.broker.messages import JobRecord
from add_package.execution.grad_reduce import GradientReducer
from add_package.execution.messages import TileJob
from add_package.execution.stage_runner import StageRunner
from add_package.wire.packing import pack
from add_package.wire.signing import new_id, seal
from faults import at_phase, before, kill_all, slow_work, when_a_job_is_leased
from support import (
    EXACT,
    check,
    client,
    conv,
    kill,
    master_key,
    python,
    randn,
    small_cnn,
    wait_for_workers,
    wait_until,
)


@pytest.mark.parametrize("phase", [0, 1], ids=["forward", "backward"])
def test_a_worker_killed_in_a_tile_costs_a_retry_and_restarts(cluster, monkeypatch, phase):
    names = {worker.name for worker in cluster.workers()}
    armed = at_phase(
        monkeypatch, phase, lambda: when_a_job_is_leased(cluster, lambda w: kill(w.pid))
    )
    model, x = slow_work()
    assert check(model, cluster, x, split="batch", tile=1).retries > 0
    assert armed == [[True]]
    wait_until(lambda: {worker.name for worker in cluster.workers()} == names)


@pytest.mark.parametrize("split", ["batch", "space"])
@pytest.mark.parametrize("phase", range(1, 6))
def test_a_worker_killed_at_each_stage_of_two_barriers_changes_no_number(
    cluster, monkeypatch, split, phase, fused
):
    model = small_cnn(norm=True).extend([nn.BatchNorm2d(2).double(), conv(2, 2)])
    holders = []
    before(
        monkeypatch,
        StageRunner,
        "_note",
        None,
        lambda _, tile, reply: holders.append(reply.worker_id),
    )
    pids = {worker.id: worker.pid for worker in cluster.workers()}
    fired = at_phase(monkeypatch, phase, lambda: kill(pids[holders[-1]]))
    run = check(
        model, cluster, randn(4, 3, 24, 24), split=split, tile=1 if split == "batch" else 12
    )
    assert fired
    assert run.retries > 0


def test_gradients_that_die_with_their_workers_are_computed_again(cluster, monkeypatch, pinned):
    fired = before(monkeypatch, GradientReducer, "gather", lambda: kill_all(cluster))
    assert (
        check(small_cnn(norm=True), cluster, randn(6, 3, 8, 8), split="batch", tile=1).retries >= 6
    )
    assert fired


def test_a_tile_that_ran_on_two_workers_counts_once(cluster, monkeypatch):
    def run_all_again_on_each_worker(reducer):
        jobs = [reducer.tile_job(tile, 1) for tile in reducer._program.tiles]
        reducer._finish(replace(job, pin=worker.id) for worker in cluster.workers() for job in jobs)
        return True

    fired = before(
        monkeypatch, GradientReducer, "gather", lambda: None, run_all_again_on_each_worker
    )
    check(small_cnn(), cluster, randn(6, 3, 8, 8), split="batch", tile=1)
    assert fired


def test_a_worker_that_hangs_is_replaced(cluster, monkeypatch):
    stopped = []

    def stop(worker):
        stopped.append(psutil.Process(worker.pid))
        stopped[0].suspend()

    at_phase(monkeypatch, 0, lambda: when_a_job_is_leased(cluster, stop))
    model, x = slow_work()
    assert check(model, cluster, x, split="batch", tile=1).retries > 0
    wait_until(lambda: not stopped[0].is_running())


def test_a_host_that_sleeps_loses_its_jobs_and_rejoins(cluster, center, monkeypatch, pinned):
    env = {"ADD_PACKAGE_URL": cluster._address.url()}
    laptop = center.start("worker", "--workers", 1, "--device", "cpu", "--name", "laptop", env=env)
    wait_for_workers(cluster, 3)
    (sleeper,) = (worker for worker in cluster.workers() if worker.host == "laptop")
    processes, server = center.processes(), client(cluster._address)

    def close_the_lid():
        leases = partial(server.hvals, master_key(cluster, "leases"))
        wait_until(lambda: any(lease.startswith(sleeper.id.encode()) for lease in leases()))
        for process in processes:
            process.suspend()

    lid = threading.Thread(target=close_the_lid)
    at_phase(monkeypatch, 0, lid.start)
    model, x = slow_work()
    assert check(model, cluster, x, split="batch", tile=1).retries > 0
    wait_until(lambda: sleeper not in cluster.workers())
    for process in processes:
        process.resume()
    wait_for_workers(cluster, 3)
    assert sleeper in cluster.workers()
    model.zero_grad()
    assert "laptop-0" in check(model, cluster, x, split="batch", tile=1).jobs_by_worker
    laptop.terminate()
    laptop.communicate()
    wait_until(lambda: len(cluster._queue.workers) == 2)


def test_a_master_that_sleeps_goes_on_and_one_that_dies_leaves_only_expiring_keys(cluster):
    script = """
        import torch, add_package as ap
        torch.manual_seed(0)
        cluster = ap.connect()
        print(cluster._queue.id, flush=True)
        layer, x = torch.nn.Conv2d(16, 16, 7).double(), torch.randn(64, 16, 96, 96).double()
        while True:
            print(ap.verify(ap.distribute(layer, cluster, split="batch", tile=1), x).ok, flush=True)
    """
    server = client(cluster._address)
    with python(script, env={**os.environ, "ADD_PACKAGE_URL": cluster._address.url()}) as master:
        try:
            pattern = f"*:master:{master.stdout.readline().strip()}:*"
            wait_until(lambda: server.keys(pattern + "pinned:*"))
            psutil.Process(master.pid).suspend()
            server.delete(*server.keys(pattern))  # As their expiry would.
            psutil.Process(master.pid).resume()
            assert master.stdout.readline() == "True\n"
            wait_until(lambda: server.keys(pattern + "pinned:*"))
        finally:
            master.kill()
    lives = [server.pttl(key) for key in server.keys(pattern)]
    assert lives
    assert all(life != -1 and life <= 60_000 for life in lives)
    check(conv(), cluster, randn(2, 3, 4, 4), split="batch")


def test_a_job_that_takes_down_every_worker_fails_with_the_cause(cluster, monkeypatch):
    monkeypatch.setattr(TileJob, "policy", TileJob.policy._replace(replays=1))
    server, done = client(cluster._address), threading.Event()

    def kill_whoever_computes():
        while not done.wait(0.1):
            for lease in server.hvals(master_key(cluster, "leases")):
                for worker in cluster.workers():
                    if worker.id.encode() == lease[:16]:
                        with contextlib.suppress(psutil.NoSuchProcess):
                            kill(worker.pid)

    killer = threading.Thread(target=kill_whoever_computes)
    at_phase(monkeypatch, 0, killer.start)
    fast = ap.distribute(nn.Sequential(*[conv(64, 64, 7)] * 20), cluster, split="batch")
    try:
        with pytest.raises(ap.WorkerLost, match=r"2 times: \S+-\d (was killed|exited)"):
            fast(randn(1, 64, 96, 96))
    finally:
        done.set()
        killer.join()


@pytest.mark.skipif(sys.platform == "win32", reason="a signal to one thread is POSIX")
def test_ctrl_c_cancels_the_run_and_leaves_the_cluster_usable(cluster, ctrl_c_raises, monkeypatch):
    main, server = threading.main_thread().ident, client(cluster._address)
    pids, (model, x) = [worker.pid for worker in cluster.workers()], slow_work()

    def press_ctrl_c(worker):
        signal.pthread_kill(main, signal.SIGINT)

    at_phase(monkeypatch, 0, lambda: when_a_job_is_leased(cluster, press_ctrl_c))
    fast = ap.distribute(model, cluster, split="batch", tile=1)
    with pytest.raises(KeyboardInterrupt):
        fast(x.repeat(40, 1, 1, 1))
    wait_until(
        lambda: not server.exists(master_key(cluster, "queue"), master_key(cluster, "leases")), 3
    )
    torch.testing.assert_close(fast(x[:2]), model(x[:2]), **EXACT)
    assert [worker.pid for worker in cluster.workers()] == pids


def test_a_workers_error_arrives_with_its_name_and_traceback(cluster):
    class Unpool(nn.Module):
        def forward(self, x, indices):
            return nn.functional.max_unpool2d(x, indices, 2)

    fast = ap.distribute(Unpool(), cluster, split="batch")
    with pytest.raises(
        ap.Error, match=r"(?s)on worker \S+-\d:.*Traceback.*index 99 is out of bounds"
    ):
        fast(randn(2, 1, 2, 2), torch.full((2, 1, 2, 2), 99))
    check(conv(), cluster, randn(2, 3, 4, 4), split="batch")


def test_malformed_records_are_set_aside_and_the_workers_go_on(cluster):
    server, address, pids = (
        client(cluster._address),
        cluster._address,
        [w.pid for w in cluster.workers()],
    )
    context = f"job:{cluster._queue.id}"
    job = JobRecord(msgspec.Raw(pack({"type": "TileJob"})))
    garbage = [
        b"",
        b"\xc1 not msgpack",
        pack({"kind": "tile"}),
        seal(address.key, context, new_id(), job)[:40],
        seal(b"another key", context, new_id(), job),
        seal(address.key, "job:another master", new_id(), job),
        seal(address.key, context, new_id(), {"kind": 5}),
    ]
    server.rpush(master_key(cluster, "queue"), *garbage, seal(address.key, context, new_id(), job))
    server.rpush(master_key(cluster, "inbox"), *garbage, b"P", b"M")
    check(small_cnn(), cluster, randn(4, 3, 8, 8), split="batch")
    assert set(server.lrange(f"add-package:{address.cluster}:rejected", 0, -1)) == set(garbage)
    assert [worker.pid for worker in cluster.workers()] == pids


class TestWithTheUsersRedis:
    @pytest.fixture
    def cluster(self, request, own_redis, monkeypatch):
        monkeypatch.setenv("ADD_PACKAGE_WAIT", getattr(request, "param", "60"))
        with ap.local(2, device="cpu", redis_url=own_redis.url) as cluster:
            yield cluster

    def test_a_run_outlives_a_restart_broken_connections_and_evictions(
        self, cluster, own_redis, monkeypatch
    ):
        server = own_redis.client

        def evict(worker):
            server.delete(
                *(master_key(cluster, name) for name in ("queue", "blobs", "leases", "inbox"))
            )

        faults = [
            lambda worker: (own_redis.stop(), own_redis.start()),
            lambda worker: server.client_kill_filter(_type="normal", skipme=True),
            evict,
        ]
        for fault in faults:
            for phase in (0, 1):
                with monkeypatch.context() as patch:
                    armed = at_phase(patch, phase, lambda f=fault: when_a_job_is_leased(cluster, f))
                    model, x = slow_work()
                    wait_for_workers(cluster, 2)
                    check(model, cluster, x, split="batch", tile=1)
                assert armed == [[True]]

    @pytest.mark.parametrize("cluster", ["2"], ids=["impatient"], indirect=True)
    def test_without_redis_or_workers_a_call_says_so(self, cluster, own_redis):
        fast = ap.distribute(conv(), cluster, split="batch")
        for worker in cluster.workers()[:1]:
            psutil.Process(worker.pid).parent().terminate()
        wait_until(lambda: not cluster.workers())
        with pytest.raises(ap.NoWorkers, match="has no live worker"):
            fast(randn(2, 3, 4, 4))
        own_redis.stop()
        with pytest.raises(ap.Error, match=f"Redis at {own_redis.address} does not answer"):
            fast(randn(2, 3, 4, 4))


def test_more_data_than_redis_can_hold_flows_through_and_leaves_no_key(own_redis):
    own_redis.client.config_set("maxmemory", "48mb")
    own_redis.client.set("mine", "untouched")
    with ap.local(2, device="cpu", redis_url=own_redis.url) as cluster:
        many_tiles = randn(100, 3, 200, 200)
        check(conv(kernel=1), cluster, many_tiles, split="batch", tile=1)
        check(conv(kernel=1), cluster, many_tiles, split="batch", tile=100)
        wide = nn.Linear(3000, 3000).double()
        check(wide, cluster, randn(4, 3000), split="batch")
        check(copy.deepcopy(conv()), cluster, randn(2, 3, 4, 4), split="batch")
        keys = own_redis.client.keys("add-package:*")
        assert all(own_redis.client.ttl(key) != -1 for key in keys)
    assert own_redis.client.info("errorstats").keys().isdisjoint(["errorstat_OOM"])
    assert own_redis.client.keys() == [b"mine"]
