"""A user's computer, which knows add_package only by its commands and its public names."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

FILES, PROGRAMS = (Path(__file__).parent / name for name in ("files", "programs"))
ADD_PACKAGE = ("-m", "add_package")


class User:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "center"
        self.home.mkdir(0o700)
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(("ADD_PACKAGE_", "SSH_"))},
            "ADD_PACKAGE_HOME": str(self.home),
            "CUDA_VISIBLE_DEVICES": "",
            "TQDM_DISABLE": "1",
            "OMP_NUM_THREADS": "1",  # On a busy computer, threads mostly wait for each other.
            "PYTHONUTF8": "1",
        }

    def run(self, *arguments, code=0, **env):
        """Runs Python to its end."""
        options = {"capture_output": True, "timeout": 240, **self._options(env)}
        done = subprocess.run([sys.executable, *map(str, arguments)], **options)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def json(self, *arguments, command=ADD_PACKAGE, **options):
        answer = json.loads(self.run(*command, *arguments, "--json", **options).stdout)
        assert answer["version"] == 1
        return answer

    @contextlib.contextmanager
    def running(self, *arguments, **env):
        """A command that goes on until it is stopped."""
        command = [sys.executable, *ADD_PACKAGE, *map(str, arguments)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, **self._options(env)) as process:
            try:
                yield process
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    parent = psutil.Process(process.pid)
                    for member in (parent, *parent.children(recursive=True)):
                        with contextlib.suppress(psutil.NoSuchProcess):
                            member.kill()

    def _options(self, env):
        env = {**self.env, **{name: str(value) for name, value in env.items()}}
        return {"env": env, "cwd": self.folder, "stdin": subprocess.DEVNULL, "encoding": "utf-8"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.2)


def assert_has_form(new, old, where="the document"):
    """Each key of `old` is in `new`, with a value of the same type. New keys may join them."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), where
        for key in old:
            assert_has_form(new[key], old[key], key)
    elif isinstance(old, list):
        assert isinstance(new, list) and (new or not old), where
        for item in new if old else ():
            assert_has_form(item, old[0], where)
    else:
        assert type(new) is type(old) or {type(new), type(old)} == {int, float}, where
