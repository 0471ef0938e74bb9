"""Plain-text tables, which survive a pipe and any terminal's width and code page."""

from collections.abc import Sequence
from typing import Any


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def indented(text: str) -> str:
    """For a message of several lines that follows a host's name."""
    return text.replace("\n", "\n    ")


def describe_cluster(survey: dict[str, Any]) -> str:
    rows: list[list[object]] = [
        ["Host", "Workers", "Python", "torch", "Link", "CPU", "Memory", "Jobs"]
    ]
    remarks = [f"{name} is lost: {why}" for name, why in survey["lost"].items()]
    for host in survey["hosts"]:
        workers = [worker for worker in survey["workers"] if worker["host"] == host["name"]]
        devices = [worker["device"] for worker in workers]
        counted = ", ".join(
            f"{devices.count(device)} x {device}" for device in dict.fromkeys(devices)
        )
        load = [f"{host[name]:.0f}%" for name in ("cpu_percent", "memory_percent")]
        shown = counted or ("none" if host["ready"] else "starting")
        jobs = sum(worker["jobs_done"] for worker in workers)
        rows.append([host["name"], shown, host["python"], host["torch"], host["link"], *load, jobs])
        remarks += [
            f"{host['name']}: {text}" for text in (*host["warnings"], host["failure"]) if text
        ]
    return "\n".join([table(rows), *remarks])
