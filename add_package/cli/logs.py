"""Print the latest log lines of every host, or of one."""

import argparse
import contextlib

from add_package.cli.output import as_json
from add_package.errors import BadOption, Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", nargs="?", metavar="HOST", help="as `status` names it")
    parser.add_argument("--json", action="store_true", help="print the lines as JSON, by host")


def run(options: argparse.Namespace) -> int:
    from add_package.broker import hosts
    from add_package.broker.connection import RedisConnection
    from add_package.cli.terminal import Terminal
    from add_package.cluster.commands.status import current_cluster
    from add_package.cluster.remote.session import call_host

    address, members = current_cluster()
    with contextlib.closing(RedisConnection(address, timeout=4)) as redis:
        live = [host.name for host in hosts.read(redis)]
        names = list(dict.fromkeys([*live, *members]))
        if options.host:
            wanted = options.host.lower().rpartition("@")[2]
            typed = {f"{m.spec.host}:{m.spec.port}".lower(): name for name, m in members.items()}
            if typed.get(wanted, wanted) not in names:
                raise BadOption(f"There is no host {options.host}. There are: {', '.join(names)}.")
            names = [typed.get(wanted, wanted)]
        logs = {name: hosts.read_log(redis, name) for name in names}
    # What a host wrote after it lost the cluster is only on its own disk.
    for name in logs.keys() - live:
        try:
            with Terminal() as terminal:
                logs[name] = call_host(name, members[name], terminal, "inspect")["log"]
        except Error as error:
            logs[name].append(f"(Later lines cannot be fetched: {str(error).splitlines()[0]})")
    if options.json:
        print(as_json(logs=logs))
    else:
        print("\n".join(f"{name} | {line}" for name, lines in logs.items() for line in lines))
    return 0
