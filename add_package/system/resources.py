"""Tells the cores and the memory that this process may use."""

import contextlib
import math
import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import psutil

from add_package.installer.gpus import tool_search_path


def may_have_gpu() -> bool:
    """Guesses whether this computer has a GPU, without importing torch."""
    tools = (shutil.which(name, path=tool_search_path()) for name in ("nvidia-smi", "rocm-smi"))
    return sys.platform == "darwin" or any(tools)


def usable_cores() -> int:
    """Returns the physical cores that this process can keep busy, given its affinity and quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "darwin":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    if sys.platform == "linux":
        quotas = _cgroup_numbers("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
        cores = min([cores, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])
    return max(1, cores)


def available_memory() -> int:
    """Returns the bytes that this process could still get, within its cgroup's and own limits."""
    room = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        limits = _cgroup_numbers("memory", ["memory.limit_in_bytes"], ["memory.max"])
        room += [limit - used.rss for (limit,) in limits]
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
    return max(min(room), 1)


def _cgroup_numbers(controller: str, v1: list[str], v2: list[str]) -> Iterable[list[int]]:
    """Yields the numbers in these files, for this process's cgroup and each of its ancestors."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and controller not in controllers.split(","):
            continue
        for group in (Path(path), *Path(path).parents):
            folder = Path("/sys/fs/cgroup", controllers, group.relative_to("/"))
            with contextlib.suppress(OSError, ValueError):
                texts = [(folder / file).read_text() for file in (v1 if controllers else v2)]
                yield [*map(int, " ".join(texts).split())]
