"""Tasks that tests can watch and hold, through files. They travel as this module's source."""

import ctypes
import os
import time
from pathlib import Path


def identity(value):
    return value


def square(number):
    return number * number


def note(folder, name):
    """Leaves a line for each time that it runs."""
    with Path(folder, f"{name}.runs").open("a") as file:
        file.write(f"{os.getpid()}\n")
    return name


def runs(folder, name):
    """The pid of each."""
    file = Path(folder, f"{name}.runs")
    return [int(line) for line in file.read_text().split()] if file.exists() else []


def hold(folder, name):
    """Runs until `release`."""
    note(folder, name)
    deadline = time.monotonic() + 120
    while not Path(folder, "released").exists():
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return name


def release(folder):
    Path(folder, "released").touch()


def nap(folder, name, seconds):
    note(folder, name)
    time.sleep(seconds)
    return name


def keep_the_gil(folder, name, seconds):
    note(folder, name)
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    return name


def abort(folder, name):
    note(folder, name)
    os.abort()
