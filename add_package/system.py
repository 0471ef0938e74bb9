"""What differs between Linux, macOS and Windows. No other module may care."""

import contextlib
import ctypes
import json
import math
import mmap
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import platformdirs
import psutil

from add_package.errors import Error

DELETES_OPEN_FILES = sys.platform != "win32"
_PR_SET_PDEATHSIG = 1


# Files


def home() -> Path:
    """The folder for this user's cluster state."""
    chosen = os.environ.get("ADD_PACKAGE_HOME")
    return Path(chosen or platformdirs.user_state_dir("add-package", appauthor=False)).absolute()


def worker_home() -> Path:
    """Where a host that was started from the center keeps what it was sent."""
    return Path(os.environ.get("ADD_PACKAGE_WORKER_HOME") or home())


def account_home() -> Path:
    """Returns the home folder that ssh uses. On POSIX that is the account's, whatever HOME says."""
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):
            return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return Path.home()


def system_ssh_config() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "ssh", "ssh_config")
    else:
        return Path("/etc/ssh/ssh_config")


def center_folder() -> Path:
    return home() / "center"


def working_folder() -> str:
    """Empty if it has been deleted."""
    try:
        return os.getcwd()  # noqa: PTH109
    except OSError:
        return ""


def is_private(folder: Path) -> bool:
    """Whether it exists, and only this user can write to it. Windows's temporary folders are."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o022)


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    """Makes a private temporary folder, or raises an `Error` that names the disk."""
    try:
        return tempfile.TemporaryDirectory(prefix="add-package-", ignore_cleanup_errors=True)
    except OSError as error:
        raise Error(describe_temporary_disk(error)) from error


def describe_temporary_disk(error: OSError) -> str:
    folder = f" {tempfile.tempdir}" if tempfile.tempdir else ""
    return (
        f"The temporary folder{folder} on {host_name()} cannot be written to ({error.strerror}). "
        "Make room on its disk, or set TMPDIR to another folder."
    )


def write_private(path: Path, data: bytes) -> None:
    """Atomically, and readable by this user alone. On Windows the user's folders see to that."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def reserve(file: IO[bytes], size: int) -> None:
    """A full disk then raises here. Under a mapping, it would kill the process."""
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)
    elif sys.platform == "win32":
        file.truncate(size)  # NTFS allocates at once.
    else:
        # Truncating would make a sparse file, and macOS has no posix_fallocate.
        for start in range(file.seek(0, os.SEEK_END), size, 1 << 20):
            file.write(bytes(min(1 << 20, size - start)))
        file.flush()


def release_pages(mapping: mmap.mmap) -> None:
    """Of a shared mapping: they stay in the system's cache. Windows trims them by itself."""
    if sys.platform != "win32":
        mapping.madvise(mmap.MADV_DONTNEED)


# The network


def host_name() -> str:
    return socket.gethostname().split(".")[0].lower()


def own_addresses() -> list[str]:
    """On every network that this computer is on, loopback included."""
    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    found = (
        item for name, items in psutil.net_if_addrs().items() if name not in down for item in items
    )
    return [item.address for item in found if item.family in (socket.AF_INET, socket.AF_INET6)]


def connect_by_file(path: Path, timeout: float | None) -> socket.socket | None:
    """None where no such Unix socket listens."""
    if sys.platform != "win32":
        near = socket.socket(socket.AF_UNIX)
        near.settimeout(timeout)
        with contextlib.suppress(OSError):
            near.connect(str(path))
            near.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
            return near
        near.close()
    return None


def firewall_advice(port: int) -> str:
    script = "setup-center.ps1" if sys.platform == "win32" else "setup-center.sh"
    return f"Open TCP port {port} on the center ({script} does; see `up --write-scripts`)"


# Cores and memory


def may_have_gpu() -> bool:
    """Without asking torch."""
    return sys.platform == "darwin" or any(map(shutil.which, ("nvidia-smi", "rocm-smi")))


def usable_cores() -> int:
    """Physical cores that this process can keep busy, given its affinity and its CPU quota."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if sys.platform != "darwin":
        cores = min(cores, len(psutil.Process().cpu_affinity()))
    if sys.platform == "linux":
        cores = min([cores, *(math.ceil(quota) for quota in _cgroup_quotas())])
    return max(1, cores)


def available_memory() -> int:
    """The bytes that this process could still get, within its cgroup's and its own limits."""
    room = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        limits = _cgroup_files("memory", ["memory.limit_in_bytes"], ["memory.max"])
        room += [limit - used.rss for (limit,) in limits]
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                room.append(limit - taken)
    return max(min(room), 1)


def _cgroup_quotas() -> Iterable[float]:
    """In cores."""
    found = _cgroup_files("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return (quota / period for quota, period in found if quota > 0)


def _cgroup_files(controller: str, old: list[str], new: list[str]) -> Iterable[list[int]]:
    """The numbers in these files (v1's or v2's), of this process's cgroup and its ancestors."""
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
                texts = [(folder / file).read_text() for file in (old if controllers else new)]
                yield [*map(int, " ".join(texts).split())]


def compute_environment() -> dict[str, str]:
    """Variables for a process that computes tiles; the user's own settings win.

    By default glibc returns each freed activation to the kernel, and the next layer pays for
    the page faults again.
    """
    wanted = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}
    wanted["THP_MEM_ALLOC_ENABLE"] = "1"  # torch then asks Linux for huge pages.
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


