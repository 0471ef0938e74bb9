"""Show each host with its devices, versions, link, load, cache and jobs done."""

import argparse
import contextlib
import sys
import time

from add_package.cli.output import as_json, describe_cluster
from add_package.errors import Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--watch", action="store_true", help="refresh every second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print JSON, a line for each refresh")


def _report(is_json: bool) -> str:
    from add_package.cluster.commands.status import current_cluster, status_report

    report = status_report(*current_cluster())
    return as_json(**report) if is_json else describe_cluster(report)


def run(options: argparse.Namespace) -> int:
    if not options.watch:
        print(_report(options.json))
        return 0
    from rich.live import Live
    from rich.text import Text

    redraws = sys.stdout.isatty() and not options.json
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError), contextlib.ExitStack() as stack:
        live = stack.enter_context(Live(auto_refresh=False)) if redraws else None
        while True:
            try:
                text = _report(options.json)
            except Error as error:
                text = as_json(error=str(error)) if options.json else str(error)
            if live:
                live.update(Text(text), refresh=True)
            else:
                print(text, flush=True)
            time.sleep(1)
    return 0
