"""Runs on a host in whatever Python was found first: standard library only, and Python 3.6.

It unpacks the package, finds or makes an interpreter that can run it, and hands over to that.
Being alone on the host, it cannot leave the differences between systems to `system.py`.
"""

import base64
import glob
import hashlib
import io
import json
import locale
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from typing import Any, Callable, Dict, Iterator, List, Optional

Facts = Dict[str, Any]
Say = Callable[[str], None]

# What a worker imports: the oldest version that works, and what to ask pip for.
NEEDS = {
    "torch": ([2, 9], "torch>=2.9"),
    "redis": ([5], "redis[hiredis]>=5"),
    "msgpack": ([1], "msgpack>=1"),
    "numpy": ([1, 26], "numpy>=1.26"),
    "psutil": ([6], "psutil>=6"),
    "platformdirs": ([4], "platformdirs>=4"),
}
WINDOWS = os.name == "nt"
PYTHON_IN_VENV = "Scripts/python.exe" if WINDOWS else "bin/python"
# Runs in each candidate, Python 2 included, and does not import torch.
PROBE = """
import json, os, re, sys
facts = {"path": sys.executable, "python": list(sys.version_info[:3]), "has": {}}
if sys.version_info >= (3, 11):
    from importlib.util import find_spec
    for name in sys.argv[1:]:
        spec = find_spec(name)
        if spec and spec.origin:
            site = os.path.dirname(os.path.dirname(spec.origin))
            marks = [f for f in os.listdir(site) if f.startswith(name + "-") and "-info" in f]
            facts["has"][name] = marks[0][len(name) + 1 :].rsplit(".", 1)[0] if marks else "999"
            if name == "torch":
                text = open(os.path.join(site, "torch", "version.py")).read()
                facts["site"] = site
                facts["cpu_only"] = bool(re.search("^cuda.*= None", text, re.MULTILINE))
print("\\n" + json.dumps(facts))
"""


class Failure(Exception):
    pass


def home() -> str:
    chosen = os.environ.get("ADD_PACKAGE_WORKER_HOME")
    return os.path.abspath(chosen or os.path.expanduser("~/.add-package"))


def output_of(command: List[str], seconds: int = 30) -> str:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=seconds,
            start_new_session=not WINDOWS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(locale.getpreferredencoding(False), "replace")


