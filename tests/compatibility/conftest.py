import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sysconfig

import pytest

from .user import FILES, User, free_port, wait_until


@pytest.fixture
def user(tmp_path):
    """A user who has no cluster."""
    return User(tmp_path)


@pytest.fixture(scope="package")
def redis_url(tmp_path_factory):
    """A server that the user started."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    names = ("redis-server", "valkey-server", "memurai")
    if not (program := next(filter(None, (shutil.which(n, path=path) for n in names)), None)):
        pytest.skip("no Redis server on PATH")
    port, password = free_port(), secrets.token_hex(16)

    def answers():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--requirepass", password]
    folder = tmp_path_factory.mktemp("redis")
    with subprocess.Popen(
        [*command, "--save", ""], cwd=folder, stdout=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(answers)
            yield f"redis://:{password}@127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="package")
def owner(tmp_path_factory, redis_url):
    """A user with a cluster: the host laptop2, which has two workers and the released cache."""
    user = User(tmp_path_factory.mktemp("owner"))
    laptop2 = user.folder / "laptop2"
    laptop2.mkdir(0o700)
    # Without their dates, because a cache drops what was not used for long.
    shutil.copytree(FILES / "data-1", laptop2 / "data-1", copy_function=shutil.copyfile)
    user.json(
        "up",
        "--no-center-worker",
        "--redis-url",
        redis_url,
        "--link",
        "direct",
        "--port",
        free_port(),
    )
    try:
        user.url = user.json("invite", "--address", "127.0.0.1")["url"]
        with user.running(
            *("worker", user.url, "--workers", 2, "--device", "cpu", "--name", "laptop2"),
            ADD_PACKAGE_HOME=laptop2 / "state",
            ADD_PACKAGE_WORKER_HOME=laptop2,
            ADD_PACKAGE_MEMORY="2GB",
            ADD_PACKAGE_LINGER=60,
        ):
            wait_until(lambda: len(user.json("status")["workers"]) == 2)
            yield user
            assert "laptop2" in user.json("down")["stopped"]
    finally:
        user.json("down")
