"""predict and train_steps on files that only the center has, against tuned PyTorch on one host.

    sudo apt-get install dataset-fashion-mnist
    sudo python benchmarks/own_files.py [--only predict fine-tuning listing]

It needs Linux, root, timm and scikit-image, and downloads ResNet-18's weights. Each run is a new
process on the center. Before a first pass, the hosts' caches are emptied.
"""

import json
import statistics
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import harness
from emulated_hosts import EmulatedHosts

PROGRAM = Path(__file__).with_name("own_files_contest.py")


def run(hosts: EmulatedHosts, *order: object) -> dict:
    """Returns what the contestant reports, and the bytes that have reached the other hosts."""
    before = sum(map(hosts.bytes_received, (1, 2)))
    found = json.loads(hosts.output(0, sys.executable, PROGRAM, json.dumps(order, default=str)))
    return found | {"received": sum(map(hosts.bytes_received, (1, 2))) - before}


def clear_caches(hosts: EmulatedHosts) -> None:
    hosts.output(0, sys.executable, "-m", "add_package", "cache", "--clear")


def predicting(hosts: EmulatedHosts, rounds: int) -> None:
    folder = hosts.private / "photographs"
    size = run(hosts, "write_photographs", folder)["bytes"]
    print(f"predict: 600 JPEGs, {size / 1e6:.1f} MB in all.")
    rows: dict[str, list[dict]] = {}
    for _ in range(rounds):
        rows.setdefault("tuned", []).append(run(hosts, "predict", folder, "tuned"))
        clear_caches(hosts)
        for title, link in (("first pass", "wifi"), ("again", "wifi"), ("again", "10mbit")):
            hosts.set_rate(link)
            rows.setdefault(f"{title}, {link}", []).append(run(hosts, "predict", folder, "ours"))
    tuned = statistics.median(row["seconds"] for row in rows["tuned"])
    for title, found in rows.items():
        seconds = [row["seconds"] for row in found]
        files, link = ([round(row[key] / 1e6, 1) for row in found] for key in ("files", "received"))
        print(
            f"{title:<20}{(median := statistics.median(seconds)):6.1f} s {tuned / median:5.2f}x"
            f"  runs {[round(s, 1) for s in seconds]}, MB of files {files}, on the link {link},"
            f" error {max(row['error'] for row in found):.0e}",
            flush=True,
        )


def fine_tuning(hosts: EmulatedHosts, seeds: int) -> None:
    folder = hosts.private / "clothes"
    run(hosts, "write_clothes", folder)
    # The hosts reach no other network.
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    hosts.set_rate("wifi")
    curves: dict[str, list] = {"tuned": [], "ours": []}
    for seed in range(seeds):
        for who, epochs in (("tuned", 4), ("ours", 6)):
            clear_caches(hosts)
            found = run(hosts, "fine_tune", folder, weights, who, seed, epochs)
            curves[who].append(found["curve"])
            points = ", ".join(f"{a:.1%} at {s:.0f} s" for s, a in curves[who][-1])
            print(f"fine-tuning, {who}, seed {seed}: {points}", flush=True)
    print(harness.describe_race(curves["ours"], curves["tuned"]), flush=True)


def listing(hosts: EmulatedHosts, rounds: int) -> None:
    folder = hosts.private / "many"
    run(hosts, "write_many", folder)
    hosts.set_rate("wifi")
    clear_caches(hosts)
    for title in ("first run", "second run"):
        print(f"100,000 files, {title}: {run(hosts, 'count_files', folder)}", flush=True)


def main() -> None:
    parser = harness.option_parser(__doc__, has_peers=False)
    parser.add_argument("--rounds", type=int, default=3, help="runs, or seeds, of each row")
    options = parser.parse_args()
    with harness.calibrated_hosts(options.quota) as (hosts, _):
        hosts.up()
        for title, rows in {
            "predict": predicting,
            "fine-tuning": fine_tuning,
            "listing": listing,
        }.items():
            if harness.is_chosen(title, options.only):
                rows(hosts, options.rounds)


if __name__ == "__main__":
    main()
