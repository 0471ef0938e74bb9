"""Fixtures for the dashboard's tests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import add_package as ap
from add_package.broker.keys import Keys
from browser import CHROMIUM, DRIVER, open_chromium
from dashboard_fixtures import serving
from support import client, wait_until


@pytest.fixture
def dashboard():
    with serving() as server:
        yield server


@pytest.fixture
def shown(cluster, monkeypatch):
    """Makes `cluster` the one that a dashboard shows, without the programs of earlier tests."""
    monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())
    monkeypatch.setattr(cluster._queue.status, "_runs", {})
    monkeypatch.setattr(cluster._queue.status, "_errors", {})
    keys = Keys(cluster._address.cluster)
    with client(cluster._address) as redis:
        redis.delete(keys("statuses"), keys("status_times"))


@pytest.fixture
def watched(cluster, shown, dashboard):
    """A program's connection to `cluster`, which `dashboard` shows."""
    # A page that a slow machine holds up must not miss any report.
    key = Keys(cluster._address.cluster)("watched")
    ended = threading.Event()

    def keep_watching():
        with client(cluster._address) as redis:
            while not ended.wait(0.05):
                redis.set(key, 1, px=60_000)
            redis.delete(key)

    with ThreadPoolExecutor(1) as pool, ap.connect() as master:
        pool.submit(keep_watching)
        try:
            wait_until(lambda: master._queue._jobs.telemetry.is_watched)
            yield master
        finally:
            ended.set()


@pytest.fixture(scope="module")
def shared_chromium():
    pytest.importorskip("selenium")
    if not (CHROMIUM and DRIVER):
        pytest.skip("no Chromium with its driver")
    with open_chromium() as browser:
        yield browser


@pytest.fixture
def chromium(shared_chromium):
    yield shared_chromium
    shared_chromium.get("about:blank")  # Or the page would go on watching.
    shared_chromium.get_log("browser")
