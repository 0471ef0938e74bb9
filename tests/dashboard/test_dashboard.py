"""The dashboard's page in a real browser, its server, and the state that it shows."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
import torch

import add_package as ap
from add_package import system
from add_package.broker import hosts, roster
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import Keys
from add_package.broker.telemetry import TICK_SECONDS, TelemetryReport
from add_package.broker.tile_map import TileMap
from add_package.broker.watcher import ClusterSnapshot
from add_package.cli import main
from add_package.dashboard.hosts import HostTracker
from add_package.dashboard.masters import MasterTracker
from add_package.dashboard.server import Dashboard
from add_package.wire.signing import new_id, seal
from browser import CHROMIUM, DRIVER, open_chromium
from center_fixture import COMMAND
from support import client, conv, kill, python, randn, wait_until

MARKUP = "<img src=x onerror=alert(1)>"


@contextlib.contextmanager
def serving(host="127.0.0.1"):
    with Dashboard(host, 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def dashboard():
    with serving() as server:
        yield server


@pytest.fixture
def watched(cluster, dashboard, monkeypatch):
    """A program's connection to `cluster`, which `dashboard` shows."""
    monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())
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


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        browser.get(url)

    def texts(self, selector):
        """Returns the visible texts in one step, since the page may change between two."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter(node => node.checkVisibility()).map(node => node.textContent)"""
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, text=""):
        def is_there():
            time.sleep(0.1)
            return any(text in found for found in self.texts(selector))

        wait_until(is_there)


def request(port, path="/", method="GET", **headers):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    ) as connection:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


def state(server):
    time.sleep(0.05)
    return json.loads(request(server.port, "/state")[1])


def test_the_page_shows_a_run_its_errors_and_a_worker_that_died(chromium, dashboard, watched):
    page = Page(chromium, dashboard.url)
    workers = watched.workers()
    for worker in workers:
        page.wait_for(".workers li", f"{worker.name} cpu")
    fast = ap.distribute(conv(), watched, split="space", tile=8)
    with torch.no_grad():
        fast(randn(1, 3, 24, 32))
    page.wait_for("#board", "12 of 12 tiles")
    assert set(page.texts("#board li")) == fast.last_run.jobs_by_worker.keys()
    page.wait_for("#queue td", " tiles")
    heights = "return [...document.querySelectorAll('path.computing')].map(p => p.getBBox().height)"
    wait_until(lambda: any(chromium.execute_script(heights)))

    assert isinstance(watched.submit(int, MARKUP).exception(), ValueError)
    page.wait_for("#errors", f"ValueError: invalid literal for int() with base 10: '{MARKUP}'")
    assert not page.texts("img")
    kill(workers[0].pid)
    page.wait_for(".workers li", f"{workers[0].name} cpu, lost 1 time")
    assert not chromium.get_log("browser")
    loaded = chromium.execute_script("return performance.getEntriesByType('resource')")
    assert {entry["name"] for entry in loaded} == {f"{dashboard.url}state"}


def test_the_page_outlasts_its_cluster_its_redis_and_a_host(
    chromium, dashboard, own_redis, monkeypatch
):
    page = Page(chromium, dashboard.url)
    page.wait_for("#verdict", "No cluster is running. Start one with `add-package up`")
    monkeypatch.setenv("ADD_PACKAGE_URL", own_redis.address.url())
    page.wait_for("#verdict", "No worker is ready")
    own_redis.stop()
    page.wait_for("#verdict", f"Redis at {own_redis.address} does not answer")
    assert not page.texts("main")
    own_redis.start()

    connection = RedisConnection(own_redis.address)
    host = hosts.Host(MARKUP, new_id(), "tunnel", True, warnings=["<b>Old</b>"], memory_percent=42)
    worker = roster.Worker(f"{MARKUP}-0", MARKUP, 1, "cuda:0", new_id(), ready=True)

    def is_shown():
        hosts.heartbeat(connection, host, [])
        roster.heartbeat(connection, [worker])
        time.sleep(0.1)
        return page.texts(".host.ready .workers li")

    assert wait_until(is_shown) == [f"{MARKUP}-0 cuda:00 jobs"]
    hosts.heartbeat(connection, host, [], leaving=True)
    roster.heartbeat(connection, [], [worker.id])
    page.wait_for(".host.lost .workers .lost")
    assert page.texts(".host h3") == [MARKUP]
    assert page.texts(".host .error")[1:] == ["<b>Old</b>"]
    assert "SSH tunnel" in page.texts(".host")[0]
    assert not page.texts("img, b")
    connection.close()


