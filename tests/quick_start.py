"""A pytest plugin that shortens the start of a run, in which torch and the tests are imported."""

import gc
import os

import pytest

# Imports leave next to no garbage, and searching their objects takes two seconds of each run.
gc.disable()
# Hypothesis would import trio, which comes with selenium, for a plugin that no test uses.
os.environ.setdefault("HYPOTHESIS_NO_PLUGINS", "1")


@pytest.hookimpl(tryfirst=True)  # xdist has a loop of its own, and no later hook is called.
def pytest_runtestloop():
    gc.freeze()
    gc.enable()
