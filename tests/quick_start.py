"""A pytest plugin that keeps the garbage collector off while torch and the tests are imported.

Imports leave next to no garbage, and searching their objects takes two seconds of each run.
"""

import gc

import pytest

gc.disable()


@pytest.hookimpl(tryfirst=True)  # xdist has a loop of its own, and no later hook is called.
def pytest_runtestloop():
    gc.freeze()
    gc.enable()