def test_the_page_tells_what_is_past_and_explains_its_words(chromium, dashboard, monkeypatch):
    host = hosts.Host("a", "id", "local", True, errors=["old", "new"], error_ages=[130, 1])
    tracker, masters = HostTracker(), MasterTracker()
    tile_map = TileMap("step", range(4), None).as_report()
    reports = [report("gone", tile_map=tile_map), report("here", done={"round": 2})]
    for snapshot in (
        ClusterSnapshot(
            0, [host], [roster.Worker("a-0", "a", 1, "cpu", "1", ready=True)], {}, reports[:1]
        ),
        ClusterSnapshot(
            200, [host], [roster.Worker("a-0", "a", 2, "", "2")], {"here": []}, reports[1:]
        ),
    ):
        tracker.update(snapshot)
        masters.update(snapshot)
    shown = {"hosts": tracker.hosts({}), "workers": tracker.workers(), "tick_seconds": TICK_SECONDS}
    shown |= {"queue": masters.queue(), "board": masters.tile_map(), "errors": [], "verdict": ""}
    monkeypatch.setattr(dashboard.monitor, "state", lambda: json.dumps(shown).encode())
    page = Page(chromium, dashboard.url)
    page.wait_for("#queue", "batches of training")
    assert page.texts(".host .error.past") == ["2 minutes ago\nold"]
    assert page.texts(".host .error:not(.past)") == ["just now\nnew"]
    assert page.texts(".workers li") == ["a-0 lost 1 timestarting"]
    assert "gone, 3 minutes ago. It has left." in page.texts("#board")[0]


def test_the_page_follows_the_systems_theme_and_works_behind_a_token(chromium):
    grounds = set()
    with serving("0.0.0.0") as server:
        page = Page(chromium, f"http://127.0.0.1:{server.port}/?token={server.token}")
        page.wait_for("#verdict", "No cluster is running")
        for theme in ("dark", "light"):
            features = [{"name": "prefers-color-scheme", "value": theme}]
            chromium.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            script = "return getComputedStyle(document.body).backgroundColor"
            grounds.add(chromium.execute_script(script))
    assert len(grounds) == 2


def test_long_tasks_show_as_waiting_and_running_and_then_as_computing(dashboard, watched, tmp_path):
    def wait_for_file():
        (tmp_path / f"{os.getpid()}.started").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    def ours():
        return [(p["waiting"], p["running"], p["done"]) for p in state(dashboard)["queue"]]

    futures = [watched.submit(wait_for_file) for _ in range(20)]
    try:
        wait_until(lambda: len(list(tmp_path.glob("*.started"))) == 2)
        time.sleep(2 * TICK_SECONDS)  # So that they fill a whole tick.
        wait_until(lambda: (18, 2, {}) in ours())
        wait_until(lambda: all(w["marks"].endswith("h") for w in state(dashboard)["workers"]))
        wait_until(lambda: "jobs that have not ended" in state(dashboard)["verdict"])
    finally:
        (tmp_path / "go").touch()
    assert [future.result() for future in futures] == [None] * 20
    wait_until(lambda: (0, 0, {"task": 20}) in ours())
    wait_until(lambda: all(100 in worker["computing"] for worker in state(dashboard)["workers"]))


def test_masters_report_only_while_somebody_watches(cluster):
    keys = Keys(cluster._address.cluster)
    with client(cluster._address) as redis:
        redis.delete(keys("watched"))
        wait_until(lambda: not cluster._queue._jobs.telemetry.is_watched)
        redis.delete(keys("telemetry"))
        with ap.connect(cluster._address.url()) as master:
            assert master.submit(abs, -1).result() == 1
        assert not redis.exists(keys("telemetry"))
        redis.set(keys("watched"), 1, px=60_000)
        ap.connect(cluster._address.url()).shutdown()
        assert redis.pttl(keys("telemetry")) > 0
        redis.delete(keys("watched"))


def test_reports_that_are_not_ours_are_ignored_and_stop_no_job(dashboard, watched):
    key = Keys(watched._address.cluster)("telemetry")
    with client(watched._address) as redis:
        redis.set(key, "no stream", px=60_000)
        assert watched.submit(abs, -1).result() == 1
        assert len(state(dashboard)["workers"]) == 2
        redis.delete(key)
        forged = seal(b"another key", "telemetry", watched._queue.id, {"errors": ["forged"]})
        for record in (forged, b"\xff"):
            redis.xadd(key, {"record": record})
    watched.submit(int, "genuine").exception()
    errors = wait_until(lambda: state(dashboard)["errors"])
    assert ["genuine" in error["text"] for error in errors] == [True]


def test_a_hosts_card_has_its_load_and_the_death_of_its_worker(dashboard, own_redis, monkeypatch):
    monkeypatch.setenv("ADD_PACKAGE_URL", own_redis.address.url())
    settings = {"url": own_redis.address.url(), "name": "ada", "id": new_id(), "link": "direct"}
    settings |= {"workers": 1, "devices": ["cpu"], "linger": 60}
    agent = system.start_module("add_package.worker.agent", stdin=subprocess.PIPE)
    try:
        agent.stdin.write(json.dumps(settings).encode() + b"\n")
        agent.stdin.close()
        wait_until(lambda: [w for w in state(dashboard)["workers"] if w["state"] == "ready"])
        with contextlib.closing(RedisConnection(own_redis.address)) as connection:
            kill(roster.read(connection)[0].pid)
        wait_until(lambda: "Worker ada-0 " in str(state(dashboard)["hosts"][0]["logged"]))
        with contextlib.closing(RedisConnection(own_redis.address)) as connection:
            assert hosts.read(connection)[0].error_ages
        (host,) = state(dashboard)["hosts"]
        assert (host["name"], host["link"]) == ("ada", "direct")
        assert 0 < host["memory_percent"] <= 100 and 0 <= host["cpu_percent"] <= 100
    finally:
        system.kill_tree(agent)


