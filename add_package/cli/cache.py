"""Show how much each host keeps of your files and data sets, or empty that cache."""

import argparse
import sys

from add_package.cli.output import as_json
from add_package.reporting.sizes import readable_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="empty it on every host")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(options: argparse.Namespace) -> int:
    from add_package.cluster.commands.cache import cache_sizes

    sizes, failures = cache_sizes(clear=options.clear)
    if options.json:
        print(as_json(cache_bytes=sizes, failed=failures))
    else:
        print("\n".join(f"{name}: {readable_size(size)}" for name, size in sizes.items()))
    for name, failure in failures.items():
        print(f"{name}: {failure}", file=sys.stderr)
    return 1 if failures else 0
