"""In a large cluster, a center of one core keeps that core for the master."""

from unittest import mock

import pytest

from add_package.broker.roster import Worker
from add_package.planning import profiler


@pytest.mark.parametrize(
    ("others", "cores", "device", "is_master_there", "is_used"),
    [
        (8, 1, "cpu", True, False),
        (7, 1, "cpu", True, True),
        (8, 2, "cpu", True, True),
        (8, 1, "cuda:0", True, True),
        (8, 1, "cpu", False, True),
    ],
)
def test_whether_the_planner_sees_the_centers_worker(
    monkeypatch, others, cores, device, is_master_there, is_used
):
    monkeypatch.setattr(profiler, "_usable_cores", lambda: cores)
    remote = [Worker(f"w{i}", f"host{i}", 1, "cpu", f"w{i}", ready=True) for i in range(others)]
    own = Worker("own", "center", 1, device, "own", ready=True, is_at_center=True)
    transport = mock.Mock(workers=[own, *remote], is_at_center=is_master_there)
    seen = {profile.id for profile in profiler.Profiler(transport).profiles()}
    assert seen == {worker.id for worker in remote} | ({"own"} if is_used else set())
