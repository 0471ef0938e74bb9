"""Long work shows a bar on a terminal and in a notebook, and nothing in a pipe."""

import io
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from add_package.reporting import progress_bar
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


@pytest.mark.parametrize("kind", ["no isatty", "closed", "a terminal that fails"])
def test_a_bar_that_cannot_be_drawn_fails_no_work(cluster, monkeypatch, kind):
    def fail(text):
        raise OSError("the log's disk is full")

    (closed := io.StringIO()).close()
    streams = {
        "no isatty": SimpleNamespace(write=len, flush=lambda: None),
        "closed": closed,
        "a terminal that fails": SimpleNamespace(write=fail, isatty=lambda: True),
    }
    monkeypatch.setattr(progress_bar, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", streams[kind])
    assert list(cluster.map(abs, [-1, -2])) == [1, 2]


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
