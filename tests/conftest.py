import contextlib
import os

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

import add_package as ap
from add_package import system
from center import Center
from support import OwnRedis, wait_until

# Seeded and quick. For a wider search: EXAMPLES=2000 pytest tests/test_properties.py
settings.register_profile(
    "seeded",
    derandomize="EXAMPLES" not in os.environ,
    max_examples=int(os.environ.get("EXAMPLES", 60)),
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def no_process_is_left():
    yield

    def is_left(process):
        with contextlib.suppress(psutil.Error):  # Dask has multiprocessing start its tracker.
            return system.is_running(process) and "resource_tracker" not in str(process.cmdline())

    wait_until(lambda: not any(map(is_left, psutil.Process().children(recursive=True))))


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test may find, or disturb, a cluster of the person who runs it."""
    monkeypatch.setenv("ADD_PACKAGE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ADD_PACKAGE_URL", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_cluster(no_process_is_left):
    with ap.local(2, device="cpu") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Two CPU workers. A test may kill them: the next waits until they are back."""
    wait_until(lambda: sum(psutil.pid_exists(w.pid) for w in shared_cluster.workers()) == 2)
    wait_until(lambda: sum(worker.ready for worker in shared_cluster._queue.workers) == 2)
    return shared_cluster


@pytest.fixture
def own_redis(tmp_path):
    server = OwnRedis(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two processes run the tests. Those that want the center's ports stay in one of them."""
    for item in items:
        uses_ports = item.path.stem in ("test_up", "test_ssh", "test_network", "test_installing")
        group = "ports" if uses_ports or "logs" in item.name else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() or torch.mps.is_available()
    ):
        pytest.skip("no GPU")


@pytest.fixture
def center(tmp_path, monkeypatch):
    with contextlib.closing(Center(tmp_path, monkeypatch)) as center:
        yield center


@pytest.fixture
def master(cluster):
    """Another program's connection to `cluster`, for a test to shut down."""
    with ap.connect(cluster._address.url()) as master:
        yield master
