"""Serve a live page of each run's progress, the hosts, and what limits the speed."""

import argparse
import contextlib
import sys

from add_package.cli.output import as_json
from add_package.errors import BadOption, Error, NotRunning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default: %(default)s); beyond loopback, with a token",
    )
    parser.add_argument(
        "--port", type=int, default=8390, help="default: %(default)s; 0 takes any free one"
    )
    parser.add_argument("--json", action="store_true", help="print the URL as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.cluster import local_registry
    from add_package.cluster.commands.status import current_cluster
    from add_package.dashboard.server import Dashboard

    notes = []
    try:
        current_cluster()
    except BadOption:
        raise  # Waiting would not mend a bad ADD_PACKAGE_URL.
    except NotRunning:
        if not any(cluster.is_running for cluster in local_registry.read()):
            notes.append("No cluster is running. The page will show one once it runs.")
    except Error as error:
        notes.append(str(error))
    with Dashboard(options.host, options.port) as server, contextlib.suppress(KeyboardInterrupt):
        if server.token:
            notes.append("Whoever has this URL can watch the cluster. It is not encrypted.")
        print(as_json(url=server.url, port=server.port) if options.json else server.url, flush=True)
        if not options.json:
            notes.append("Open the URL in a browser. Ctrl-C ends the dashboard.")
        for note in notes:
            print(note, file=sys.stderr)
        server.serve_forever()
    return 0
