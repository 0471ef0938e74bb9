"""Python tasks on two workers, beside Ray, Dask, Celery and RQ. Needs Linux and root.

    pip install ray "dask[distributed]" celery rq
    sudo python benchmarks/tasks.py

It runs inside a network namespace, because Ray looks up outside addresses. All systems are up at
the same time and take turns; a figure is the median of the rounds. Every result is checked.
With `--far`, it times tasks of 1 ms on one remote worker instead, at several round trips.
"""

import argparse
import contextlib
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import add_package as ap
from emulated_hosts import EmulatedHosts
from peers import task_systems
from peers.task_systems import System


def round_trip(system: System) -> float:
    """Returns the median milliseconds from submitting one small task to having its result."""
    times = []
    for number in range(100):
        started = time.perf_counter()
        assert system.result(system.submit(number)) == number
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def throughput(system: System, count: int = 2000) -> float:
    """Returns the small tasks a second, when all are submitted before any result is read."""
    started = time.perf_counter()
    pending = [system.submit(number) for number in range(count)]
    assert [system.result(handle) for handle in pending] == list(range(count))
    return count / (time.perf_counter() - started)


def echo(system: System) -> float:
    """Returns the median milliseconds that 8 MiB take to a worker and back."""
    times = []
    for _ in range(5):
        data = np.frombuffer(bytearray(os.urandom(8 << 20)), np.uint8)
        started = time.perf_counter()
        back = system.result(system.submit(data))
        times.append(time.perf_counter() - started)
        assert np.array_equal(back, data)
    return 1e3 * statistics.median(times)


MEASURES: dict[str, Callable[[System], float]] = {
    "round trip, ms": round_trip,
    "no-ops a second": throughput,
    "8 MiB echo, ms": echo,
}


def compare(names: list[str], rounds: int) -> None:
    """Measures the systems in turns, and prints a table of the medians."""
    with contextlib.ExitStack() as stack:
        systems = {}
        for name in names:
            if importlib.util.find_spec(name.split()[0]):
                systems[name] = stack.enter_context(task_systems.ALL[name]())
                throughput(systems[name], 200)
            else:
                print(f"{name}: skipped, it is not installed")
        figures = {name: {measure: [] for measure in MEASURES} for name in systems}
        for _ in range(rounds):
            for measure, run in MEASURES.items():
                for name, system in systems.items():
                    figures[name][measure].append(run(system))
    print(f"{'':<30}" + "".join(f"{measure:>18}" for measure in MEASURES))
    for name, measured in figures.items():
        label = f"{name} {sys.modules[name.split()[0]].__version__}"
        print(f"{label:<30}" + "".join(f"{statistics.median(v):18.1f}" for v in measured.values()))


def busy_for_a_millisecond(number: int) -> int:
    end = time.perf_counter() + 0.001
    while time.perf_counter() < end:
        pass
    return number


def far_rate(rounds: int, count: int = 3000) -> float:
    """Returns the tasks a second on the running cluster. Each round is a new program's start."""
    rates = []
    for _ in range(rounds):
        with ap.connect() as cluster:
            started = time.perf_counter()
            futures = [cluster.submit(busy_for_a_millisecond, number) for number in range(count)]
            assert [future.result() for future in futures] == list(range(count))
            rates.append(count / (time.perf_counter() - started))
    return statistics.median(rates)


def compare_round_trips() -> None:
    with EmulatedHosts("wifi:10gbit", count=2) as hosts:
        hosts.up("--no-center-worker", "--workers-per-host=1")
        for milliseconds in (1, 10, 30, 100):
            hosts.set_air(delay=milliseconds / 2000, jitter=0)
            rate = hosts.output(0, sys.executable, *sys.argv, "--inside").strip()
            print(f"Round trip {milliseconds:3} ms: {rate} tasks a second", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("systems", nargs="*", default=list(task_systems.ALL))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--far", action="store_true", help="one worker, over a slow link")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.far:
        if options.inside:
            print(round(far_rate(options.rounds)))
        else:
            compare_round_trips()
        return 0
    if options.inside:
        compare(options.systems, options.rounds)
        return 0
    with EmulatedHosts() as hosts:
        return hosts.start(0, [sys.executable, *sys.argv, "--inside"]).wait()


if __name__ == "__main__":
    sys.exit(main())
