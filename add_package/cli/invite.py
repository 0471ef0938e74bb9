"""Print one line that makes a worker of any computer with Python, without SSH."""

import argparse
import json
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--address", metavar="HOST", help="this computer, as the other one reaches it"
    )
    parser.add_argument("--json", action="store_true", help="print the line and the URL as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.cluster.commands.invite import invite

    invitation = invite(options.address)
    if options.json:
        print(json.dumps({"version": 1, "line": invitation.line, "url": invitation.url}))
        return 0
    print(
        "Paste this line into a terminal on the other computer, and leave that open. Where there\n"
        "is no `python`, begin it with `python3` or `py`. Whoever has it can use this cluster.",
        file=sys.stderr,
    )
    if invitation.alternatives:
        print(
            f"On another network? Try --address with: {', '.join(invitation.alternatives)}",
            file=sys.stderr,
        )
    print(invitation.line)
    return 0
