"""Hosts, masters, links and Redis fail during tasks and during a training step at once."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import add_package as ap
from add_package import system
from add_package.broker.keys import LEASE_MS
from add_package.broker.lua_scripts import scripts
from faults import slow_work
from support import (
    check,
    client,
    conv,
    for_each,
    kill,
    master_key,
    python,
    randn,
    small_cnn,
    wait_for_workers,
    wait_until,
)
from task_fixtures import abort, hold, identity, keep_the_gil, meet, nap, release, runs, square
from tcp_relay import Relay

posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX")


def train(cluster):
    model, x = slow_work()
    return check(model, cluster, x, split="batch", tile=1)


def join(center, address, name, **options):
    env = {"ADD_PACKAGE_URL": address.url(), **options.pop("env", {})}
    arguments = "worker", "--workers", 1, "--device", "cpu", "--name", name
    return center.start(*arguments, env=env, stderr=subprocess.DEVNULL, **options)


def worker_of(cluster, host):
    return wait_until(lambda: next((w for w in cluster.workers() if w.host == host), None))


def family(process):
    leader = psutil.Process(process.pid)
    return [leader, *leader.children(recursive=True)]


def leases_of(cluster, worker):
    leases = client(cluster._address).hvals(master_key(cluster, "leases"))
    return [lease for lease in leases if lease.startswith(worker.id.encode())]


@pytest.fixture
def bare(own_redis):
    """A cluster with no workers yet."""
    with ap.connect(own_redis.address.url()) as cluster:
        yield cluster


def test_a_killed_process_costs_its_task_a_retry_and_restarts(cluster, tmp_path):
    names = {worker.name for worker in cluster.workers()}
    future = cluster.submit(hold, tmp_path, "a")
    kill(wait_until(lambda: runs(tmp_path, "a"))[0])
    wait_until(lambda: len(runs(tmp_path, "a")) == 2, seconds=0.9 * LEASE_MS / 1000)
    release(tmp_path)
    assert future.result() == "a"
    wait_until(lambda: {worker.name for worker in cluster.workers()} == names)


@posix
def test_a_task_that_kills_every_worker_or_exhausts_memory_fails_alone(cluster, tmp_path):
    def exhaust():
        return np.ones(1 << 50, np.uint8)

    def leave_a_child_and_exit():
        (tmp_path / "child").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
        os._exit(7)

    few = cluster.options(retries=0)
    others = [few.submit(square, number) for number in range(100)]
    fatal, greedy = cluster.options(retries=1).submit(abort, tmp_path, "a"), few.submit(exhaust)
    parent = few.submit(leave_a_child_and_exit)
    others += [few.submit(square, number) for number in range(100, 200)]
    with pytest.raises(ap.WorkerLost, match=r"task abort took down its worker 2 times: .*SIGABRT"):
        fatal.result()
    with pytest.raises(ap.WorkerLost, match=r"once: \S+ exited with code 7"):
        parent.result()
    assert isinstance(greedy.exception(), MemoryError)
    assert [future.result() for future in others] == [n * n for n in range(200)]
    assert len(runs(tmp_path, "a")) == 2
    with contextlib.suppress(psutil.NoSuchProcess):
        assert not system.is_running(psutil.Process(int((tmp_path / "child").read_text())))


@pytest.mark.parametrize("work", ["tasks", "training"])
def test_hosts_that_are_killed_cut_off_or_frozen_lose_nothing(bare, center, dealt, tmp_path, work):
    """All three at once, since each takes a lease's time. The last two come back by themselves."""
    with contextlib.closing(Relay(bare._address)) as cable, ThreadPoolExecutor(1) as thread:
        addresses = {"killed": bare._address, "cut": cable.address, "frozen": bare._address}
        hosts = {name: join(center, address, name) for name, address in addresses.items()}
        workers = {name: worker_of(bare, name) for name in hosts}
        wait_for_workers(bare, 3)
        frozen = family(hosts["frozen"])
        faults = {
            "killed": lambda: for_each(family(hosts["killed"]), psutil.Process.kill),
            "cut": cable.is_connected.clear,
            "frozen": lambda: [process.suspend() for process in frozen],
        }
        if work == "tasks":
            held = [bare.options(retries=0).submit(hold, tmp_path, name) for name in "abc"]
            wait_until(lambda: all(runs(tmp_path, name) for name in "abc"))
        else:
            step = thread.submit(train, bare)
        for name, fault in faults.items():
            wait_until(lambda name=name: leases_of(bare, workers[name]))
            fault()
        release(tmp_path)
        join(center, bare._address, "spare")
        if work == "tasks":
            assert [future.result() for future in held] == list("abc")
            assert [len(runs(tmp_path, name)) for name in "abc"] == [2, 2, 2]
        else:
            assert step.result().retries >= 3
        wait_until(lambda: [worker.host for worker in bare.workers()] == ["spare"])

        cable.is_connected.set()
        for process in frozen:
            process.resume()
        back = {worker_of(bare, name).pid for name in ("cut", "frozen")}
        wait_until(
            lambda: back <= set(bare.map(lambda _: time.sleep(0.05) or os.getpid(), "x" * 9))
        )


