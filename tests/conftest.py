import contextlib
import gc
import os
import runpy
import signal
import weakref
import zlib
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

import add_package as ap
from add_package import system
from add_package.data.folders import shares
from add_package.planning.profiler import Profiler, profiled_by
from add_package.prediction import predict_policy, sessions
from add_package.training.coordinator.training_policy import decided_by
from center_fixture import Center
from eager_policy import EagerPolicy, EagerPredicting, on_each_round
from exchange_fixtures import recomputing
from fixed_profiler import FixedProfiler
from in_process_cluster import InProcessCluster
from support import OwnRedis, wait_for_workers, wait_until

# Only the emulated hosts switch it on.
os.environ["ADD_PACKAGE_DISCOVERY"] = "off"
# Workers honour it, and their threads decide how the planner shares out tiles.
os.environ.pop("OMP_NUM_THREADS", None)

VISION_SITE = Path(__file__).parents[1] / "benchmarks" / "vision_site"
runpy.run_path(str(VISION_SITE / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(VISION_SITE), os.getenv("PYTHONPATH")])
)

# Seeded and quick. For a wider search: EXAMPLES=2000 pytest tests/tiling/test_properties.py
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

    gc.collect()  # PyTorch leaves a DataLoader that has raised in a cycle, with its processes.
    wait_until(lambda: not any(map(is_left, psutil.Process().children(recursive=True))))


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No test may find, or disturb, a cluster of the person who runs it."""
    assert gc.isenabled()  # See quick_start.py.
    monkeypatch.setenv("ADD_PACKAGE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ADD_PACKAGE_URL", raising=False)
    monkeypatch.setattr(shares, "_shares", {})
    torch.manual_seed(0)


@pytest.fixture
def unseen_weights(request, isolated):
    """For a test that counts a first call's bytes. With the usual seed, Redis or the workers may
    still hold equal weights of an earlier test, and they would not travel."""
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


@pytest.fixture(autouse=True)
def new_profiler():
    """The scheduler runs as it ships, and has learnt nothing from an earlier test."""
    with profiled_by(Profiler):
        yield


@pytest.fixture
def pin_plan(new_profiler):
    """`pin_plan(**figures)` gives the planner a `FixedProfiler` from now on."""
    with contextlib.ExitStack() as stack:
        yield lambda **figures: stack.enter_context(profiled_by(partial(FixedProfiler, **figures)))


@pytest.fixture
def pinned(pin_plan):
    """For a test that counts jobs or bytes: a busy machine changes no plan, and races no tile."""
    pin_plan()


@pytest.fixture
def fused():
    """For a test of tiles that recompute their halos, where the planner might exchange them."""
    with recomputing():
        yield


@pytest.fixture
def dealt(pin_plan):
    """As `pinned`, and every worker gets tiles: a quick one cannot take them all from one list."""
    pin_plan(share_a_list=False)


@pytest.fixture
def decide(pin_plan):
    """Sets what `split="auto"` does from now on. "local" and "spread" also end its earlier
    decisions, and "as before" leaves it those."""

    def decide(where):
        if where != "as before":
            pin_plan(force=where)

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
def in_process():
    """Two workers in this process, with no Redis. It serves tests of ops and of recording."""
    with InProcessCluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def dask():
    """A Client with two workers. It sets OMP_NUM_THREADS here, which no later test may inherit."""
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    before = set(os.environ)
    with distributed.Client(n_workers=2, **options) as client:
        for name in set(os.environ) - before:
            del os.environ[name]
        yield client


@pytest.fixture
def ctrl_c_raises():
    """A shell starts a background job with that signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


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
        names = "test_up", "test_ssh", "test_network", "test_installing", "test_join", "test_doctor"
        apart = "test_ssh_config", "test_join_network"
        names += ("test_remote_hosts",)
        uses_ports = item.path.stem.startswith(names) and item.path.stem not in apart
        group = "ports" if uses_ports or "logs" in item.name else item.path.stem
        if item.path.parent.name == "compatibility":  # They share one cluster.
            group = "compatibility"
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.accelerator.is_available():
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
def policy():
    """The `EagerPolicy` that training follows. A test may set its thresholds."""
    with decided_by(policy := EagerPolicy()):
        yield policy


@pytest.fixture
def spread(policy, pinned, caplog):
    """Training uses the workers. This lists each merged round's worker and batches."""
    rounds = []
    caplog.set_level("INFO", "add_package.training.rounds")  # `caplog` leaves the rounds out.
    with on_each_round(lambda worker, batches, loss: rounds.append((worker, batches))):
        yield rounds


@pytest.fixture
def predicting(pinned, monkeypatch):
    """`predict` uses the workers, and has learnt nothing from an earlier test."""
    monkeypatch.setattr(sessions, "_sessions", weakref.WeakKeyDictionary())
    with predict_policy.decided_by(policy := EagerPredicting()):
        yield policy


@pytest.fixture
def keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    floatx, policy = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")
    keras.utils.set_random_seed(0)
    yield keras
    keras.config.set_floatx(floatx)
    keras.config.set_dtype_policy(policy)
