"""What the contests on emulated hosts share: options, calibration, and the talk with the center.

A contest has two processes. One makes the hosts and saves the results. The other runs on the
center, within its quota, and times one row's contestants whenever the first asks.
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from add_package.cluster import json_lines
from emulated_hosts import EmulatedHosts, most_quota

HERE = Path(__file__).resolve().parent
# Seconds and accuracy, after each epoch.
Curve = list[list[float]]


def option_parser(
    description: str, out: str | None = None, *, has_peers: bool = True
) -> argparse.ArgumentParser:
    """Returns the shared options. `out` is the default folder of a contest that saves results."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose title has one of these")
    parser.add_argument("--quota", type=float, help="cores per host; default: calibrate")
    if has_peers:
        parser.add_argument("--without", nargs="+", default=[], help="contestants to leave out")
    if out:
        parser.add_argument("--out", type=Path, default=Path(out))
    return parser


def is_chosen(title: str, words: list[str]) -> bool:
    """Says whether `--only` chose this row. A word that ends in a full stop matches at the end."""
    return any(word in title + "." for word in words)


@contextlib.contextmanager
def calibrated_hosts(quota: float | None, count: int = 3) -> Iterator[tuple[EmulatedHosts, float]]:
    """Makes the hosts, and yields them with their quota, which it calibrates unless it is given."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the hosts are removed.
    if sys.platform != "linux" or os.geteuid() != 0:
        sys.exit("The emulated hosts need Linux and root.")
    with EmulatedHosts(quota=quota or min(0.35, most_quota(count)), count=count) as hosts:
        quota = quota or hosts.calibrate()[0]
        print(f"Each host has {quota:.2f} core.", flush=True)
        paths = str(HERE), hosts.env["PYTHONPATH"], os.environ.get("PYTHONPATH")
        hosts.env["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        yield hosts, quota


class Center:
    """Runs a script of this folder on the center. The script calls `answer_orders`."""

    def __init__(self, hosts: EmulatedHosts, script: str) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = hosts.start(0, [sys.executable, HERE / script], **pipes)

    def ask(self, title: str, **order: Any) -> list[dict]:
        """Returns the rows that the script makes of `order`, or exits if it fails."""
        json_lines.send(self._process.stdin.buffer, **order)
        if not (answer := json_lines.receive(self._process.stdout.buffer)):
            sys.exit(f"{title} failed.")
        return answer["rows"]


def answer_orders(contest: Callable[..., list[dict]]) -> None:
    """Calls `contest` with each order of `Center.ask`, and sends back its rows."""
    with contextlib.suppress(KeyboardInterrupt):
        while order := json_lines.receive(sys.stdin.buffer):
            json_lines.send(sys.stdout.buffer, rows=contest(**order))


def mean_curve(curves: list[Curve]) -> Curve:
    epochs = zip(*curves, strict=True)
    return [[statistics.mean(values) for values in zip(*points, strict=True)] for points in epochs]


def describe_race(ours: list[Curve], baseline: list[Curve]) -> str:
    """Says when the mean of our runs first has the accuracy with which the baseline's mean ends."""
    seconds, goal = mean_curve(baseline)[-1]
    reached = next((at for at, accuracy in mean_curve(ours) if accuracy >= goal), None)
    outcome = f"after {reached:.1f} s, {seconds / reached:.2f}x" if reached else "not reached"
    return f"The baseline's {goal:.2%} after {seconds:.1f} s: {outcome}"
