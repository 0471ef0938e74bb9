"""What differs between Linux, macOS and Windows. No other module may care."""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import platformdirs
import psutil

_PR_SET_PDEATHSIG = 1


def home() -> Path:
    """The folder for this user's cluster state."""
    chosen = os.environ.get("ADD_PACKAGE_HOME")
    return Path(chosen or platformdirs.user_state_dir("add-package", appauthor=False)).absolute()


def usable_cores() -> int:
    """Physical cores that this process can keep busy, given its affinity and its CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "darwin":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    if sys.platform == "linux":
        cores = min([cores, *(math.ceil(quota) for quota in _cgroup_quotas())])
    return max(1, cores)


def _cgroup_quotas() -> Iterable[float]:
    """The CPU quotas, in cores, of this process's cgroup and its ancestors (v1 or v2)."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for group in (Path(path), *Path(path).parents):
            folder = Path("/sys/fs/cgroup", controllers, group.relative_to("/"))
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota / period


def start_module(
    module: str, *, env: dict[str, str] | None = None, **streams: Any
) -> subprocess.Popen[bytes]:
    """Runs one of this package's modules in a new interpreter that Ctrl-C does not reach.

    A fresh interpreter, never a fork: CUDA does not survive one. `-P` keeps the user's folder
    from shadowing our imports.
    """
    environment = {**os.environ, **(env or {})}
    root = str(Path(__file__).parents[1])
    if root != sysconfig.get_path("purelib"):
        paths = [root, *environment.get("PYTHONPATH", "").split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    command = [sys.executable, "-P", "-m", module]
    return subprocess.Popen(command, env=environment, **_apart_from_terminal(), **streams)


def start_tied(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Runs a program that, on Linux, cannot outlive the calling thread even if that is killed."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return subprocess.Popen(command, **_apart_from_terminal(), **options)


def _apart_from_terminal() -> dict[str, Any]:
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    else:
        return {"start_new_session": True}


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Ends a child and its descendants. On Windows a venv's python.exe is only a launcher."""
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        process.kill()
    process.wait()


def is_running(process: psutil.Process) -> bool:
    """False once the process has ended, also while its parent has yet to collect it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def on_termination(action: Callable[[], None]) -> None:
    """Calls `action` when the system or the user asks this process to end."""
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: action())


def describe_exit(code: int) -> str:
    """Completes the sentence "The process ..."."""
    if code >= 0:
        return f"exited with code {code:#x}" if code > 255 else f"exited with code {code}"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    hint = " (by someone, or by the system for lack of memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


def compute_environment() -> dict[str, str]:
    """Variables for a process that computes tiles; the user's own settings win.

    By default glibc returns each freed activation to the kernel, and the next layer pays for
    the page faults again.
    """
    wanted = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def redis_programs() -> list[str]:
    """The names that a Redis server goes by here, best first."""
    return ["redis-server", "valkey-server", *(["memurai"] if sys.platform == "win32" else [])]


def program_search_path() -> str:
    """PATH, then the places where a server lies although the shell was not told."""
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    if sys.platform == "win32":
        programs = Path(os.environ.get("PROGRAMFILES", r"C:\Program Files"))
        folders += [str(programs / "Memurai"), str(programs / "Redis")]
    elif sys.platform == "darwin":
        folders += ["/opt/homebrew/bin", "/usr/local/bin"]
    return os.pathsep.join(folders)


def redis_install_line() -> str:
    if sys.platform == "win32":
        return "winget install Memurai.MemuraiDeveloper"
    elif sys.platform == "darwin":
        return "brew install redis"
    else:
        if Path("/etc/debian_version").exists():
            return "sudo apt-get install redis-server"
        if Path("/etc/redhat-release").exists():
            return "sudo dnf install valkey"
        return "conda install -c conda-forge redis-server"