def test_tasks_that_outlast_three_leases_or_keep_the_gil_run_once(bare, center, pinned, tmp_path):
    """Meanwhile, a relief worker runs another master's tiles."""
    center.start(
        "worker", "--workers", 2, "--device", "cpu", env={"ADD_PACKAGE_URL": bare._address.url()}
    )
    wait_for_workers(bare, 2)
    long = [bare.submit(nap, tmp_path, "a", 31), bare.submit(keep_the_gil, tmp_path, "b", 31)]
    wait_until(lambda: runs(tmp_path, "a") and runs(tmp_path, "b"))
    with ap.connect(bare._address.url()) as other:
        run = check(small_cnn(norm=True), other, randn(4, 3, 8, 8), split="batch")
    assert [name.rpartition("-")[2] for name in run.jobs_by_worker] == ["relief"]
    assert not any(future.done() for future in long)
    assert len(bare.workers()) == 2
    assert [future.result() for future in long] == ["a", "b"]
    assert [len(runs(tmp_path, name)) for name in "ab"] == [1, 1]


@posix
def test_what_waits_behind_a_task_that_keeps_the_gil_goes_to_others(cluster, tmp_path):
    def task(number):
        return keep_the_gil(tmp_path, number, 60) if number == 900 else number

    with pytest.raises(KeyError), cluster.options() as executor:
        pending = [executor.submit(task, number) for number in range(1500)]
        hog = pending.pop(900)
        assert [future.result(30) for future in pending] == [n for n in range(1500) if n != 900]
        assert hog.running()
        raise KeyError
    wait_until(lambda: not psutil.pid_exists(runs(tmp_path, 900)[0]))


MASTER = """
    import pathlib, sys, time, add_package as ap
    sys.path.insert(0, {tests!r})
    from task_fixtures import hold, square
    with ap.connect() as cluster:
        print(cluster._queue.id, flush=True)
        held = cluster.options(retries=0).submit(hold, {folder!r}, "a")
        print(sum(cluster.map(square, range(2000))), held.result(), flush=True)
"""


def start_master(address, folder):
    folder.mkdir()
    code = MASTER.format(tests=str(Path(__file__).parents[1]), folder=str(folder))
    process = python(code, env={**os.environ, "ADD_PACKAGE_URL": address.url()})
    keys = f"*:master:{process.stdout.readline().strip()}:*"
    return process, keys, wait_until(lambda: runs(folder, "a"))[0]


def test_a_frozen_master_goes_on_and_a_killed_ones_jobs_stop(cluster, tmp_path):
    server = client(cluster._address)
    frozen, frozen_keys, _ = start_master(cluster._address, tmp_path / "frozen")
    psutil.Process(frozen.pid).suspend()
    try:
        killed, killed_keys, pid = start_master(cluster._address, tmp_path / "killed")
        killed.kill()
        killed.communicate()
        assert cluster.submit(square, 3).result() == 9  # Both workers were held.
        wait_until(lambda: cluster.submit(int).result() == 0 and not psutil.pid_exists(pid))
        lives = [server.pttl(key) for key in server.keys(killed_keys)]
        assert lives
        assert all(life != -1 and life <= 51_000 for life in lives)
        server.delete(*server.keys(frozen_keys))  # As their expiry would.
        release(tmp_path / "frozen")
    finally:
        psutil.Process(frozen.pid).resume()
    assert frozen.communicate()[0] == f"{sum(n * n for n in range(2000))} a\n"
    assert len(runs(tmp_path / "killed", "a")) == 1


