"""An idle worker gives its freed memory back, but not in the pauses of a training loop."""

import pytest

from add_package import system
from add_package.worker.devices import Device
from add_package.worker.memory_share import MemoryShare


@pytest.fixture
def host(monkeypatch):
    state = {"available": 8 << 30, "releases": 0}
    monkeypatch.setattr(system, "available_memory", lambda: state["available"])
    monkeypatch.setattr(
        system, "release_freed_memory", lambda: state.update(releases=state["releases"] + 1)
    )
    return state


def job_then_rests(share, rests):
    share.check()
    for _ in range(rests):
        share.rest()


def test_only_a_long_rest_releases_it_and_only_once(host):
    share = MemoryShare(Device("cpu"), 1 << 30)
    for _ in range(3):
        job_then_rests(share, 60)
    assert host["releases"] == 0
    job_then_rests(share, 300)
    assert host["releases"] == 1


def test_a_host_that_runs_short_gets_it_at_the_first_rest(host):
    share = MemoryShare(Device("cpu"), 1 << 30)
    host["available"] = 1 << 30
    job_then_rests(share, 1)
    assert host["releases"] == 1
