"""What the dashboard makes of a series of snapshots."""

from dataclasses import replace

import pytest

from add_package.broker import hosts, roster
from add_package.dashboard.hosts import HostTracker
from add_package.dashboard.masters import MasterTracker
from add_package.dashboard.tile_maps import TileMapTracker
from add_package.dashboard.tracker import ClusterTracker
from add_package.reporting.progress import Progress
from dashboard_fixtures import report, snapshot, status


@pytest.mark.parametrize("order", [["new old"], ["new", "old"], ["old", "new"]], ids=str)
def test_an_idle_programs_old_tile_map_does_not_displace_a_newer_one(order):
    reports = {
        "new": replace(report("new", tile_map={"title": "new"}), time=600),
        "old": replace(report("old", tile_map={"title": "old"}), time=601, tile_map_age=300),
    }
    maps = TileMapTracker()
    for names in [*order, ""]:
        arrived = [reports[name] for name in names.split()]
        maps.update(snapshot(602 if names else 610, reports=arrived))
        shown = maps.describe(str)
        assert shown["minutes_ago"] == {"new": 0, "old": 5}[shown["title"]]
    assert shown["title"] == "new"


def test_probes_are_named_only_while_they_are_recent():
    tracker, workers = ClusterTracker(), [roster.Worker("a-0", "a", 1, "cpu", "1", ready=True)]
    probes = [report("m", is_measuring=True)]
    assert "being measured" in tracker.describe(snapshot(1, [], workers, {}, probes), {})["verdict"]
    assert "Nothing is running" in tracker.describe(snapshot(7, [], workers), {})["verdict"]


@pytest.mark.parametrize(("own", "silent"), [("running", "lost"), ("finished", "partial")])
def test_a_silent_programs_run_looks_stopped_until_the_program_is_back(own, silent):
    last = replace(Progress(None, "sweep", 10, "task").describe(), state=own)
    masters, states = MasterTracker(), []
    for holders, statuses in (
        ({"m": []}, [status("m", runs=[last])]),
        ({}, []),
        ({"m": []}, []),
    ):
        masters.update(snapshot(holders=holders, statuses=statuses))
        states += [(p["state"], run["state"]) for p in masters.programs() for run in p["runs"]]
    assert states == [("connected", own), ("lost", silent), ("connected", own)]


def test_only_the_last_programs_that_have_left_stay_and_they_follow_the_connected_ones():
    runs, masters = [Progress(None, "sweep", 10, "task").describe()], MasterTracker()
    left = [status(f"left {n}", time=n, runs=runs, has_left=True) for n in range(9)]
    masters.update(snapshot(9, holders={"here": []}, statuses=[*left, status("here", runs=runs)]))
    assert [p["program"] for p in masters.programs()] == [
        "here",
        *(f"left {n}" for n in (8, 7, 6, 5)),
    ]
    assert [p["runs"][0]["state"] for p in masters.programs()] == ["running", *["cancelled"] * 4]


def test_jobs_that_are_fetched_ahead_are_not_running():
    masters = MasterTracker()
    masters.update(snapshot(holders={"m": ["a", "a", "a", "b"]}, statuses=[status("m", 9)]))
    assert [(p["waiting"], p["ahead"], p["running"]) for p in masters.queue()] == [(5, 2, 2)]


def test_the_center_comes_first_in_the_cards_and_in_the_timeline():
    tracker = HostTracker()
    both = [hosts.Host("a", "1", "direct"), hosts.Host("z", "2", "local")]
    tracker.update(snapshot(0, both, [roster.Worker(f"{h}-0", h, 1, "cpu", h) for h in "az"]))
    assert [host["name"] for host in tracker.hosts({})] == ["z", "a"]
    assert [(w["host"], w["is_remote"]) for w in tracker.workers()] == [("z", False), ("a", True)]
