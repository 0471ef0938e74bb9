"""Decides how many workers a host runs, and which device and how many threads each gets."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from add_package import system
from add_package.errors import BadOption

# Beyond this, a host's cores become more threads per worker. Each further process would hold its
# own torch and its own copy of the weights.
_MAX_CPU_WORKERS = 8
# By default a host runs one CPU worker for each 1.5 GiB, to leave each room for torch and tiles.
_MEMORY_PER_CPU_WORKER = 3 << 29


class Hardware(NamedTuple):
    """A host's GPUs, usable cores and bytes of memory."""

    # The GPUs have torch's names: "cuda:0", "xpu:1" or "mps".
    gpus: Sequence[str]
    cores: int
    memory: int


class Assignment(NamedTuple):
    """One worker's device and number of threads."""

    device: str
    threads: int


def hardware_without_gpus() -> Hardware:
    """Returns what can be known of this host without importing torch."""
    return Hardware([], system.usable_cores(), psutil.virtual_memory().total)


def configured_memory() -> int:
    """Returns the bytes that ADD_PACKAGE_MEMORY allows each worker for tiles."""
    return system.bytes_from_environment("ADD_PACKAGE_MEMORY", "1000000 GB")


def configured_threads() -> int | None:
    """Returns the threads that OMP_NUM_THREADS gives each worker. Of a list, the first counts."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) or None if first.isascii() and first.isdigit() else None


def check_devices(names: Sequence[str]) -> None:
    """Raises `BadOption` for a name that no host could have as a device."""
    for name in names:
        # Other vendors' backends choose their own names, and are known only where they are loaded.
        if not re.fullmatch(r"cpu|mps|cuda|xpu|(?!cpu:|mps:)[a-z]+:\d+", name):
            raise BadOption(
                f"{name!r} is not a device for workers. Use cpu, cuda, cuda:N, xpu, xpu:N or mps."
            )


def assign(hardware: Hardware, count: int | None, devices: Sequence[str]) -> list[Assignment]:
    """Returns an assignment per worker: by default one per GPU, else some that share the cores."""
    chosen: list[str] = []
    for name in devices:
        matches = [have for have in ("cpu", *hardware.gpus) if name in (have, have.split(":")[0])]
        if not matches:
            seen = ", ".join(hardware.gpus) or "no GPU"
            raise BadOption(f"There is no device {name} here: torch sees {seen}. Choose another.")
        chosen += matches
    chosen = chosen or list(hardware.gpus) or ["cpu"]
    if count is None and chosen == ["cpu"]:
        fitting = hardware.memory // _MEMORY_PER_CPU_WORKER
        count = max(
            min(hardware.cores // (configured_threads() or 1), fitting, _MAX_CPU_WORKERS), 1
        )
    count = count or len(chosen)
    share, spare = divmod(hardware.cores, count)
    threads = [configured_threads() or max(share + (i < spare), 1) for i in range(count)]
    return [Assignment(chosen[i % len(chosen)], threads[i]) for i in range(count)]
