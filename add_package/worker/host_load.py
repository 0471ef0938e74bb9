"""Measures the load of a host's CPU, memory and GPUs, for the dashboard."""

import contextlib
import re
import shutil
import subprocess
import threading
import time
from dataclasses import replace

import psutil

from add_package import system
from add_package.broker.hosts import GpuLoad, Host
from add_package.installer.gpus import tool_search_path

_QUERY = ["--query-gpu=name,utilization.gpu,memory.used,memory.total", "--format=csv,nounits"]
# A figure that the driver cannot tell is "[N/A]" or "[Not Supported]".
_ROW = re.compile(r"^(.+?)" + r", (?:(\d+)|\[.*?\])" * 3 + r"\s*$", re.MULTILINE)
# nvidia-smi takes up to a tenth of a second, or a few seconds if the GPU sleeps.
_PAUSE_SECONDS, _TOOL_SECONDS = 2.0, 10


class HostLoad:
    """Measures this host. GPUs are asked only for an open dashboard, since that wakes them."""

    def __init__(self) -> None:
        self._program = shutil.which("nvidia-smi", path=tool_search_path())
        self._gpus: list[GpuLoad] = []
        self._next_query = 0.0
        self._query: threading.Thread | None = None

    def added_to(self, host: Host, *, is_watched: bool) -> Host:
        """Returns `host` with the latest figures. It never waits for the driver."""
        is_due = time.monotonic() >= self._next_query
        if not is_watched:
            self._gpus = []
        elif self._program and is_due and not (self._query and self._query.is_alive()):
            self._next_query = time.monotonic() + _PAUSE_SECONDS
            self._query = threading.Thread(target=self._ask, args=[self._program], daemon=True)
            with contextlib.suppress(RuntimeError):  # The host may be out of threads.
                self._query.start()
        cpu, memory = psutil.cpu_percent(), psutil.virtual_memory().percent
        return replace(host, cpu_percent=cpu, memory_percent=memory, gpus=self._gpus)

    def _ask(self, program: str) -> None:
        try:
            rows = _ROW.findall(system.run_program([program, *_QUERY], _TOOL_SECONDS).stdout)
        except (OSError, subprocess.TimeoutExpired):
            rows = []
        self._gpus = [
            GpuLoad(name.encode(errors="replace").decode(), _number(load), *map(_bytes, memory))
            for name, load, *memory in rows
        ]


def _number(text: str) -> int | None:
    return int(text) if text else None


def _bytes(mebibytes: str) -> int | None:
    return int(mebibytes) << 20 if mebibytes else None