def test_broken_writes_and_an_emptied_redis_lose_nothing_and_double_nothing(own_redis, tmp_path):
    claim, commit = (scripts()[name].sha.encode() for name in ("claim", "commit"))
    arrays = [np.full(size, n) for n, size in enumerate([1, 100_000, 300_000] * 20)]
    with (
        contextlib.closing(Relay(own_redis.address)) as cable,
        ap.local(
            2,
            device="cpu",
            redis_url=own_redis.url.replace(str(own_redis.address), str(cable.address)),
        ) as cluster,
    ):
        accepted = []

        def echo_all():
            accepted.clear()
            pending = [cluster.submit(identity, array) for array in arrays]
            for number, future in enumerate(pending):
                future.add_done_callback(lambda _, number=number: accepted.append(number))
            assert all(np.array_equal(f.result(), a) for f, a in zip(pending, arrays, strict=True))
            wait_until(lambda: len(accepted) >= len(arrays))
            assert sorted(accepted) == list(range(len(arrays)))

        for work in (echo_all, lambda: train(cluster)):
            cable.break_within[:] = [b"HSET", b":inbox", b"RPUSH", claim, commit]
            cable.break_after[:] = [b"HSET", b"RPUSH", claim, claim, commit, commit]
            work()
            assert cable.break_within == cable.break_after == []

        stored = cluster.put(arrays[2])
        held = cluster.submit(hold, tmp_path, "a")

        def total(array, is_held):
            time.sleep(0.02)
            if is_held:
                hold(tmp_path, "b")
            return array.sum()

        sums = [cluster.submit(total, stored, number >= 25) for number in range(50)]
        wait_until(lambda: runs(tmp_path, "a") and sums[0].done())
        own_redis.stop()
        assert not sums[-1].done()
        release(tmp_path)
        own_redis.start()
        assert (held.result(), {future.result() for future in sums}) == ("a", {600_000})


def test_200_mb_of_tasks_flow_through_a_redis_of_64_mb(own_redis):
    own_redis.client.config_set("maxmemory", "64mb")
    with ap.local(2, device="cpu", redis_url=own_redis.url) as cluster:
        pending = [cluster.submit(np.negative, np.full(1 << 18, n)) for n in range(100)]
        assert all((future.result() == -n).all() for n, future in enumerate(pending))
    assert "errorstat_OOM" not in own_redis.client.info("errorstats")
    assert own_redis.client.keys() == []


def test_without_workers_tasks_warn_then_go_on_or_fail(
    own_redis, center, pinned, monkeypatch, caplog
):
    monkeypatch.setenv("ADD_PACKAGE_WAIT", "4")
    with ap.connect(own_redis.address.url()) as impatient:
        with pytest.raises(ap.NoWorkers, match="has no live worker"):
            impatient.submit(square, 2).result()
        assert "Waiting up to 4 s" in caplog.text
    caplog.clear()
    monkeypatch.setenv("ADD_PACKAGE_WAIT", "60")
    with ap.connect(own_redis.address.url()) as patient, ThreadPoolExecutor(1) as thread:
        future = patient.submit(square, 3)
        step = thread.submit(check, conv(), patient, randn(2, 3, 4, 4), split="batch")
        wait_until(lambda: "has no live worker" in caplog.text)
        join(center, own_redis.address, "late")
        assert (future.result(), list(step.result().jobs_by_worker)) == (9, ["late-0"])


def test_without_redis_a_task_fails_with_the_cause(own_redis, monkeypatch):
    monkeypatch.setenv("ADD_PACKAGE_WAIT", "1")
    with ap.connect(own_redis.address.url()) as cluster:
        own_redis.stop()
        with pytest.raises(ap.Error, match=f"Redis at {own_redis.address} does not answer"):
            cluster.submit(square, 2).result()


CLOCK = """
import time
seconds, nanoseconds = time.time, time.time_ns
time.time, time.time_ns = lambda: seconds() + {0}, lambda: nanoseconds() + {0} * 10**9
"""


def test_clocks_that_differ_by_an_hour_change_nothing(bare, center, dealt, tmp_path):
    for name, offset in (("ahead", 3600), ("behind", -3600)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "sitecustomize.py").write_text(CLOCK.format(offset))
        join(center, bare._address, name, env={"PYTHONPATH": str(tmp_path / name)})
    wait_for_workers(bare, 2)
    limited = bare.options(retries=0, time_limit=30)
    clocks = limited.map(
        lambda name: meet(tmp_path, 2) or (nap(tmp_path, name, 1.5) and time.time()), "ab"
    )
    assert sorted(round((clock - time.time()) / 3600) for clock in clocks) == [-1, 1]
    assert [len(runs(tmp_path, name)) for name in "ab"] == [1, 1]
    run = train(bare)
    assert (run.retries, len(run.jobs_by_worker)) == (0, 2)
