"""A classroom: twelve emulated hosts at 1 Gbit/s, against their limit. Needs Linux and root.

    sudo apt-get install dataset-fashion-mnist
    sudo python benchmarks/many_hosts.py [--hosts N] [--only denoiser predict train_steps]

The limit is the same hosts, each computing its share at once, with nothing sent. On two cores,
each of twelve has 0.15 core, and this takes 10 to 20 minutes.
"""

import contextlib

import torch

from add_package.bench.results import BenchResults
from emulated_hosts import most_quota
from harness import Center, calibrated_hosts, is_chosen, option_parser
from many_hosts_contest import TITLES, write_reference


def main() -> None:
    parser = option_parser(__doc__, "many-hosts", has_peers=False)
    parser.add_argument("--hosts", type=int, default=12, help="how many, the center included")
    parser.add_argument("--rounds", type=int, default=3, help="timed calls, after two others")
    options = parser.parse_args()
    chosen = [name for name, title in TITLES.items() if is_chosen(f"{name} {title}", options.only)]
    # Calibrating takes minutes on such small hosts, and would find that they must be this small.
    quota = options.quota or (most_quota(options.hosts) if options.hosts > 6 else None)
    with calibrated_hosts(quota, options.hosts) as (hosts, quota):
        results = BenchResults(options.out, lambda row: row["who"], quota=quota)
        for name in chosen:
            write_reference(name, hosts.private)  # Here it is not held to a host's quota.
        center = Center(hosts, "many_hosts_contest.py")
        hosts.up()
        prefixes = [hosts.prefix(host) for host in range(options.hosts)]
        for name in chosen:
            order = {"folder": str(hosts.private), "rounds": options.rounds, "prefixes": prefixes}
            ours, limit = center.ask(TITLES[name], name=name, **order)
            for row in (ours, limit):
                results.add({"work": f"{TITLES[name]}; {options.hosts} hosts", **row})
            calls = ", ".join(f"{seconds:.1f}" for seconds in ours["calls"])
            print(
                f"{TITLES[name]}: {ours['seconds']:.2f} s (calls {calls}). The limit is "
                f"{limit['seconds']:.2f} s: {limit['seconds'] / ours['seconds']:.0%}.",
                ours["note"],
                flush=True,
            )


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt), torch.no_grad():
        main()
