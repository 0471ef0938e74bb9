"""Stop the cluster: every process on every host."""

import argparse
import json
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.cli.terminal import Terminal
    from add_package.cluster.commands.down import tear_down

    with Terminal() as terminal:
        outcome = tear_down(terminal)
    stopped = sorted(outcome.stopped)
    if options.json:
        print(json.dumps({"version": 1, "stopped": stopped, "failed": outcome.failures}))
    else:
        print(f"Stopped {', '.join(stopped)}." if stopped else "No cluster was running here.")
    for name, failure in outcome.failures.items():
        print(
            f"{name}: {failure} Run down again, or its workers stop by themselves in ten minutes.",
            file=sys.stderr,
        )
    return 1 if outcome.failures else 0
