"""The `add-package` command. Each verb is a module with `add_arguments` and `run`."""

import argparse
import logging
import sys
from collections.abc import Sequence

from add_package import __version__
from add_package.cli import demo
from add_package.errors import BadOption, Error

_VERBS = {"demo": demo}
_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="add-package", description="Spreads a PyTorch CNN over several computers."
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")
    for name, module in _VERBS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(verbs.add_parser(name, help=summary, description=summary))
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    try:
        return _VERBS[options.verb].run(options)
    except Error as error:
        print(error, file=sys.stderr)
        return _WRONG_USAGE if isinstance(error, BadOption) else _FAILED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED
