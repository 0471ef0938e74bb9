"""Print one line that makes a worker of any computer with Python, without SSH."""

import argparse
import sys

from add_package.cli.output import as_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--address", metavar="HOST", help="this computer, as the other one reaches it")
    add("--json", action="store_true", help="print the line and the URL as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.cluster.commands.invite import invite

    invitation = invite(options.address)
    if options.json:
        print(as_json(line=invitation.line, url=invitation.url))
        return 0
    print(
        "Paste this line into a terminal on the other computer, and leave that open. Where there\n"
        "is no `python`, begin it with `python3` or `py`. Whoever has it can use this cluster.",
        file=sys.stderr,
    )
    if others := ", ".join(invitation.alternatives):
        print(f"On another network? Try --address with: {others}", file=sys.stderr)
    print(invitation.line)
    return 0
