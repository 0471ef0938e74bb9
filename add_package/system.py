"""Everything that differs between Linux, macOS and Windows, so that no other module has to care.

The topics are folders and files, the network and SSH, cores and memory, starting processes, finding
and ending processes, this process, and the Redis server.
"""

import contextlib
import ctypes
import json
import math
import mmap
import os
import re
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

from add_package.errors import BadOption, Error

DELETES_OPEN_FILES = sys.platform != "win32"
_PR_SET_PDEATHSIG = 1


# Folders and files


def home() -> Path:
    """Returns the folder for this user's cluster state."""
    chosen = os.environ.get("ADD_PACKAGE_HOME")
    return Path(chosen or platformdirs.user_state_dir("add-package", appauthor=False)).absolute()


def center_folder() -> Path:
    """Returns the folder for the center's certificate, and its Redis's settings and socket."""
    return home() / "center"


def worker_home() -> Path:
    """Returns the folder in which a host keeps what the center has sent it."""
    return Path(os.environ.get("ADD_PACKAGE_WORKER_HOME") or home())


def worker_homes() -> list[Path]:
    """Returns the folders that this computer has had as a host: by `worker`, and by `up`."""
    chosen = os.environ.get("ADD_PACKAGE_WORKER_HOME")
    return [Path(chosen)] if chosen else [home(), Path.home() / ".add-package"]


def bytes_from_environment(name: str, default: str) -> int:
    """Returns the size in an environment variable, such as 2GB."""
    text = os.environ.get(name) or default
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*) *([kmgt])i?b?\s*", text.lower())):
        raise BadOption(f"{name} is {text!r}. Set it to a size, such as 2GB or 500MB.")
    return max(int(float(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1)), 1)


def working_folder() -> str:
    """Returns the current folder, or an empty string if that has been deleted."""
    try:
        return os.getcwd()  # noqa: PTH109
    except OSError:
        return ""


def is_private(folder: Path) -> bool:
    """Says whether the folder exists and only this user can write to it.

    On Windows it need only exist, since temporary folders are private there.
    """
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
    """Returns the message for an error in writing to the temporary folder."""
    folder = f" {tempfile.tempdir}" if tempfile.tempdir else ""
    return (
        f"The temporary folder{folder} on {host_name()} cannot be written to ({error.strerror}). "
        "Make room on its disk, or set TMPDIR to another folder."
    )


def write_private(path: Path, data: bytes) -> None:
    """Replaces a file atomically, and lets only this user read it.

    On Windows, the permissions of the user's folders keep others out.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, temporary = tempfile.mkstemp(dir=path.parent, prefix=path.name)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
        Path(temporary).replace(path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def reserve(file: IO[bytes], size: int) -> None:
    """Allocates a file's disk space, so that a full disk raises here.

    Under a memory mapping, a full disk would kill the process.
    """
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
    """Drops a shared mapping's pages from this process's memory.

    They stay in the system's cache. Windows trims them by itself.
    """
    if sys.platform != "win32":
        mapping.madvise(mmap.MADV_DONTNEED)


# The network and SSH


def host_name() -> str:
    """Returns this computer's name, in lower case and without its domain."""
    return socket.gethostname().split(".")[0].lower()


def own_addresses() -> list[str]:
    """Returns this computer's IP addresses on every network that is up, loopback included."""
    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    found = (a for name, own in psutil.net_if_addrs().items() if name not in down for a in own)
    return [a.address for a in found if a.family in (socket.AF_INET, socket.AF_INET6)]


def connect_by_file(path: Path, timeout: float | None) -> socket.socket | None:
    """Connects to a Unix socket, or returns None if none listens at `path`."""
    if sys.platform != "win32":
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(timeout)
        with contextlib.suppress(OSError):
            connection.connect(str(path))
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 << 20)
            return connection
        connection.close()
    return None


def account_home() -> Path:
    """Returns the home folder that ssh uses. On POSIX that is the account's, whatever HOME says."""
    if sys.platform != "win32":
        import pwd

        with contextlib.suppress(KeyError):
            return Path(pwd.getpwuid(os.getuid()).pw_dir)
    return Path.home()


def system_ssh_config() -> Path:
    """Returns the path of the ssh_config that applies to all users."""
    if sys.platform == "win32":
        return Path(os.environ.get("PROGRAMDATA", r"C:\ProgramData"), "ssh", "ssh_config")
    else:
        return Path("/etc/ssh/ssh_config")


def firewall_advice(port: int) -> str:
    """Returns the advice on opening a port of the center, without a full stop."""
    script = "setup-center.ps1" if sys.platform == "win32" else "setup-center.sh"
    return f"Open TCP port {port} on the center ({script} does; see `up --write-scripts`)"


