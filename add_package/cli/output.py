"""Formats what commands print: JSON, and plain tables that survive any pipe or terminal."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from add_package.reporting.sizes import readable_size

_COLUMNS = "Host", "Workers", "Python", "torch", "Link", "CPU", "Memory", "Cache", "Jobs"


def _table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def describe_cluster(report: dict[str, Any]) -> str:
    """Returns a `status_report` as a table of hosts, followed by their problems."""
    rows: list[Sequence[object]] = [_COLUMNS]
    remarks = [f"{name} is lost: {why}" for name, why in report["lost"].items()]
    for host in report["hosts"]:
        workers = [worker for worker in report["workers"] if worker["host"] == host["name"]]
        devices = Counter(worker["device"] for worker in workers)
        counted = ", ".join(f"{count} x {device}" for device, count in devices.items())
        load = [f"{host[name]:.0f}%" for name in ("cpu_percent", "memory_percent")]
        shown = counted or ("none" if host["ready"] else "starting")
        jobs = sum(worker["jobs_done"] for worker in workers)
        facts = host["python"], host["torch"], host["link"], *load
        rows.append([host["name"], shown, *facts, readable_size(host["cache_bytes"]), jobs])
        problems = filter(None, [*host["warnings"], host["failure"]])
        remarks += [f"{host['name']}: {text}" for text in problems]
    return "\n".join([_table(rows), *remarks])


def as_json(**fields: object) -> str:
    """Returns a command's result as `--json` prints it, with the version of that format."""
    return json.dumps({"version": 1, **fields})
