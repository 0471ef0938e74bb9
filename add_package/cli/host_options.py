"""The arguments that `up` and `doctor` share: which hosts, and how to start them."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from add_package.errors import BadOption

if TYPE_CHECKING:
    from add_package.cluster.commands.up_options import UpOptions


def bounded(largest: int) -> Callable[[str], int]:
    """Returns an argparse type for a whole number from 1 to `largest`."""

    def number(text: str) -> int:
        if not (text.isdecimal() and 1 <= int(text) <= largest):
            raise argparse.ArgumentTypeError(f"give a whole number from 1 to {largest}")
        return int(text)

    return number


def add_host_options(parser: argparse.ArgumentParser) -> None:
    add, flag = parser.add_argument, partial(parser.add_argument, action="store_true")
    number = partial(parser.add_argument, metavar="N")
    add("host", nargs="*", metavar="HOST", help="[user@]host[:port], or an ssh_config alias")
    add("--hosts", type=Path, metavar="FILE", help="a host list, or an MPI hostfile")
    add("-i", dest="key", type=Path, metavar="KEY", help="a private SSH key")
    add("--known-hosts", type=Path, metavar="FILE", help="instead of ~/.ssh/known_hosts")
    flag("--accept-new-host-keys", help="trust hosts that are seen for the first time")
    add("--python", metavar="PATH", help="the interpreter on the other hosts")
    flag("--install", help="install what a host lacks, in a private environment")
    number("--workers-per-host", type=bounded(256), help="default: one per GPU, else by cores")
    flag("--no-center-worker", help="compute only on the other hosts")
    add("--link", choices=["auto", "direct", "tunnel"], help="TLS, or through SSH (default: auto)")
    add("--redis-url", metavar="URL", help="use a server that you started")
    number("--port", type=bounded(65535), help="for Redis; default: the first free from 6390")
    flag("--json", help="print the result as JSON")


def read_up_options(options: argparse.Namespace) -> "UpOptions":
    """Checks the parsed arguments, reads the host list, and returns both as `UpOptions`."""
    from add_package.cluster.commands.up_options import UpOptions
    from add_package.cluster.host_list import read_hosts

    def absolute(path: Path | None) -> str | None:
        return str(path.expanduser().absolute()) if path else None

    if options.python is not None and not (options.python.strip() and options.python.isprintable()):
        raise BadOption(f"--python is {options.python!r}. Give the path of an interpreter.")
    if options.redis_url == "":
        raise BadOption("--redis-url is empty. Give a URL, or leave the option out.")
    hosts = [
        host.with_defaults(key=absolute(options.key), python=options.python)
        for host in read_hosts(options.host, options.hosts)
    ]
    for key in filter(None, {absolute(options.key), *(host.key for host in hosts)}):
        if not Path(key).is_file():
            raise BadOption(f"There is no key file {key}. Check the path.")
    return UpOptions(
        hosts,
        center_computes=not options.no_center_worker,
        workers=options.workers_per_host,
        link=options.link,
        key=absolute(options.key),
        python=options.python,
        install=options.install,
        known_hosts=absolute(options.known_hosts),
        accept_new_keys=options.accept_new_host_keys,
        redis_url=options.redis_url,
        port=options.port,
    )
