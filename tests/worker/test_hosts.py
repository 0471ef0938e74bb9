"""A host's name, its temporary folder, and the jobs that are pinned to its workers."""

import errno
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import add_package as ap
from add_package import cli
from add_package.broker import hosts
from add_package.broker.jobs import PROBE, Job
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import Blob
from add_package.worker import agent
from center_fixture import needs_root
from support import client, kill, master_key, wait_until
from task_fixtures import hold, release, runs, unheard_of
from training_fixtures import Counter, Numbers, assert_saw_once, loader, mean_target, sgd


def test_workers_that_join_at_the_same_moment_get_different_names(own_redis, monkeypatch):
    names, together, read = [], threading.Barrier(4), hosts.read
    waited = threading.local()

    def read_before_anyone_has_joined(connection):
        listed = read(connection)
        if not vars(waited):
            waited.once = together.wait(60)
        return listed

    monkeypatch.setattr(hosts, "read", read_before_anyone_has_joined)
    monkeypatch.setattr(agent.logging, "basicConfig", lambda **options: None)
    monkeypatch.setattr(agent.Agent, "start_workers", lambda *arguments: None)
    monkeypatch.setattr(agent, "serve", lambda a, *_, **__: names.append(a.host.name) or True)
    level = (logger := agent.logging.getLogger("add_package")).level
    with ThreadPoolExecutor(4) as pool:
        codes = list(pool.map(cli.main, [["worker", own_redis.address.url(), "--name", "PC"]] * 4))
    logger.setLevel(level)
    assert (codes, sorted(names)) == ([0] * 4, ["pc", "pc.2", "pc.3", "pc.4"])


@needs_root
def test_a_full_temporary_folder_is_named_and_the_worker_comes_back_with_room(tmp_path):
    code = """if True:
        import contextlib, os, tempfile, time, add_package as ap
        with ap.local(1, device="cpu") as cluster:
            ballast = os.path.join(tempfile.gettempdir(), "ballast")
            with contextlib.suppress(OSError), open(ballast, "wb", buffering=0) as file:
                while True:
                    file.write(bytes(4096))
            (worker,) = cluster.workers()
            # Its page of the folder would be free again, and be enough for the next.
            page = next(
                open(path, "rb")
                for path in (f"/proc/{worker.pid}/fd/{n}" for n in range(3, 99))
                if os.readlink(path).startswith(tempfile.gettempdir())
            )
            os.kill(worker.pid, 9)
            print(cluster.submit(int).exception(60))
            os.remove(ballast)
            deadline = time.monotonic() + 120
            while not cluster.workers() and time.monotonic() < deadline:
                time.sleep(0.05)
            print(cluster.submit(abs, -7).result())
    """
    mount = f'mount -t tmpfs -o size=1m none "{tmp_path}" && exec "$@"'
    command = ["unshare", "-m", "sh", "-c", mount, "sh", sys.executable, "-c", code]
    env = {**os.environ, "TMPDIR": str(tmp_path), "ADD_PACKAGE_WAIT": "1"}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    error, answer = done.stdout.splitlines()
    for text in (error, done.stderr):
        assert f"temporary folder {tmp_path} " in text
        assert os.strerror(errno.ENOSPC) in text
    assert answer == "7"


def test_a_sweep_removes_only_the_host_caches_own_files(tmp_path, monkeypatch):
    host_cache, kept, dropped = HostCache(tmp_path), Blob([b"kept"]), Blob([b"dropped"])
    tmp_path.chmod(0o700)
    (tmp_path / "data-1").mkdir()
    for name in ("notes.txt", "loader-3.sock", "my.result"):
        (tmp_path / name).touch()
    host_cache.put("a" * 16, kept)
    others = set(tmp_path.iterdir())
    host_cache.put("a" * 16, dropped)
    assert host_cache.put_result("b" * 32, dropped)
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    asked, tried, unlink = [], [], Path.unlink
    monkeypatch.setattr(Path, "unlink", lambda path: tried.append(path) or unlink(path))
    host_cache.sweep(lambda master: asked.append(master) or {kept.ref.digest})
    assert (set(tmp_path.iterdir()), asked, len(tried)) == (others, ["a" * 16], 2)


@pytest.mark.parametrize("ending", ["its worker is free", "its worker dies"])
def test_a_job_that_may_not_be_stolen_waits_for_its_worker(cluster, master, tmp_path, ending):
    task = master.options(retries=0).submit(unheard_of(hold), tmp_path, "task")
    (pid,) = wait_until(lambda: runs(tmp_path, "task"))
    (busy,) = (worker for worker in cluster.workers() if worker.pid == pid)

    def pinned(may_be_stolen):
        answers, ballast = queue.SimpleQueue(), Blob([b"ballast"])
        body = {"ballast": ballast.ref, "compute": False}
        job = Job(PROBE, body, lambda _, answer: answers.put(answer), [ballast], pin=busy.id)
        job.may_be_stolen = may_be_stolen
        master._queue.submit(job)
        return answers

    try:
        # The last would be the first to go, so the one before it shows that it was passed over.
        _, stolen, waiting = master.submit(int).result(), pinned(True), pinned(False)
        assert stolen.get(timeout=60).worker_id != busy.id
        key = master_key(master, f"pinned:{busy.id}")
        assert (client(cluster._address).llen(key), waiting.empty()) == (1, True)
        if ending == "its worker dies":
            kill(pid)
            assert isinstance(task.exception(), ap.WorkerLost)
    finally:
        release(tmp_path)
    assert (waiting.get(timeout=60).worker_id == busy.id) == (ending == "its worker is free")


def test_a_round_waits_for_the_worker_that_has_its_replica(cluster, master, spread, tmp_path):
    server, submit, troubles, held = client(cluster._address), master._queue.submit, [], []

    def release_once_a_round_could_have_been_stolen():
        def another_has_idled():
            seconds, _ = server.time()
            waiting = server.hgetall(f"add-package:{cluster._address.cluster}:waiting")
            return any(0 < int(since) < (seconds - 1) * 1000 for since in waiting.values())

        try:
            wait_until(lambda: troubles or another_has_idled())
        finally:
            release(tmp_path)

    def watch(job):
        if job.kind == "round":
            on_done = job.on_done

            def note(job, outcome):
                troubles.extend(filter(None, [getattr(outcome, "body", {}).get("trouble")]))
                on_done(job, outcome)

            job.on_done = note
            if spread and not held:
                held.append(cluster.submit(unheard_of(hold), tmp_path, "task"))
                wait_until(lambda: runs(tmp_path, "task"))
                threading.Thread(target=release_once_a_round_could_have_been_stolen).start()
        submit(job)

    master._queue.submit, model = watch, Counter()
    batches = loader(Numbers(1200, lambda index: None), 4, shuffle=False)
    loss = ap.train_epoch(model, batches, mean_target, sgd(model), master)
    assert_saw_once(model, loss, range(1200))
    assert (held[0].result(), troubles) == ("task", [])
