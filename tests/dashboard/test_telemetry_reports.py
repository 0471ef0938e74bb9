"""What a master reports to a dashboard."""

import time

import numpy as np
import pytest

from add_package.broker import roster
from add_package.broker.master_status import MasterStatus
from add_package.broker.messages import Times
from add_package.broker.submission import Reply, Submission
from add_package.broker.telemetry import TelemetryCollector, TelemetryReport
from add_package.broker.tile_map import TileMap
from add_package.reporting.progress import Progress
from add_package.wire.blob import Blob
from add_package.wire.signing import new_id
from add_package.worker.probe import ProbeJob, ProbeResult


@pytest.fixture
def telemetry():
    collector = TelemetryCollector(b"key", new_id())
    collector.note_heartbeat(10**9, is_watched=True)
    return collector


@pytest.fixture
def probe():
    return Submission(ProbeJob(Blob([b""]).ref, computes=False))


def reply(times):
    return Reply("w", "w", ProbeResult(0), None, times, 0, time.perf_counter())


def next_report(telemetry, sent=()):
    _, record = telemetry.records(sent, 0, is_last=True)
    return roster.descriptions(TelemetryReport, b"key", "telemetry", [record])[0]


def test_claims_and_commits_count_as_transfers(telemetry, probe):
    telemetry.note(probe, reply(Times(20, 20, 20, 21, 21, 21, claiming=18, last_commit=(10, 13))))
    report = next_report(telemetry)
    assert sum(report.transferring["w"].values()) == pytest.approx(5)
    assert sum(report.computing["w"].values()) == pytest.approx(1)


def test_probes_are_reported_while_they_are_out_and_when_they_end(telemetry, probe):
    assert next_report(telemetry, [probe]).is_measuring
    telemetry.note(probe, reply(Times(0, 0, 0, 0, 0, 0)))
    assert next_report(telemetry).is_measuring
    assert not next_report(telemetry).is_measuring


def test_a_report_tells_how_long_ago_its_tile_map_changed(telemetry):
    telemetry.tile_map = TileMap("", range(2), None, changed_at=time.perf_counter() - 600)
    assert next_report(telemetry).tile_map_age >= 600
    telemetry.tile_map.note_done(0, "w")
    assert next_report(telemetry).tile_map_age < 600


def test_a_map_keeps_the_tiles_places_and_samples_a_huge_grid():
    small = TileMap(
        "", [(row, column) for row in range(2) for column in range(3)], 3, {(1, 0): "a"}
    )
    assert small.as_report()["cells"] == [None, None, None, "a", None, None]
    huge = TileMap("", range(10**6), 1000, dict.fromkeys(range(250_000), "a")).as_report()
    assert (huge["columns"], huge["cells"]) == (40, ["a"] * 400 + [None] * 1200)
    assert len(TileMap("", range(7), None).as_report()["cells"]) == 7


def test_a_number_of_epochs_from_numpy_can_be_reported(telemetry):
    run = Progress(telemetry.status, "fit", 10, "batch", later=np.int64(3))
    time.sleep(0.05)
    run.add()
    record, _ = telemetry.records((), 0)
    (status,) = roster.descriptions(MasterStatus, b"key", "status", [record])
    assert status.runs[0].done == 1


def test_a_record_that_cannot_be_made_is_left_out_with_one_warning(telemetry, caplog):
    Progress(telemetry.status, "fit", object(), "batch")
    assert list(map(bool, telemetry.records((), 0, is_last=True))) == [False, True]
    telemetry.tile_map = TileMap(object(), range(2), None)
    assert telemetry.records((), 0, is_last=True) == (b"", b"")
    assert caplog.text.count("The dashboard") == 1
