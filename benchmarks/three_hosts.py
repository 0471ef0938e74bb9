"""add_package and its peers on three emulated hosts, over four links. Needs Linux and root.

    pip install ray monai
    sudo python benchmarks/three_hosts.py [--only WORD ...]

It takes about an hour. Each row is saved as soon as it is done. Ray runs only during its own
rows, because it uses some of each host's CPU quota even when idle.
"""

import contextlib
import importlib.util
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from add_package import system
from add_package.bench.results import BenchResults
from emulated_hosts import ADDRESSES, EmulatedHosts
from harness import Center, calibrated_hosts, is_chosen, option_parser
from works import WORKS

OURS, TILE, DDP = "add_package", "add_package, norm=tile", "DistributedDataParallel"
LIMIT = "limit"
# PyTorch on one host. Every speed-up is against the quicker of those that a row has.
ALONE = "plain", "tuned"


class Heat(NamedTuple):
    link: str
    work: str
    names: list[str]
    rounds: int = 3
    warm_ups: int = 2
    has_slow_host: bool = False
    # Whether `explain` comes first. Without it, the first call also measures the cluster.
    explains: bool = True

    @property
    def title(self) -> str:
        notes = ", one slow host" * self.has_slow_host + ", beside Ray" * ("Ray" in self.names)
        return f"{WORKS[self.work].title}; {self.link}{notes}"


HEATS = [
    Heat("1gbit", "denoiser", [*ALONE, OURS, "MONAI sliding window", LIMIT], warm_ups=1),
    Heat(
        "1gbit",
        "resnet-inference",
        [*ALONE, OURS, "torch RPC per layer", LIMIT],
        warm_ups=1,
    ),
    Heat("1gbit", "resnet-training", [*ALONE, OURS, TILE, DDP, LIMIT], rounds=5),
    Heat("1gbit", "resnet-training", [TILE, DDP], warm_ups=1, has_slow_host=True),
    Heat("1gbit", "wide-layers", [*ALONE, OURS], rounds=3, warm_ups=1),
    Heat("wifi", "resnet-training", [*ALONE, OURS, LIMIT], rounds=9, explains=False),
    Heat("wifi", "photographs", ["tuned", OURS, LIMIT], rounds=5),
    Heat("10mbit", "photographs", ["tuned", OURS, LIMIT], rounds=5),
    Heat("100mbit", "denoiser", ["tuned", OURS], warm_ups=1),
    Heat("10mbit", "denoiser", ["tuned", OURS], warm_ups=1),
    Heat("10mbit", "resnet-inference", ["tuned", OURS], warm_ups=1),
    Heat("10mbit", "resnet-training", [*ALONE, OURS, TILE], rounds=3, warm_ups=1),
    Heat("10mbit", "wide-layers", [*ALONE, OURS], rounds=1, warm_ups=1),
    Heat("10mbit", "lenet", [*ALONE, OURS], rounds=201),
    Heat("1gbit", "denoiser", [OURS, "Ray", LIMIT], rounds=5),
    Heat("1gbit", "resnet-inference", [OURS, "Ray", LIMIT], rounds=5),
    Heat("100mbit", "denoiser", [OURS, "Ray"]),
]


def start_ray(hosts: EmulatedHosts) -> None:
    """It ends with the hosts. Its actors get the allocator settings that our workers have."""
    hosts.env |= system.compute_environment()
    for host, address in enumerate(ADDRESSES):
        role = (
            ["--address", f"{ADDRESSES[0]}:6400"]
            if host
            else ["--head", "--port", "6400", "--include-dashboard", "false"]
        )
        limits = "--num-cpus", "1", "--object-store-memory", str(500 << 20)
        hosts.output(
            host,
            Path(sys.executable).with_name("ray"),
            "start",
            *role,
            *limits,
            "--node-ip-address",
            address,
        )


def run(heats: list[Heat], hosts: EmulatedHosts, quota: float) -> Iterator[list[dict]]:
    hosts.env |= {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "disabled",
        # Tiles then travel with their calls. Through its object store, each waits for a pull.
        "RAY_max_direct_call_object_size": str(2 << 20),
    }
    for rank in (1, 2):
        hosts.start(rank, [sys.executable, "-m", "peers.torch_peers", str(rank)])
    center = Center(hosts, "contest.py")
    hosts.up()
    needs_ray = bool(importlib.util.find_spec("ray"))
    for heat in heats:
        hosts.set_rate(heat.link)
        hosts.set_quota(2, quota / 4 if heat.has_slow_host else quota)
        if "Ray" in heat.names and needs_ray:
            start_ray(hosts)
            needs_ray = False
        rows = center.ask(
            heat.title,
            name=heat.work,
            names=heat.names,
            rounds=heat.rounds,
            warm_ups=heat.warm_ups,
            explains=heat.explains,
            prefixes=[hosts.prefix(host) for host in range(len(hosts.addresses))],
        )
        alone = min((row["seconds"] for row in rows if row["who"] in ALONE), default=None)
        yield [
            {"work": heat.title, **row, "is_peer": OURS not in row["who"]}
            | ({"speedup": alone / row["seconds"]} if alone and "seconds" in row else {})
            for row in rows
        ]


def describe(row: dict) -> str:
    if row.get("skipped"):
        return f"  {row['who']:<26}skipped: it is not installed"
    speedup = f"{row['speedup']:6.2f}x" if "speedup" in row else " " * 7
    text = f"  {row['who']:<26}{row['seconds']:8.3f} s{speedup}  differs by {row['difference']:.0e}"
    text += f"; calls {', '.join(f'{seconds:.2f}' for seconds in row['calls'][:8])}"
    if row["is_peer"]:
        return text
    text += (
        "\n    {workers_used} workers compute {compute:.0%}; sent {sent_per_input:.2f}x the input"
    )
    text += "; predicted {predicted_seconds:.3f} s" * ("predicted_seconds" in row)
    text += "; weights took {weights_seconds:.0f} s more" * (row["weights_seconds"] > 1)
    return text.format(**row)


def main() -> None:
    options = option_parser(__doc__, "three-hosts").parse_args()
    heats = [
        heat._replace(names=[name for name in heat.names if name not in options.without])
        for heat in HEATS
        if is_chosen(heat.title, options.only)
    ]
    with contextlib.suppress(KeyboardInterrupt), calibrated_hosts(options.quota) as (hosts, quota):
        results = BenchResults(
            options.out, lambda row: row["who"], baseline="tuned PyTorch", quota=quota
        )
        for rows in run(heats, hosts, quota):
            print(rows[0]["work"], *map(describe, rows), sep="\n", flush=True)
            for row in rows:
                results.add(row)
        errors = [
            abs(r["predicted_seconds"] / r["seconds"] - 1)
            for r in results.rows
            if "predicted_seconds" in r
        ]
        if errors:
            print(f"Before any call, explain's median error was {statistics.median(errors):.0%}.")


if __name__ == "__main__":
    main()
