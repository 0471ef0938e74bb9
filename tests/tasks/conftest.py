"""Fixtures for the tests of tasks."""

import pytest

from support import wait_until
from task_fixtures import hold, release, runs, unheard_of


@pytest.fixture
def busy(master, tmp_path):
    """Both workers hold a task until `release`."""
    held = [master.submit(unheard_of(hold), tmp_path, name) for name in "ab"]
    wait_until(lambda: runs(tmp_path, "a") and runs(tmp_path, "b"))
    yield held
    release(tmp_path)
