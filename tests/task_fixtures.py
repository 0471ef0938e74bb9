"""Tasks that tests can watch and hold, through files. They travel as this module's source."""

import ctypes
import itertools
import os
import time
from pathlib import Path

_numbers = itertools.count()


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
    _wait(Path(folder, "released").exists)
    return name


def unheard_of(function):
    """Under a new name. Workers fetch ahead only behind tasks whose name has proved quick."""

    def task(*arguments):
        return function(*arguments)

    task.__name__ = task.__qualname__ = f"{function.__name__}_{next(_numbers)}"
    return task


def meet(folder, count):
    """Returns once that many processes have called it."""
    note(folder, "meet")
    _wait(lambda: len(set(runs(folder, "meet"))) >= count)


def _wait(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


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
