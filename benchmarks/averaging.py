"""Averaged training against tuned PyTorch, Keras and DistributedDataParallel, on three hosts.

    sudo apt-get install dataset-fashion-mnist
    sudo python benchmarks/averaging.py [--only cnn, decayed resnet keras short "no link" merging]

It needs Linux and root, and takes two to four hours. Each run is a new process on the center, with
a new model; only the data is on the hosts already. The contestants take turns, seed by seed.
"""

import json
import statistics
import subprocess
import sys
from html import escape
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import harness
from emulated_hosts import EmulatedHosts
from harness import HERE, Curve, mean_curve

PEERS = ("DistributedDataParallel", "PowerSGD")
# A short run is measured after these many batches, at a constant learning rate.
SHORT_RUNS = 40, 120, 360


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


OURS = Heat("cnn", "train_steps", 7, "2mbit")
# Each recipe's baseline comes first.
HEATS = [
    Heat("cnn", "tuned", 5),
    OURS,
    OURS._replace(link="wifi:4mbit"),
    OURS._replace(epochs=3, has_slow_host=True, is_once=True),
    Heat("cnn", "plain", 1, is_once=True),
    Heat("cnn", "PowerSGD", link="2mbit", is_once=True),
    Heat("cnn", "DistributedDataParallel", link="2mbit", is_once=True),
    Heat("decayed", "tuned", 5),
    OURS._replace(recipe="decayed"),
    OURS._replace(recipe="decayed", link="wifi:4mbit", is_once=True),
    Heat("resnet", "tuned", 5, is_once=True),
    OURS._replace(recipe="resnet", is_once=True),
    Heat("keras", "fit", 5),
    Heat("keras", "keras_fit", 7, "2mbit"),
    Heat("keras", "keras_fit", 7, "wifi:4mbit", is_once=True),
]


def run(hosts: EmulatedHosts, heat: Heat, seed: int, length: object) -> Curve:
    def command(rank: int) -> list:
        order = [heat.who, heat.recipe, seed, length, rank]
        return [sys.executable, HERE / "fashion.py", json.dumps(order)]

    ranks = (1, 2) if heat.who in PEERS else ()
    others = [hosts.start(rank, command(rank), stdout=subprocess.DEVNULL) for rank in ranks]
    points = json.loads(hosts.output(0, *command(0)))
    for process in others:
        process.wait()
    return points


def epoch_seconds(curve: Curve) -> list[float]:
    return [b[0] - a[0] for a, b in pairwise([[0], *curve])]


def describe(heat: Heat, curves: list[Curve], baseline: list[Curve]) -> str:
    (seconds, accuracy), ends = mean_curve(curves)[-1], (f"{c[-1][1]:.2%}" for c in curves)
    text = f"{heat.recipe:<8}{heat.label:<35}{accuracy:.2%} ({' '.join(ends)}) in {seconds:.1f} s"
    if heat.epochs:
        usual = statistics.median(s for curve in baseline for s in epoch_seconds(curve))
        firsts = " ".join(f"{usual / curve[0][0]:.2f}" for curve in curves)
        later = [statistics.median(epoch_seconds(curve)[1:] or [curve[0][0]]) for curve in curves]
        text += f"\n  An epoch {statistics.median(later):.2f} s, and the first {firsts}x, later "
        text += f"{' '.join(f'{usual / s:.2f}' for s in later)}x"
    return f"{text}\n  {harness.describe_race(curves, baseline)}"


def short_runs(hosts: EmulatedHosts, seeds: int) -> None:
    """Compares a short run with the plain loop after the same time."""
    hosts.set_rate(OURS.link)
    for batches in SHORT_RUNS:
        ours = [run(hosts, Heat("cnn", "short"), seed, batches)[0] for seed in range(seeds)]
        plain = [run(hosts, Heat("cnn", "timed"), seed, at)[0] for seed, (at, _) in enumerate(ours)]
        for who, points in (("train_steps", ours), ("plain", plain)):
            each = ", ".join(f"{accuracy:.1%} in {at:.1f} s" for at, accuracy in points)
            mean = statistics.mean(accuracy for _, accuracy in points)
            print(f"{batches} batches, {who}: {mean:.1%} ({each})", flush=True)


