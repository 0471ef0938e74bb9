"""A host's bootstrap script, run as `up` runs it but without SSH, against the local index."""

import base64
import json
import os
import subprocess
from pathlib import Path

import pytest

from add_package.cluster import json_lines
from add_package.cluster.remote import package_archive, python_candidates
from add_package.cluster.remote.python_probe import NEEDS
from add_package.installer.record import load_record
from center_fixture import script
from support import wait_until
from torch_index import torch_wheel, wheel

GTX_1060 = "NVIDIA GeForce GTX 1060 6GB, 580.97, 6.1"
LIBRARIES = [wheel(name, "99.0") for name in NEEDS if name != "torch"]
OLD_PYTHONS = [
    *Path.home().glob(".pyenv/versions/3.6*/bin/python"),
    *Path("/usr/bin").glob("python3.[6-9]"),
]
# The fake libraries cannot serve a worker, so the script ends where it would hand over.
ENDING = (
    b"\nhand_over = lambda command: print(MARKER.decode() + json.dumps({'python': command[0]}))"
)


@pytest.fixture
def home(computer, monkeypatch):
    monkeypatch.setenv("HOME", str(computer.folder / "user"))
    monkeypatch.setenv("SHELL", "/bin/false")
    monkeypatch.setenv("ADD_PACKAGE_WORKER_HOME", str(computer.folder / "worker"))
    monkeypatch.setenv("PYTHONPATH", str(computer.tools))
    return computer.folder / "worker"


def start(python, *, install, named=True):
    source = package_archive.bootstrap_source() + ENDING + b"\nover_ssh()\n"
    request = {"python": str(python) if named else None, "hint": "", "install": install}
    request |= {"torch": "2.13.0", "archive": base64.b64encode(package_archive.archive()).decode()}
    command = [python, "-c", f"import sys;exec(sys.stdin.buffer.read({len(source)}))"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with process.stdin:
        process.stdin.write(source + json.dumps(request).encode() + b"\n")
    return process


def set_up(python, **options):
    """Returns the script's last message."""
    with start(python, **options) as process:
        return list(iter(lambda: json_lines.receive(process.stdout), None))[-1]


def test_install_replaces_a_build_for_other_gpus_and_adds_zeroconf(computer, home):
    computer.plug_in(GTX_1060)
    users = computer.python("users", torch_wheel("2.13.0+cu130"), *LIBRARIES)
    assert set_up(users.python, install=False) == {"python": str(users.python)}
    assert computer.index.requests == []

    chosen = set_up(users.python, install=True)
    (private,) = home.glob("env-*")
    assert chosen == {"python": str(private / "bin" / "python")}
    installed = {path.name for path in private.glob("lib/*/site-packages/*.dist-info")}
    assert {"torch-2.13.0+cu126.dist-info", "zeroconf-99.0.dist-info"} <= installed
    assert "numpy-99.0.dist-info" not in installed
    assert users.version_of("torch") == "2.13.0+cu130"
    assert "up --install" in load_record(private).rerun_advice

    computer.index.requests.clear()
    assert set_up(users.python, install=True) == set_up(users.python, install=False) == chosen
    assert computer.index.requests == []


def test_a_python_that_has_everything_gets_no_environment(computer, home):
    computer.plug_in(GTX_1060)
    optional = wheel("zeroconf", "0.150"), wheel("cryptography", "50.0")
    users = computer.python("users", torch_wheel("2.13.0+cu126"), *optional, *LIBRARIES)
    assert set_up(users.python, install=True) == {"python": str(users.python)}
    assert not list(home.glob("env-*"))


def test_an_installation_ends_and_unlocks_when_the_center_hangs_up(computer, home):
    with start(computer.python("bare").python, install=True) as process:
        while "making a private" not in json_lines.receive(process.stdout).get("say", ""):
            pass
    wait_until(lambda: not list(home.glob("*.lock")))
    assert not list(home.glob("env-*/lib/*/site-packages/numpy"))


def test_an_old_python_finds_a_newer_one_or_says_that_it_is_too_old(computer, home):
    old = OLD_PYTHONS[0] if OLD_PYTHONS else pytest.skip("no old Python")
    assert "but 3.11 or later is needed" in set_up(old, install=False)["error"]
    newer = computer.python("user/.venv", torch_wheel("2.13.0"), *LIBRARIES)
    assert set_up(old, install=False, named=False) == {"python": str(newer.python)}


@pytest.mark.parametrize("folder", ["Python/pythoncore-3.14-64", "Programs/Python/Python312"])
def test_the_pythons_of_python_org_are_found_without_their_aliases(computer, home, folder):
    python = script(Path(os.environ["HOME"], "AppData", "Local", folder, "python.exe"), "")
    assert str(python) in python_candidates.candidate_pythons("")
