"""train_epoch against the plain loop and DistributedDataParallel, on three emulated hosts.

    sudo apt-get install dataset-fashion-mnist
    sudo python benchmarks/averaging.py

It needs Linux and root, and takes about 45 minutes. Each run is a new process on the center, with
a new model; only the data is on the hosts already. The contestants take turns, seed by seed.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from emulated_hosts import EmulatedHosts

HERE = Path(__file__).resolve().parent
PEERS = ("DistributedDataParallel", "PowerSGD")
Curve = list[list[float]]


class Heat(NamedTuple):
    recipe: str
    who: str
    # The peers get the time of `OURS` instead.
    epochs: int = 0
    link: str = ""
    has_slow_host: bool = False
    # Unless --all is given: to save time, only with the first seed.
    is_once: bool = False

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.who, self.link, "one slow host" * self.has_slow_host]))


OURS = Heat("cnn", "train_epoch", 10, "2mbit")
HEATS = [
    Heat("cnn", "plain", 5),
    OURS,
    OURS._replace(link="1gbit"),
    OURS._replace(epochs=3, has_slow_host=True),
    Heat("cnn", "channels-last", 1, is_once=True),
    Heat("cnn", "PowerSGD", link="2mbit"),
    Heat("cnn", "DistributedDataParallel", link="2mbit", is_once=True),
    Heat("resnet", "plain", 5, is_once=True),
    Heat("resnet", "train_epoch", 10, "2mbit", is_once=True),
]


def run(hosts: EmulatedHosts, heat: Heat, seed: int, length: float) -> Curve:
    def command(rank: int) -> list:
        order = [heat.who, heat.recipe, seed, length, rank]
        return [sys.executable, HERE / "fashion.py", json.dumps(order)]

    ranks = (1, 2) if heat.who in PEERS else ()
    others = [hosts.start(rank, command(rank), stdout=subprocess.DEVNULL) for rank in ranks]
    points = json.loads(hosts.output(0, *command(0)))
    for process in others:
        process.wait()
    return points


def mean_curve(curves: list[Curve]) -> Curve:
    epochs = zip(*curves, strict=True)
    return [[statistics.mean(values) for values in zip(*points, strict=True)] for points in epochs]


def epoch_seconds(curves: list[Curve]) -> float:
    return statistics.median(b[0] - a[0] for curve in curves for a, b in pairwise([[0], *curve]))


def describe(heat: Heat, curves: list[Curve], plain: list[Curve]) -> str:
    mean, (plain_seconds, goal) = mean_curve(curves), mean_curve(plain)[-1]
    ends = " ".join(f"{curve[-1][1]:.2%}" for curve in curves)
    text = f"{heat.recipe:<7}{heat.label:<35}{mean[-1][1]:.2%} ({ends}) after {mean[-1][0]:.1f} s"
    if heat.epochs:
        epoch = epoch_seconds(curves)
        text += f"; an epoch {epoch:.2f} s, {epoch_seconds(plain) / epoch:.2f}x"
    if reached := next((seconds for seconds, accuracy in mean if accuracy >= goal), None):
        text += f"; plain's accuracy after {reached:.1f} s, {plain_seconds / reached:.2f}x"
    return text


def plot(curves: dict[str, Curve]) -> str:
    """Accuracy against time. A point below the axis is drawn on it."""
    low, high, longest = 0.84, 0.93, max(curve[-1][0] for curve in curves.values())
    colours = ["#555", "#2f6fde", "#12a079", "#d0522b", "#a552c4"]

    def at(seconds: float, accuracy: float) -> tuple[int, int]:
        height = (min(max(accuracy, low), high) - low) / (high - low)
        return round(50 + 560 * seconds / longest), round(290 - 260 * height)

    parts = [
        '<text x="10" y="16">Test accuracy on Fashion-MNIST, against seconds of training</text>'
    ]
    for percent in range(84, 93, 2):
        y = at(0, percent / 100)[1]
        parts += [
            f'<path d="M50 {y}h560" stroke="#ddd"/><text x="14" y="{y + 4}">{percent}%</text>'
        ]
    for seconds in range(0, int(longest) + 1, 20):
        parts += [f'<text x="{at(seconds, 0)[0]}" y="308" text-anchor="middle">{seconds} s</text>']
    for index, ((label, curve), colour) in enumerate(zip(curves.items(), colours, strict=False)):
        points = [at(*point) for point in curve]
        line = " ".join(f"{x},{y}" for x, y in points)
        parts += [f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>']
        parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points]
        text = f"{escape(label)}: {curve[-1][1]:.1%}"
        parts += [f'<text x="380" y="{198 + 17 * index}" fill="{colour}">{text}</text>']
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="320" style="font: 12px sans-serif">'  # noqa: E501
    return "\n".join([head, '<rect width="640" height="320" fill="white"/>', *parts, "</svg>\n"])


def save(folder: Path, quota: float, curves: dict[Heat, list[Curve]]) -> None:
    rows = [{**heat._asdict(), "curves": found} for heat, found in curves.items()]
    document = {"version": 1, "quota": quota, "rows": rows}
    (folder / "results.json").write_text(json.dumps(document) + "\n")
    whole = (h for h in curves if h.recipe == "cnn" and not 0 < h.epochs < 5)
    if shown := {heat.label: mean_curve(curves[heat]) for heat in whole}:
        (folder / "accuracy.svg").write_text(plot(shown))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--all", action="store_true", help="every seed for every contestant")
    parser.add_argument("--quota", type=float, help="cores per host; default: calibrate")
    parser.add_argument("--out", type=Path, default=Path("averaging"))
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the hosts are removed.
    options.out.mkdir(parents=True, exist_ok=True)
    curves: dict[Heat, list[Curve]] = {}
    with EmulatedHosts(quota=options.quota or 0.35) as hosts:
        quota = options.quota or hosts.calibrate()[0]
        print(f"Each host has {quota:.2f} core.", flush=True)
        hosts.up()
        run(hosts, OURS, 0, 2)  # It puts the data in place.
        for seed in range(options.seeds):
            for heat in (heat for heat in HEATS if options.all or not (seed and heat.is_once)):
                hosts.set_rate(heat.link or "1gbit")
                hosts.set_quota(2, quota / 4 if heat.has_slow_host else quota)
                length = heat.epochs or curves[OURS][-1][-1][0]
                curves.setdefault(heat, []).append(run(hosts, heat, seed, length))
                plain = next(found for h, found in curves.items() if h.recipe == heat.recipe)
                print(describe(heat, curves[heat], plain), flush=True)
                save(options.out, quota, curves)


if __name__ == "__main__":
    main()