def without_a_link(hosts: EmulatedHosts) -> None:
    """Measures the limit of an epoch's speed-up: each host trains alone, all at the same time."""
    command = [sys.executable, HERE / "fashion.py", json.dumps(["tuned", "cnn", 0, 1])]
    alone = json.loads(hosts.output(0, *command))[0][0]
    processes = [hosts.start(host, command, stdout=subprocess.PIPE) for host in range(3)]
    rate = sum(1 / json.loads(process.communicate()[0])[0][0] for process in processes)
    print(f"Three hosts with no link: {alone * rate:.2f}x one.", flush=True)


def merging(hosts: EmulatedHosts) -> None:
    """Measures the master's work for a large model in a short epoch."""
    hosts.set_rate("1gbit")
    for who in ("tuned", "train_steps"):
        epochs = run(hosts, Heat("merging", who), 0, 4)
        each = ", ".join(f"{seconds:.1f} s ({cpu:.1f} s of CPU time)" for seconds, cpu in epochs)
        print(f"ResNet-18 with AdamW, epochs of 48 batches, {who}: {each}", flush=True)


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
        parts += [f'<text x="402" y="{198 + 17 * index}" fill="{colour}">{text}</text>']
    head = '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="320" style="font: 12px sans-serif">'  # noqa: E501
    return "\n".join([head, '<rect width="640" height="320" fill="white"/>', *parts, "</svg>\n"])


def save(folder: Path, quota: float, curves: dict[Heat, list[Curve]]) -> None:
    rows = [{**heat._asdict(), "curves": found} for heat, found in curves.items()]
    document = {"version": 1, "quota": quota, "rows": rows}
    (folder / "results.json").write_text(json.dumps(document) + "\n")
    whole = (h for h in curves if h.recipe == "cnn" and not 0 < h.epochs < 5)
    if shown := {heat.label: mean_curve(curves[heat]) for heat in whole}:
        (folder / "accuracy.svg").write_text(plot(shown))


def load(folder: Path) -> dict[Heat, list[Curve]]:
    rows = json.loads((folder / "results.json").read_text())["rows"]
    return {Heat(*(row[name] for name in Heat._fields)): row["curves"] for row in rows}


def main() -> None:
    parser = harness.option_parser(__doc__, "averaging")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--all", action="store_true", help="every seed for every contestant")
    parser.add_argument("--resume", action="store_true", help="keep the runs that --out has")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    heats = [
        heat for heat in HEATS if harness.is_chosen(f"{heat.recipe}, {heat.label}", options.only)
    ]
    heats = [heat for heat in heats if heat.who not in options.without]
    curves = load(options.out) if options.resume else {}
    with harness.calibrated_hosts(options.quota) as (hosts, quota):
        hosts.up()
        # These put the data in place.
        for heat in {
            h.who: h for h in [OURS, *heats] if h.who in ("train_steps", "keras_fit")
        }.values():
            run(hosts, heat, 0, 2)
        for seed in range(options.seeds):
            for heat in (heat for heat in heats if options.all or not (seed and heat.is_once)):
                if seed < len(curves.get(heat, [])):
                    continue
                hosts.set_rate(heat.link or "1gbit")
                hosts.set_quota(2, quota / 4 if heat.has_slow_host else quota)
                length = heat.epochs or curves[OURS][-1][-1][0]
                curves.setdefault(heat, []).append(run(hosts, heat, seed, length))
                baseline = next(found for h, found in curves.items() if h.recipe == heat.recipe)
                print(describe(heat, curves[heat], baseline), flush=True)
                save(options.out, quota, curves)
        hosts.set_quota(2, quota)
        if harness.is_chosen("short", options.only):
            short_runs(hosts, options.seeds)
        for title, row in {"no link": without_a_link, "merging": merging}.items():
            if harness.is_chosen(title, options.only):
                row(hosts)


if __name__ == "__main__":
    main()