def test_it_only_answers_gets_that_name_this_computer(dashboard):
    status, page, headers = request(dashboard.port)
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"] and "src=" not in page
    for name in ("localhost:9000", "[::1]:9000"):
        assert request(dashboard.port, "/state", Host=name)[0] == 200
    for name in ("rebound.test", "127.0.0.1.rebound.test", "[", ""):
        assert request(dashboard.port, "/state", Host=name)[0] == 403
    for method in ("POST", "PUT", "DELETE"):
        assert request(dashboard.port, "/state", method)[0] == 501
    assert request(dashboard.port, "/../server.py")[0] == 404


def test_beyond_loopback_everything_needs_the_token():
    with serving("0.0.0.0") as server:
        assert server.url.endswith(f"/?token={server.token}")
        for path in ("/", "/state"):
            for query in ("", "?token=", "?token=%FF%C3%A9", f"?token={server.token[:-1]}"):
                status, text, _ = request(server.port, path + query)
                assert status == 403 and server.token not in text
            assert request(server.port, f"{path}?token={server.token}", Host="desk")[0] == 200


def test_the_command_prints_its_url_and_waits_for_a_cluster():
    command = [*COMMAND, "dashboard", "--port", "0", "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        url = urlsplit(json.loads(process.stdout.readline())["url"])
        assert (url.hostname, url.query) == ("127.0.0.1", "")
        assert "No cluster is running" in json.loads(request(url.port, "/state")[1])["error"]
    finally:
        process.kill()
    notes = process.communicate()[1]
    assert "will show the cluster once it runs" in notes
    assert "`add-package up`" in notes and "use ap.local()" not in notes


def test_the_dashboard_needs_no_torch():
    script = "import sys, add_package.cli, add_package.dashboard.server; print(*sys.modules)"
    modules = python(script).communicate()[0].split()
    assert "add_package.dashboard.bottleneck" in modules and "torch" not in modules


def test_a_taken_port_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert main(["dashboard", "--port", str(port), "--json"]) == 1
    assert f"Port {port} on 127.0.0.1 is taken" in json.loads(capsys.readouterr().out)["error"]


@pytest.mark.parametrize("option", [("--port", "70000"), ("--port", "-1"), ("--host", "a..b")])
def test_a_place_that_cannot_be_is_wrong_usage(option, capsys):
    assert main(["dashboard", *option]) == 2
    assert capsys.readouterr().err.startswith(f"{option[0]} is ")


def report(master, unanswered=0, done=(), tile_map=None, is_measuring=False):
    return TelemetryReport(
        master, master, unanswered, dict(done), {}, {}, {}, [], tile_map, 0, is_measuring
    )


@pytest.mark.parametrize("order", [["new old"], ["new", "old"], ["old", "new"]], ids=str)
def test_an_idle_programs_old_tile_map_does_not_displace_a_newer_one(order):
    reports = {
        "new": replace(report("new", tile_map={"title": "new"}), time=600),
        "old": replace(report("old", tile_map={"title": "old"}), time=601, tile_map_age=300),
    }
    masters = MasterTracker()
    for names in [*order, ""]:
        arrived = [reports[name] for name in names.split()]
        masters.update(ClusterSnapshot(602 if names else 610, [], [], {}, arrived))
        shown = masters.tile_map()
        assert shown["minutes_ago"] == {"new": 0, "old": 5}[shown["title"]]
    assert shown["title"] == "new"


def test_the_time_since_the_last_probe_is_known():
    masters = MasterTracker()
    masters.update(ClusterSnapshot(7, [], [], {}, [report("m", is_measuring=True)]))
    assert masters.seconds_since_probes() == 7


def test_a_rate_counts_only_the_last_five_seconds():
    masters, rates = MasterTracker(), []
    for now, reports in ((1, [report("m", done={"task": 10})]), (4, []), (6, [])):
        masters.update(ClusterSnapshot(now, [], [], {"m": []}, reports))
        rates.append(masters.queue()[0]["per_second"])
    assert rates == [2, 2, 0]


def test_jobs_that_are_fetched_ahead_are_not_running():
    masters = MasterTracker()
    masters.update(ClusterSnapshot(0, [], [], {"m": ["a", "a", "a", "b"]}, [report("m", 9)]))
    assert [(p["waiting"], p["ahead"], p["running"]) for p in masters.queue()] == [(5, 2, 2)]


def test_the_center_comes_first_in_the_cards_and_in_the_timeline():
    tracker = HostTracker()
    both = [hosts.Host("a", "1", "direct"), hosts.Host("z", "2", "local")]
    tracker.update(
        ClusterSnapshot(0, both, [roster.Worker(f"{h}-0", h, 1, "cpu", h) for h in "az"], {}, [])
    )
    assert [host["name"] for host in tracker.hosts({})] == ["z", "a"]
    assert [(w["host"], w["is_remote"]) for w in tracker.workers()] == [("z", False), ("a", True)]
