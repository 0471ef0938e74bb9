"""A center computer for tests: real commands, with a home folder of its own, and sshds to reach."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

import add_package as ap
from add_package import system
from add_package.broker.server import find_program
from add_package.cluster import state
from sshd import SSHD, Sshd, make_key
from support import check, for_each, randn, small_cnn, wait_until

needs_sshd = pytest.mark.skipif(not SSHD or sys.platform == "win32", reason="no sshd")
needs_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="needs root on Linux"
)
COMMAND = [sys.executable, "-m", "add_package"]
# A cluster on loopback sends no mDNS anyway. This keeps a mistaken test off the machine's network.
NO_DISCOVERY = {"ADD_PACKAGE_DISCOVERY": "off"}


def redis_has_tls():
    check = [find_program(), "--tls-auth-clients", "no", "--port", "none"]
    return "tls-auth-clients" not in subprocess.run(check, capture_output=True, text=True).stderr


class Center:
    """Runs the real commands as a user would, and finds the processes that they leave."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.sshds = folder, []
        self.ssh = folder / "user" / ".ssh"
        self.ssh.mkdir(parents=True)
        self.env = {"HOME": str(self.ssh.parent), "TEST_CENTER": str(folder), **NO_DISCOVERY}
        # A supervisor that is killed cannot remove its temporary folder.
        self._temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self.env["TMPDIR"] = self._temporary.name
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)

    def host(self, *, known=True, key=None, env=None, **options):
        """Starts an sshd. By default it is known, and takes the key that ssh would use."""
        if not (key or (self.ssh / "id_ed25519").exists()):
            make_key(self.ssh / "id_ed25519")
        own = {"TEST_CENTER": str(self.folder), "TMPDIR": self._temporary.name}
        env = own | NO_DISCOVERY | (env or {})
        sshd = Sshd(
            self.folder / f"host{len(self.sshds)}",
            key or self.ssh / "id_ed25519",
            env=env,
            **options,
        )
        self.sshds.append(sshd)
        if known:
            with (self.ssh / "known_hosts").open("a") as file:
                file.write(sshd.known_hosts_line)
        return sshd

    def start(self, *arguments, command=COMMAND, env=None, **options):
        """Starts a command, and returns its process."""
        options = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **options,
        }
        environment = {**os.environ, **self.env, **(env or {})}
        return subprocess.Popen(
            [*command, *map(str, arguments)], env=environment, text=True, cwd=self.folder, **options
        )

    def run(self, *arguments, code=0, **options):
        """Runs a command, checks its exit code, and returns its standard output and error."""
        process = self.start(*arguments, **options)
        output, errors = process.communicate(timeout=240)
        assert (process.returncode, "Traceback" in errors) == (code, False), output + errors
        return output, errors

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options)[0])

    def up(self, *arguments, **options):
        """Runs `up` with no worker on the center and one on each host, and returns its JSON."""
        return self.json("up", "--no-center-worker", "--workers-per-host", 1, *arguments, **options)

    def processes(self):
        """Returns all processes that this center has started, here or on its hosts."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_redis = process.cwd().startswith(str(self.folder / "home" / "center"))
                if is_redis or process.environ().get("TEST_CENTER") == str(self.folder):
                    found.append(process)
        return [process for process in found if system.is_running(process)]

    def running(self, module):
        """Returns those of its processes that run this module."""
        found = for_each(self.processes(), lambda p: module in p.cmdline() and p)
        return list(filter(None, found))

    def assert_nothing_is_left(self, seconds=60):
        """Waits for all to end, far less long than forgotten workers linger by themselves."""
        wait_until(lambda: not self.processes(), seconds)

    @property
    def address(self):
        return state.running().address

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for sshd in self.sshds:
            sshd.stop()
        self._temporary.cleanup()


def script(path, text):
    """Writes a shell script that can be run, and returns its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def hosts_that_compute():
    """Checks a model on the running cluster, and returns the hosts that took part.

    A test that expects several needs the fixture `dealt`.
    """
    with ap.connect() as cluster:
        run = check(small_cnn(norm=True), cluster, randn(12, 3, 16, 16), split="batch", tile=1)
        return {worker.host for worker in cluster.workers() if worker.name in run.jobs_by_worker}
