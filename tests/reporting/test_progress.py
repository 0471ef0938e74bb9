"""Long work shows a bar on a terminal and in a notebook, and nothing in a pipe."""

import os
import subprocess
import sys

import pytest

from support import python

CODE = """
import time, torch, add_package as ap
from add_package.reporting import progress_bar
with ap.connect() as cluster:
    def slow(number):
        time.sleep(0.15)
        return number
    progress_bar._DELAY_SECONDS = 0.1
    assert sum(cluster.map(slow, range(10))) == 45
    progress_bar._DELAY_SECONDS = 0
    ap.distribute(torch.nn.Conv2d(1, 1, 1), cluster, split="batch", tile=1)(torch.ones(7, 1, 1, 1))
"""


@pytest.fixture(autouse=True)
def url(cluster, monkeypatch):
    monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())


def has_both_bars(text):
    return all(part in text for part in ("slow:", "/10 ", "forward:", "/7 "))


@pytest.mark.skipif(os.name == "nt", reason="needs a pty")
def test_a_terminal_gets_bars_and_a_pipe_none():
    import pexpect

    piped = python(CODE, stderr=subprocess.STDOUT)
    assert has_both_bars(pexpect.run(f"{sys.executable} -c '{CODE}'", timeout=60).decode())
    assert piped.communicate()[0] == ""


def test_a_notebook_runs_its_own_functions_and_gets_bars(monkeypatch, tmp_path):
    manager = pytest.importorskip("jupyter_client.manager")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shown = []
    with manager.run_kernel() as kernel:
        reply = kernel.execute_interactive(
            CODE, output_hook=lambda message: shown.append(message["content"].get("text", ""))
        )
    assert reply["content"]["status"] == "ok"
    assert has_both_bars("".join(shown))
