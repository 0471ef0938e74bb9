import contextlib
import math
import os
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

import add_package as ap
from add_package import system
from add_package.master import choice, dispatch, planner, search, speeds, staying
from add_package.training import epoch, pacing, partner
from add_package.training.spreading import Spreading
from add_package.training.tally import Tally
from center import Center
from support import OwnRedis, wait_for_workers, wait_until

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


@pytest.fixture(autouse=True)
def steady(request, monkeypatch):
    """Workers keep their nominal speeds and no tile is raced, so that a busy machine changes no
    plan and no count of jobs. A test of those two mechanisms asks for `adaptive`."""
    monkeypatch.setattr(speeds, "_by_transport", type(speeds._by_transport)())
    if "adaptive" not in request.fixturenames:
        monkeypatch.setattr(speeds.Speeds, "_set", lambda *measurement: None)
        monkeypatch.setattr(dispatch, "_STRAGGLER_SECONDS", math.inf)


@pytest.fixture
def adaptive():
    """Turns `steady` off."""


@pytest.fixture
def dealt(monkeypatch):
    """Each worker is dealt tiles, so that a quick one cannot take them all from the common list."""
    monkeypatch.setattr("add_package.master.dealer._ABOUT_EQUAL", 0)


@pytest.fixture
def decide(monkeypatch):
    """Sets what `split="auto"` does from now on. "local" and "spread" also let its earlier
    decisions expire; "as before" leaves it those."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(staying, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(planner, "_REPLAN_SECONDS", -1)
    monkeypatch.setattr(speeds.Speeds, "probe", lambda speeds: None)
    monkeypatch.setattr(search, "masters_flops", lambda device, threads: 1e-3)
    monkeypatch.setattr(search, "_RECORDING_EFFORT", 0)
    monkeypatch.setattr(search, "_COMPARING_EFFORT", 0)
    monkeypatch.setattr(choice.Lessons, "local_factor", 1.0)

    def decide(where):
        if where != "as before":
            clock.now += 1000
            monkeypatch.setattr(search, "_TRIVIAL_EFFORT", {"local": math.inf, "spread": 0}[where])

    decide("local")
    return decide


@pytest.fixture(scope="session")
def shared_cluster(no_process_is_left):
    with ap.local(2, device="cpu") as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """Two CPU workers. A test may kill them: the next waits until they are back."""
    wait_for_workers(shared_cluster, 2)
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
        if item.path.parent.name == "compatibility":  # They share one cluster.
            group = "compatibility"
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


@pytest.fixture
def spread(monkeypatch):
    """`train_epoch` uses the workers, however small the work, and waits for one that is slow to
    start. Lists each merged round."""
    rounds, add, take = [], Tally.add, Spreading._take

    def take_once_all_are_there(spreading, copy):
        are_there = all(other.blocks is not None for other in spreading._team.partners.values())
        return take(spreading, copy) if are_there else []

    def note(tally, worker, batches, *rest):
        if worker != "this computer":
            rounds.append((worker, batches))
        add(tally, worker, batches, *rest)

    monkeypatch.setattr(Tally, "add", note)
    monkeypatch.setattr(Spreading, "_take", take_once_all_are_there)
    monkeypatch.setattr(pacing, "SHORTEST_EPOCH_SECONDS", 0)
    monkeypatch.setattr(pacing, "WORTH_SPREADING", 0)
    monkeypatch.setattr(pacing, "can_keep_up", lambda *conditions: True)
    monkeypatch.setattr(epoch, "_TIMING_SECONDS", 0)
    monkeypatch.setattr(partner, "_GRACE_SECONDS", math.inf)
    monkeypatch.setattr(speeds.Speeds, "probe", lambda speeds: None)
    return rounds
