"""Stop the cluster: every process on every host."""

import argparse
import sys

from add_package.cli.output import as_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.cli.terminal import Terminal
    from add_package.cluster.commands.down import stop_cluster

    with Terminal() as terminal:
        stopped, failures = stop_cluster(terminal)
    if options.json:
        print(as_json(stopped=stopped, failed=failures))
    else:
        print(f"Stopped {', '.join(stopped)}." if stopped else "No cluster was running here.")
    advice = "Run down again, or its workers stop by themselves in ten minutes."
    for name, failure in failures.items():
        print(f"{name}: {failure} {advice}", file=sys.stderr)
    return 1 if failures else 0