# Cores and memory


def may_have_gpu() -> bool:
    """Guesses whether this computer has a GPU, without importing torch."""
    return sys.platform == "darwin" or any(map(shutil.which, ("nvidia-smi", "rocm-smi")))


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


def compute_environment() -> dict[str, str]:
    """Returns the variables for a process that computes tiles. The user's own settings win.

    By default glibc returns each freed activation to the kernel, and the next layer pays for
    the page faults again.
    """
    # 32 MiB is the largest mmap threshold that glibc accepts. The trim threshold is the freed
    # memory that an idle worker may keep.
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


def start_tied(command: list[str], folder: Path, log: IO[bytes]) -> subprocess.Popen[bytes]:
    """Runs a program that, on Linux, cannot outlive the calling thread even if that is killed."""
    options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **_apart_from_terminal()}
    if sys.platform == "linux":
        prctl = ctypes.CDLL(None).prctl
        options["preexec_fn"] = lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return subprocess.Popen(command, cwd=folder, **options)


def start_daemon(module: str, settings: object, log: Path) -> tuple[subprocess.Popen[bytes], bool]:
    """Starts a module with `settings` as JSON on its standard input, and its errors in `log`.

    Also says whether it can outlive this login session.
    """
    with log.open("wb") as errors:
        # It runs in a folder that nobody will want to delete or unmount.
        options: dict[str, Any] = {"cwd": Path(sys.executable).anchor, "stderr": errors}
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        try:
            process, detached = start_module(module, detached=True, **options), True
        except PermissionError:
            process, detached = start_module(module, **options), False
    send_settings(process, settings)
    return process, detached


def send_settings(process: subprocess.Popen[bytes], settings: object) -> None:
    """Writes a line of JSON to a new process, whose standard input must be an unbuffered pipe.

    No process list shows the secrets in it. A process that has died already is no error here.
    """
    assert process.stdin
    with contextlib.suppress(OSError):
        process.stdin.write(json.dumps(settings).encode() + b"\n")


def _apart_from_terminal(detached: bool = False) -> dict[str, Any]:
    """Returns the options of `Popen` that keep the terminal's Ctrl-C from a child."""
    if sys.platform == "win32":
        flags = subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
        # Windows's sshd puts a session in a job object, which kills its processes at the end.
        return {"creationflags": flags | (subprocess.CREATE_BREAKAWAY_FROM_JOB if detached else 0)}
    else:
        return {"start_new_session": True}


# Finding and ending processes


def identify(pid: int | None = None) -> list[Any]:
    """Returns a process's id and start time, which a later process with that id does not share."""
    process = psutil.Process(pid)
    # Linux derives the time from the clock, which may be set; since boot, it stays the same.
    since = psutil.boot_time() if sys.platform == "linux" else 0
    return [process.pid, round(process.create_time() - since, 1)]


def find_process(identity: Any) -> psutil.Process | None:
    """Returns the process that `identify` described, or None if it has ended."""
    with contextlib.suppress(psutil.Error, TypeError, ValueError):
        pid, created = identity
        if abs(identify(pid)[1] - created) < 0.5 and is_running(process := psutil.Process(pid)):
            return process
    return None


def is_running(process: psutil.Process) -> bool:
    """Says whether a process lives. One that its parent has yet to collect does not."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_process(process: psutil.Process, grace_seconds: float = 5.0) -> None:
    """Asks a process of ours to end, then kills whatever is left of it and its descendants."""
    family = [process]
    with contextlib.suppress(psutil.Error):
        family += process.children(recursive=True)
        process.terminate()
    for seconds in (grace_seconds, 5.0):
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
    """Returns words for an exit code that complete the sentence "The process ..."."""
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


def raise_oom_score() -> None:
    """Asks Linux to kill this process, rather than Redis or the master, when memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


@contextlib.contextmanager
def restoring_terminal() -> Iterator[None]:
    """Switches the terminal's echo back on at the end.

    A password prompt on another thread cannot do that after Ctrl-C.
    """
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
    """Returns the names that a Redis server goes by on this system, the best first."""
    return ["redis-server", "valkey-server", *(["memurai"] if sys.platform == "win32" else [])]


def program_search_path() -> str:
    """Returns PATH, followed by the folders in which installers put a server."""
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    if sys.platform == "win32":
        programs = Path(os.environ.get("PROGRAMFILES", r"C:\Program Files"))
        folders += [str(programs / "Memurai"), str(programs / "Redis")]
    elif sys.platform == "darwin":
        folders += ["/opt/homebrew/bin", "/usr/local/bin"]
    return os.pathsep.join(folders)


def redis_install_line() -> str:
    """Returns the command that installs a Redis server on this system."""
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
