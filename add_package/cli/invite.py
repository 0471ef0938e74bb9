"""Show a code with which other computers join, without SSH. It starts the center if need be."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from add_package.cli.output import as_json

if TYPE_CHECKING:
    from add_package.cluster.commands.invite import Invitation

# A first `join` downloads torch, whose 3 GB take over three hours at 2 Mbit/s.
_DEFAULT_MINUTES, _MOST_MINUTES = 240, 7 * 24 * 60
_LINE_HEADING = (
    "A computer that has Python, but no copy of this project, joins by this line. Where\n"
    "there is no `python`, begin it with `python3` or `py`.\n"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--address", metavar="HOST", help="this computer, as the other one reaches it")
    text = f"how long the code lasts (default: {_DEFAULT_MINUTES})"
    add("--minutes", type=_minutes, default=_DEFAULT_MINUTES, metavar="N", help=text)
    text = "also show the line that joins a computer without a copy of this project"
    add("--line", action="store_true", help=text)
    add("--json", action="store_true", help="print the code, the line and the URL as JSON")


def _minutes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _MOST_MINUTES:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number above 0, and at most {_MOST_MINUTES}")


def run(options: argparse.Namespace) -> int:
    from add_package.cli.redis_offer import offer_redis
    from add_package.cli.terminal import Terminal
    from add_package.cluster.commands.invite import invite

    offer_redis()
    with Terminal() as terminal:
        invitation = invite(options.address, options.minutes * 60, terminal)
    code, line, url, _, _, notes = invitation
    if options.json:
        print(as_json(code=code, line=line, url=url, notes=notes))
    else:
        # Standard output holds only the line, for programs. It would bury a person's code.
        shows_line = options.line or not code or not sys.stdout.isatty()
        if shows_line:
            print(_LINE_HEADING, file=sys.stderr, flush=True)
            print(line, flush=True)
            print(file=sys.stderr)
        print(_instructions(invitation, options.minutes, shows_line), file=sys.stderr)
    for note in notes:
        print(note, file=sys.stderr)
    return 0


def _instructions(invitation: "Invitation", minutes: float, shows_line: bool) -> str:
    code, lines = invitation.code, []
    if code:
        lifetime = f"{minutes / 60:.3g} hours" if minutes >= 120 else f"{minutes:g} min"
        lines += [
            f"The code is {code}, for {lifetime}. On each other computer, run and leave open:\n",
            f"    add-package join {code}\n",
            f"If it has only a copy of the project so far: python scripts/run.py join {code}",
            "If this computer asks whether Python or Redis may use the network, allow both.",
            f"If `join` finds no center, add: --address {invitation.host}",
        ]
    if not shows_line:
        lines.append("For a computer without a copy of the project, run: add-package invite --line")
    if others := ", ".join(invitation.alternatives):
        lines.append(f"On another network? Try --address with: {others}")
    secret = "the code or the line" if shows_line else "the code"
    return "\n".join([*lines, f"Whoever has {secret} can use this cluster."])
