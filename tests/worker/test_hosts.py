"""A host's name, its temporary folder, and its cache."""

import errno
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from add_package import cli
from add_package.broker import hosts
from add_package.storage.files import MIN_BYTES
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import Blob
from add_package.worker import agent
from center_fixture import needs_root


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
    assert host_cache.save(f"{'b' * 32}.result", Blob([bytes(MIN_BYTES)]))
    for path in tmp_path.iterdir():
        os.utime(path, (0, 0))
    asked, tried, unlink = [], [], Path.unlink
    monkeypatch.setattr(Path, "unlink", lambda path: tried.append(path) or unlink(path))
    host_cache.sweep(lambda master: asked.append(master) or {kept.ref.digest})
    assert (set(tmp_path.iterdir()), asked, len(tried)) == (others, ["a" * 16], 2)
