"""The `add-package` command. Each verb is a module with `add_arguments` and `run`.

    up, down, status, doctor, invite   the verbs for `cluster.commands`
    cache          shows or empties the hosts' caches
    logs           prints the hosts' logs
    join, worker   join a cluster from this computer, by a code or by its URL
    demo/          denoises a photograph, or trains a CNN, on the workers
    bench          times CNNs on the cluster
    dashboard      serves the live page
    host_options   the arguments that `up` and `doctor` share
    redis_offer    offers to install a Redis server on Windows
    output         tables and JSON
    terminal       live progress, and questions to the user

The first line of a verb's docstring is its help. Verbs import what they need when they run, since
a host has neither rich nor paramiko.
"""

import argparse
import logging
import sys
from collections.abc import Sequence

from add_package import __version__, system
from add_package.cli import (
    bench,
    cache,
    dashboard,
    demo,
    doctor,
    down,
    invite,
    join,
    logs,
    status,
    up,
    worker,
)
from add_package.cli.output import as_json
from add_package.errors import BadOption, Error

_MODULES = demo, invite, join, up, down, status, doctor, logs, cache, worker, bench, dashboard
_VERBS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}
_FAILED, _WRONG_USAGE, _INTERRUPTED = 1, 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code."""
    parser = argparse.ArgumentParser(
        prog="add-package", description="Spreads a PyTorch CNN over several computers."
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="COMMAND")
    for name, module in _VERBS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        module.add_arguments(verbs.add_parser(name, help=summary, description=summary))
    options, rest = parser.parse_known_args(arguments)
    takes_hosts = isinstance(vars(options).get("host"), list)
    if takes_hosts and not any(word.startswith("-") for word in rest):
        options.host += rest  # Hosts may stand on both sides of an option.
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    logging.basicConfig(format="%(message)s")
    try:
        with system.restoring_terminal():
            return _VERBS[options.verb].run(options)
    except Error as error:
        print(error, file=sys.stderr)
        if getattr(options, "json", False):
            print(as_json(error=str(error)))
        return _WRONG_USAGE if isinstance(error, BadOption) else _FAILED
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return _INTERRUPTED


def init_compute() -> int:
    """Runs `add-package up`, under the name init_compute.py."""
    return main(["up", *sys.argv[1:]])