def numbers(version: str) -> List[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def probe(python: str) -> Optional[Facts]:
    lines = output_of([python, "-c", PROBE, *NEEDS]).splitlines()
    if not lines or not lines[-1].startswith("{"):
        return None
    facts: Facts = json.loads(lines[-1])
    has = facts["has"]
    facts["lacks"] = [name for name in NEEDS if numbers(has.get(name, "")) < NEEDS[name][0]]
    return facts


def private_environment() -> str:
    """Hosts of different kinds may share a home folder."""
    return os.path.join(home(), f"env-{sys.platform}-{platform.machine().lower()}")


def candidates(hint: str) -> Iterator[str]:
    """A shell without a terminal has no conda or venv on its PATH, so look where they live."""
    yield sys.executable
    for name in ("python3", "python", *(f"python3.{minor}" for minor in range(20, 10, -1))):
        yield shutil.which(name) or ""
    if WINDOWS:
        yield from re.findall(r"[A-Za-z]:\\.*python\.exe", output_of(["py", "-0p"]))
    user = glob.escape(os.path.expanduser("~"))
    condas = [user + "/*conda*", user + "/miniforge*", user + "/*mamba*", "/opt/*conda*"]
    condas += ["C:/ProgramData/*conda*", user + "/AppData/Local/*conda*"] if WINDOWS else []
    patterns = [*condas, *(root + "/envs/*" for root in [*condas, user + "/.conda"])]
    patterns += [
        user + "/" + name for name in (".venv", "venv", ".virtualenvs/*", ".pyenv/versions/*")
    ]
    folders = [folder for pattern in patterns for folder in sorted(glob.glob(pattern))]
    listed = os.path.expanduser("~/.conda/environments.txt")
    if os.path.isfile(listed):
        with open(listed, encoding="utf-8", errors="replace") as file:
            folders += file.read().splitlines()
    for folder in folders:
        yield os.path.join(folder, PYTHON_IN_VENV)
        yield os.path.join(folder, "python.exe")
    if not WINDOWS:
        asked = [os.environ.get("SHELL", "sh"), "-ic", "command -v python; command -v python3"]
        yield from output_of(asked, 10).splitlines()
    yield hint


def cuda_version() -> Optional[List[int]]:
    """The newest that the NVIDIA driver supports, if there is one."""
    found = re.search(r"CUDA Version: *([\d.]+)", output_of(["nvidia-smi"]))
    return numbers(found.group(1)) if found else None


def choose(request: Dict[str, Any], say: Say) -> Facts:
    cuda = cuda_version()

    def shortcomings(facts: Facts) -> Any:
        gpu_is_idle = bool(cuda) and facts.get("cpu_only", True)
        too_old = facts["python"] < [3, 11]
        # What can be installed matters less than a torch that fits.
        usable = request["install"] or not facts["lacks"]
        return too_old, not usable, gpu_is_idle, "torch" in facts["lacks"], len(facts["lacks"])

    private = os.path.join(private_environment(), PYTHON_IN_VENV)
    named = request["python"]
    found: List[Facts] = []
    tried = set()
    others = iter([sys.executable]) if named else candidates(request["hint"])
    for python in (path for group in ([private], others) for path in group):
        if python not in tried and os.path.isfile(python):
            tried.add(python)
            facts = probe(python)
            # With --python, the private environment counts only if it was made from that one.
            if facts and not (named and python == private and made_from() != sys.executable):
                found.append(facts)
                if not any(shortcomings(facts)):
                    return facts
    if not found:
        raise Failure(f"{sys.executable} cannot start itself. Name another Python with --python.")
    best = min(found, key=shortcomings)
    version = ".".join(map(str, best["python"][:2]))
    seen = f"found Python {version} at {best['path']}"
    if best["python"] < [3, 11]:
        raise Failure(
            f"{seen}, but 3.11 or later is needed.\n"
            "Install a newer one there, or name another interpreter with --python."
        )
    if request["install"]:
        return install(best, cuda, request["torch"], say)
    if best["lacks"]:
        has = best["has"]
        lacks = [
            f"{n} {has[n]}, which is too old" if n in has else f"no {n}" for n in best["lacks"]
        ]
        raise Failure(
            f"{seen}, but it has {', '.join(lacks)}.\n"
            "Run again with --install, or name another interpreter with --python."
        )
    return best


def made_from() -> str:
    try:
        with open(os.path.join(private_environment(), "made-from"), encoding="utf-8") as file:
            return file.read()
    except OSError:
        return ""


def torch_indexes(cuda: Optional[List[int]]) -> List[List[str]]:
    """pip's options for the builds that fit, best first.

    PyPI's torch is CPU-only on Windows, and brings gigabytes of CUDA libraries on Linux.
    """
    builds = {"cu130": [13, 0], "cu128": [12, 8], "cu126": [12, 0]}
    fitting = [name for name, oldest in builds.items() if cuda and cuda >= oldest]
    if not cuda and sys.platform == "linux":
        fitting = ["cpu"]
    index = "https://download.pytorch.org/whl/"
    return [*(["--retries=1", "--index-url", index + name] for name in fitting), []]


def install(base: Facts, cuda: Optional[List[int]], centers_torch: str, say: Say) -> Facts:
    """A private environment that borrows what `base` has, and changes nothing in it."""
    folder = private_environment()
    python = os.path.join(folder, PYTHON_IN_VENV)
    with Lock(folder + ".lock", say) as lock:
        if not (base["path"].startswith(folder) or made_from() == base["path"]):
            say(f"making a private environment in {folder}")
            if lock.run([base["path"], "-m", "venv", "--clear", folder]):
                raise Failure(
                    f"{base['path']} cannot make an environment: {lock.last_words}\n"
                    "On Debian or Ubuntu, run there: sudo apt-get install python3-venv"
                )
            layout = "Lib/site-packages" if WINDOWS else "lib/python*/site-packages"
            site = glob.glob(os.path.join(glob.escape(folder), layout))[0]
            if "site" in base:
                # As code in ASCII, because the encoding of such a file depends on the Python.
                with open(os.path.join(site, "borrowed.pth"), "w", encoding="ascii") as file:
                    file.write(f"import sys; sys.path.append({base['site']!a})\n")
            with open(os.path.join(folder, "made-from"), "w", encoding="utf-8") as file:
                file.write(base["path"])
        facts = probe(python) or base
        pip = [python, "-m", "pip", "install", "--disable-pip-version-check", "--no-input"]
        others = [NEEDS[name][1] for name in facts["lacks"] if name != "torch"]
        say("installing " + ", ".join(facts["lacks"] or ["torch for CUDA"]))
        failed = bool(others) and lock.run(pip + others)
        if not failed and ("torch" in facts["lacks"] or (cuda and facts["cpu_only"])):
            again = ["--ignore-installed"] if "torch" in facts["has"] else []
            versions = [f"torch=={centers_torch}"] * bool(centers_torch) + [NEEDS["torch"][1]]
            attempts = ([*i, version] for i in torch_indexes(cuda) for version in versions)
            failed = all(lock.run(pip + again + attempt) for attempt in attempts)
        result = probe(python)
    if failed or not result or result["lacks"]:
        raise Failure(
            f"installing failed: {lock.last_words}\n"
            "Check that it reaches the internet and has room on its disk, and try again."
        )
    return result


class Lock:
    """A folder that its holder keeps touching. That also works on a shared home folder."""

    def __init__(self, path: str, say: Say) -> None:
        self.path, self.say, self.last_words = path, say, ""

    def __enter__(self) -> "Lock":
        seen, still_since = None, time.monotonic()
        while True:
            try:
                os.mkdir(self.path)
                return self
            except FileExistsError:
                self.say("waiting for another installation")
            time.sleep(1)
            touched = os.path.exists(self.path) and os.stat(self.path).st_mtime
            if touched != seen:
                seen, still_since = touched, time.monotonic()
            elif time.monotonic() - still_since > 60:
                shutil.rmtree(self.path, ignore_errors=True)

    def __exit__(self, *exception: Any) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def run(self, command: List[str]) -> int:
        """Ends the command if nobody is listening any more."""
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                while process.poll() is None:
                    time.sleep(0.25)
                    os.utime(self.path)
                    self.say("")
            finally:
                process.kill()
            log.seek(0)
            self.last_words = " ".join(log.read().decode(errors="replace").split("\n")[-3:]).strip()
        return process.wait()


def unpack(archive: bytes) -> str:
    folder = os.path.join(home(), "packages", hashlib.sha256(archive).hexdigest()[:16])
    if not os.path.isdir(folder):
        os.makedirs(os.path.dirname(folder), mode=0o700, exist_ok=True)
        temporary = tempfile.mkdtemp(dir=os.path.dirname(folder))
        try:
            zipfile.ZipFile(io.BytesIO(archive)).extractall(temporary)
            os.rename(temporary, folder)
        except OSError:
            shutil.rmtree(temporary, ignore_errors=True)
            if not os.path.isdir(folder):  # Otherwise a host with the same home was quicker.
                raise
    return folder


def prepare(archive: bytes, request: Dict[str, Any], say: Say) -> str:
    """Returns the interpreter, and sets up the environment for it."""
    try:
        package = unpack(archive)
        python: str = choose(request, say)["path"]
    except BrokenPipeError:
        raise SystemExit(1) from None
    except OSError as error:
        raise Failure(
            f"cannot write to {home()}: {error.strerror}.\n"
            "Make room there, or set ADD_PACKAGE_WORKER_HOME to another folder."
        ) from error
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [package, os.environ.get("PYTHONPATH")])
    )
    os.environ["ADD_PACKAGE_WORKER_HOME"] = home()
    # As activating would: conda keeps libraries there on Windows.
    root = os.path.dirname(python)
    os.environ["PATH"] += os.pathsep + root + os.pathsep + os.path.join(root, "Library", "bin")
    return python


def become(command: List[str]) -> None:
    if WINDOWS:
        child = subprocess.Popen(command)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the child, which cleans up.
        sys.exit(child.wait())
    os.execv(command[0], command)


def over_ssh() -> None:
    def send(**message: Any) -> None:
        os.write(1, b"add-package>" + json.dumps(message).encode() + b"\n")

    send(hello=sys.executable)
    request = json.loads(sys.stdin.buffer.readline().decode())
    try:
        python = prepare(base64.b64decode(request["archive"]), request, lambda text: send(say=text))
    except Failure as failure:
        send(error=str(failure))
    else:
        become([python, "-P", "-m", "add_package.cluster.remote.landing"])


def invited(archive: bytes, url: str, centers_torch: str) -> None:
    def say(text: str) -> None:
        if text:
            print(text[0].upper() + text[1:], file=sys.stderr)

    sys.excepthook = sys.__excepthook__  # The line's own blames the network.
    request = {"python": None, "hint": "", "install": True, "torch": centers_torch}
    try:
        python = prepare(archive, request, say)
    except Failure as failure:
        sys.exit(f"Cannot join: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
    os.environ["ADD_PACKAGE_URL"] = url
    become([python, "-P", "-m", "add_package", "worker", *sys.argv[1:]])