# Starting processes


def start_module(
    module: str, *, env: dict[str, str] | None = None, detached: bool = False, **streams: Any
) -> subprocess.Popen[bytes]:
    """Runs one of this package's modules in a new interpreter that Ctrl-C does not reach.

    A fresh interpreter, never a fork: CUDA does not survive one. `-P` keeps the user's folder
    from shadowing our imports. A `detached` process also outlives an SSH session; where Windows
    forbids that, this raises PermissionError.
    """
    environment = {**os.environ, **(env or {})}
    root = str(Path(__file__).parents[1])
    if root != sysconfig.get_path("purelib"):
        paths = [root, *environment.get("PYTHONPATH", "").split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
    command = [sys.executable, "-P", "-m", module]
    return subprocess.Popen(command, env=environment, **_apart_from_terminal(detached), **streams)


def run_program(command: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
    """Runs a program that reads no input, and returns its output as text."""
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=seconds,
        **_apart_from_terminal(),
    )


def start_tied(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """Runs a program that, on Linux, cannot outlive the calling thread even if that is killed."""
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return subprocess.Popen(command, **_apart_from_terminal(), **options)


def start_daemon(module: str, settings: object, log: Path) -> tuple[subprocess.Popen[bytes], bool]:
    """Starts a module with `settings` as JSON on its standard input, and its errors in `log`.

    Also says whether it can outlive this login session.
    """
    with log.open("wb") as errors:
        # In a folder that nobody will want to delete or unmount.
        options: dict[str, Any] = {"cwd": Path(sys.executable).anchor, "stderr": errors}
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        try:
            process, detached = start_module(module, detached=True, **options), True
        except PermissionError:
            process, detached = start_module(module, **options), False
    assert process.stdin
    with contextlib.suppress(OSError), process.stdin:  # If it is dead already, its log says why.
        process.stdin.write(json.dumps(settings).encode() + b"\n")
    return process, detached


def _apart_from_terminal(detached: bool = False) -> dict[str, Any]:
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        # Windows's sshd puts a session in a job object, which kills its processes at the end.
        return {"creationflags": flags | (subprocess.CREATE_BREAKAWAY_FROM_JOB if detached else 0)}
    else:
        return {"start_new_session": True}


# Finding and ending processes


def identify(pid: int | None = None) -> list[Any]:
    """Names a process, by default this one, in a way that a later one with its id does not fit."""
    process = psutil.Process(pid)
    # Linux derives the time from the clock, which may be set; since boot, it stays the same.
    since = psutil.boot_time() if sys.platform == "linux" else 0
    return [process.pid, round(process.create_time() - since, 1)]


def find_process(identity: Any) -> psutil.Process | None:
    with contextlib.suppress(psutil.Error, TypeError, ValueError):
        pid, created = identity
        if abs(identify(pid)[1] - created) < 0.5 and is_running(process := psutil.Process(pid)):
            return process
    return None


def is_running(process: psutil.Process) -> bool:
    """False once the process has ended, also while its parent has yet to collect it."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_process(process: psutil.Process, patience: float = 5.0) -> None:
    """Asks a process of ours to end, then kills whatever is left of it and its descendants."""
    family = [process]
    with contextlib.suppress(psutil.Error):
        family += process.children(recursive=True)
        process.terminate()
    for seconds in (patience, 5.0):
        deadline = time.monotonic() + seconds
        while is_running(process) and time.monotonic() < deadline:
            time.sleep(0.02)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.kill()


def kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Ends a child and its descendants. On Windows a venv's python.exe is only a launcher."""
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        process.kill()
    process.wait()


def kill_group(leader: int) -> None:
    """Ends a process from `start_module` and whatever it started, even after its own death."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


def describe_exit(code: int) -> str:
    """Completes the sentence "The process ..."."""
    if code >= 0:
        return f"exited with code {code:#x}" if code > 255 else f"exited with code {code}"
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    hint = " (by someone, or by the system for lack of memory)" if name == "SIGKILL" else ""
    return f"was killed by {name}{hint}"


# This process


def on_termination(action: Callable[[], None]) -> None:
    """Calls `action` when the system or the user asks this process to end."""
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: action())


def stay_awake() -> None:
    """Keeps an idle computer from sleeping while this process lives. A closed lid still does."""
    if sys.platform == "win32":
        continuous, system_required = 0x80000000, 0x1
        ctypes.windll.kernel32.SetThreadExecutionState(continuous | system_required)


def be_first_to_lose_memory() -> None:
    """When memory runs out, Linux should kill this process rather than Redis or the script."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


@contextlib.contextmanager
def restoring_terminal() -> Iterator[None]:
    """A password prompt on another thread cannot switch echo back on after Ctrl-C."""
    if sys.platform != "win32" and sys.stdin and sys.stdin.isatty():
        import termios

        settings = termios.tcgetattr(sys.stdin)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):
                # Only a prompt's change: in the background, setting anything would stop us.
                if settings[3] & ~termios.tcgetattr(sys.stdin)[3] == termios.ECHO:
                    termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)
    else:
        yield


# The Redis server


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
