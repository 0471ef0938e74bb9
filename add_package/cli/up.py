"""Start Redis, and workers here and on other hosts over SSH. Again, it adds what is missing."""

import argparse
import json
import sys
from pathlib import Path

from add_package.cli.host_options import add_host_options, read_wishes
from add_package.cli.tables import describe_cluster, indented


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_host_options(parser)
    parser.add_argument(
        "--write-scripts",
        type=Path,
        metavar="FOLDER",
        help="only write the scripts that prepare a computer, with this one's public key",
    )


def run(options: argparse.Namespace) -> int:
    from add_package.broker.keys import PROTOCOL
    from add_package.cli.terminal import Terminal
    from add_package.cluster.commands.setup_scripts import write_scripts
    from add_package.cluster.commands.status import survey
    from add_package.cluster.commands.up import Startup

    if options.write_scripts:
        if options.host or options.hosts:
            print(
                "With --write-scripts, no host is started. Run up again for that.", file=sys.stderr
            )
        files = [str(file) for file in write_scripts(options.write_scripts)]
        advice = "Copy the folder to each computer, and follow README.md in it."
        print(
            json.dumps({"version": 1, "files": files})
            if options.json
            else "\n".join([*files, advice])
        )
        return 0

    wishes = read_wishes(options)
    with Terminal() as terminal, Startup(wishes, terminal) as startup:
        outcome = startup.outcome
        report = survey(outcome.state.address, {})
        # A cluster in which everything failed is not left behind.
        is_kept = bool(report["workers"]) or not outcome.failures
        if is_kept:
            startup.keep()
    # What ran before an upgrade goes on running, but takes no jobs from this version.
    outdated = {h["name"]: h["failure"] for h in report["hosts"] if h["protocol"] != PROTOCOL}
    outcome.failures |= outdated
    for note in outcome.notes:
        print(note, file=sys.stderr)
    if options.json:
        report["hosts"] = report["hosts"] if is_kept else []
        print(json.dumps({**report, "failed": outcome.failures, "notes": outcome.notes}))
    elif is_kept and not outdated:
        count = len(report["workers"])
        print(describe_cluster(report))
        ready = "1 worker is ready" if count == 1 else f"{count} workers are ready"
        ready = f"{ready} for ap.connect()" if count else "No workers yet: name hosts, or invite"
        print(f"{ready}. To stop: add-package down")
    sys.stdout.flush()
    for name, failure in outcome.failures.items():
        print(f"{name}: {indented(failure)}", file=sys.stderr)
    return 1 if outcome.failures else 0
