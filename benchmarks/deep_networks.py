"""One image through deep networks, on three emulated hosts. Needs Linux and root.

    pip install torchvision diffusers
    sudo python benchmarks/deep_networks.py [--only WORD ...] [--without NAME ...]

The contestants take turns, and each row is saved as soon as it is done:

  plain, channels-last  PyTorch on one host. "Tuned" is the quicker of the two.
  add_package           With default settings. Its first call comes after `explain`, which plans.
  limit                 Each host computes a third of the rows, channels-last. Nothing is sent.
  Real-ESRGAN tiles     Overlapping tiles on one host, channels-last. They are not exact.
  enable_tiling         diffusers' blended tiles on one host, channels-last. Nor are they.

A difference is the largest in any element, as a share of plain's largest element. The weights are
random, so trained ones would give the inexact tiles other errors.
"""

import argparse
import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from typing import NamedTuple

import add_package as ap
from add_package.bench.results import BenchResults
from add_package.reporting.sizes import readable_size
from deep_contest import CHANNELS_LAST, LIMIT, OURS, OVERLAPPING, PLAIN, VAE_TILING, contest
from deep_workloads import NEEDS, work_named
from harness import Center, calibrated_hosts, is_chosen, option_parser

ALWAYS = (PLAIN, CHANNELS_LAST, OURS, LIMIT)


class Heat(NamedTuple):
    link: str
    work: str
    names: tuple[str, ...] = ALWAYS
    is_small: bool = False

    @property
    def title(self) -> str:
        return f"{work_named(self.work, self.is_small).title}; {self.link}"

    def order(self, rounds: int, prefixes: list[list[str]]) -> dict:
        """Returns the arguments of `contest`."""
        work = {"name": self.work, "is_small": self.is_small}
        return {**work, "names": self.names, "rounds": rounds, "prefixes": prefixes}


HEATS = [
    Heat("1gbit", "upscaler", (*ALWAYS, OVERLAPPING)),
    Heat("wifi", "upscaler"),
    Heat("1gbit", "upscaler-training"),
    Heat("1gbit", "resnet"),
    Heat("1gbit", "deeplab"),
    Heat("1gbit", "vae", (*ALWAYS, VAE_TILING)),
]


def parse_options() -> argparse.Namespace:
    parser = option_parser(__doc__, "deep-networks")
    parser.add_argument("--rounds", type=int, default=3, help="timed calls, after the first")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument(
        "--here", action="store_true", help="use the running cluster: no emulation, and no limit"
    )
    options = parser.parse_args()
    names = dict.fromkeys(name for heat in HEATS for name in heat.names)
    if unknown := [name for name in options.without if name not in names]:
        parser.error(f"{unknown[0]!r} is no contestant. They are: {', '.join(names)}.")
    if options.rounds < 1:
        parser.error(f"--rounds is {options.rounds}. Give 1 or more.")
    return options


def chosen_heats(options: argparse.Namespace) -> list[Heat]:
    """Returns the heats that the options ask for, or exits if there are none or one cannot run."""
    without = [*options.without, *[LIMIT] * options.here]
    offered = [
        Heat(
            "this cluster" if options.here else heat.link,
            heat.work,
            tuple(name for name in heat.names if name not in without),
            options.small,
        )
        for heat in HEATS
        if heat.link == "1gbit" or not options.here
    ]
    heats = [heat for heat in offered if heat.names and is_chosen(heat.title, options.only)]
    if not heats:
        titles = "".join(f"\n  {heat.title}" for heat in offered)
        sys.exit(f"--only and --without leave nothing to time. The rows are:{titles}")
    for heat in heats:
        if (library := NEEDS.get(heat.work)) and not importlib.util.find_spec(library):
            sys.exit(f"{heat.title} needs {library}. Install it, or choose rows with --only.")
    return heats


def compared(heat: Heat, rows: list[dict]) -> Iterator[dict]:
    """Adds to each row its speed against plain and against tuned, as far as those took part."""
    seconds = {row["who"]: row["seconds"] for row in rows}
    tuned = min((seconds[who] for who in (PLAIN, CHANNELS_LAST) if who in seconds), default=None)
    baselines = {"speedup": seconds.get(PLAIN), "against_tuned": tuned}
    for row in rows:
        ratios = {key: base / row["seconds"] for key, base in baselines.items() if base}
        yield {"work": heat.title, **row, "is_peer": row["who"] != OURS, **ratios}


def describe(row: dict) -> str:
    text = f"  {row['who']:<19}{row['seconds']:8.3f} s"
    if "against_tuned" in row:
        text += f"{row['against_tuned']:6.2f}x tuned"
    if "difference" in row:
        text += f"  differs by {row['difference']:.0e}"
    if "tiles" in row:
        text += f"; tiles of {row['tiles']}"
    if row["is_peer"]:
        return text
    return text + (
        "\n    explain took {explain_seconds:.3f} s and predicted {predicted_seconds:.3f} s; "
        "the first call took {first_seconds:.3f} s\n"
        "    {workers_used} workers compute {compute:.0%}; "
        "{} through the master, {} between workers"
    ).format(
        readable_size(row["bytes_through_master"]),
        readable_size(row["bytes_between_workers"]),
        **row,
    )


def report(heat: Heat, rows: list[dict], results: BenchResults) -> None:
    print(heat.title)
    for row in compared(heat, rows):
        results.add(row)
        print(describe(row), flush=True)


def main() -> None:
    options = parse_options()
    heats = chosen_heats(options)
    results = BenchResults(options.out, lambda row: row["who"], rounds=options.rounds)
    if options.here:
        for heat in heats:
            report(heat, contest(**heat.order(options.rounds, [])), results)
        return
    with calibrated_hosts(options.quota) as (hosts, quota):
        results.document["quota"] = quota
        center = Center(hosts, "deep_contest.py")
        hosts.up()
        prefixes = [hosts.prefix(host) for host in range(len(hosts.namespaces))]
        for heat in heats:
            hosts.set_rate(heat.link)
            report(heat, center.ask(heat.title, **heat.order(options.rounds, prefixes)), results)


if __name__ == "__main__":
    try:
        with contextlib.suppress(KeyboardInterrupt):
            main()
    except ap.Error as error:
        sys.exit(str(error))
