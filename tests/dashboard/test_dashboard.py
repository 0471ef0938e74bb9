"""The hosts, the timeline and the jobs on the dashboard's page, in a real browser."""

import contextlib
import json
import os
import subprocess
import time

import torch

import add_package as ap
from add_package import system
from add_package.broker import hosts, roster
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import Keys
from add_package.broker.master_status import ErrorNote
from add_package.broker.telemetry import TICK_SECONDS
from add_package.broker.tile_map import TileMap
from add_package.dashboard.tracker import ClusterTracker
from add_package.wire.signing import new_id, seal
from dashboard_fixtures import MARKUP, Page, report, serving, snapshot, state, status
from support import client, conv, kill, randn, wait_until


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
    page.wait_for("#queue dd", " tiles")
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
    tracker, tile_map = ClusterTracker(), TileMap("step", range(4), None).as_report()
    first, second = (roster.Worker("a-0", "a", n, "", str(n), ready=n == 1) for n in (1, 2))
    gone = status("gone", errors=[ErrorNote("", "", "", 0)])
    tracker.describe(snapshot(0, [host], [first], {}, [report("gone", tile_map)], [gone]), {})
    later = snapshot(200, [host], [second], {"here": []}, [], [status("here", done={"round": 2})])
    shown = json.dumps(tracker.describe(later, {})).encode()
    monkeypatch.setattr(dashboard.monitor, "state", lambda _: shown)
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


def test_masters_send_timelines_only_while_somebody_watches(cluster):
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
    keys = Keys(watched._address.cluster)
    key, ours = (
        keys("telemetry"),
        [keys(name) for name in ("telemetry", "statuses", "status_times")],
    )
    with client(watched._address) as redis:
        for name in ours:
            redis.set(name, "of another type", px=60_000)
        assert watched.submit(abs, -1).result() == 1
        assert len(state(dashboard)["workers"]) == 2
        redis.delete(*ours)
        lie = status("liar", errors=[ErrorNote("forged", "", "", 0)])
        for number, record in enumerate((seal(b"another key", "status", "liar", lie), b"\xff")):
            redis.xadd(key, {"record": record})
            redis.hset(keys("statuses"), number, record)
            redis.zadd(keys("status_times"), {number: 2**50})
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
