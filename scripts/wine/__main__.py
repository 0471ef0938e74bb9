"""Checks Windows as a cluster's center, with a Windows Python under Wine, on x86-64 Linux.

    python scripts/wine                          all checks, with one line for each
    python scripts/wine tasks dashboard          only these, and the start and end of the cluster
    python scripts/wine --run -m pytest FILE     the Windows Python, with these arguments
    python scripts/wine --python 3.13 --torch 2.13.0

It runs a Windows center, a Windows laptop and a Linux laptop, and takes five to ten minutes.
Linux's Redis stands in for redis-server.exe.

It needs micromamba, user namespaces, and Debian's wine, wine64, redis-server, iproute2 and
binutils, but no root. It downloads Python from conda-forge and the wheels from PyPI once, into
.wine or --folder, where the logs are too. All else runs in namespaces that no traffic leaves, and
whose processes end with the script.
"""

# downloads      fetches the Windows Python and its packages
# quirks         what Wine lacks, and what stands in for it
# hosts          the namespaces, their network, and running Python on each host
# programs       runs a program with a time limit, and collects its output
# redis_bridge   runs Linux's Redis whenever Windows starts redis-server.exe
# checks         what is checked, in order
# guest/         the programs that run under Wine

import argparse
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import checks
import downloads
import hosts
from programs import ROOT, SEARCH_PATH, Failure

# Each program that the script runs, and where it comes from.
PROGRAMS = {
    "wine": "sudo apt-get install wine wine64",
    "redis-server": "sudo apt-get install redis-server",
    "ip": "sudo apt-get install iproute2",
    "unshare": "sudo apt-get install util-linux",
    "nsenter": "sudo apt-get install util-linux",
    "setpriv": "sudo apt-get install util-linux",
    "ld": "sudo apt-get install binutils",
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python scripts/wine", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add, own_version = parser.add_argument, "{}.{}".format(*sys.version_info)
    add("checks", nargs="*", metavar="CHECK", help=", ".join(checks.OPTIONAL))
    add("--folder", type=Path, default=ROOT / ".wine", help="for downloads and logs (.wine)")
    add("--python", default=own_version, metavar="X.Y", help="the Windows Python (as this one)")
    add("--torch", default="2.13.0", metavar="RELEASE", help="its torch (%(default)s)")
    add("--minutes", type=float, default=30, help="the limit for all that runs (%(default)s)")
    add("--run", nargs=argparse.REMAINDER, help="arguments for the Windows Python")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.checks) - set(checks.OPTIONAL):
        parser.error(f"there is no check {min(unknown)!r}. Choose of: {', '.join(checks.OPTIONAL)}")
    if not re.fullmatch(r"3\.\d\d", options.python):
        parser.error(f"--python takes a version, such as 3.13, not {options.python!r}")
    if not re.fullmatch(r"\d+\.\d+(\.\d+)?", options.torch):
        parser.error(f"--torch takes a release, such as 2.9 or 2.13.0, not {options.torch!r}")
    if options.run == []:
        parser.error("--run takes arguments for Python, such as: -m pytest tests/test_system.py")
    options.folder = options.folder.resolve()
    return options


def check_programs() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Failure("This script runs only on x86-64 Linux.")
    missing = [name for name in PROGRAMS if not shutil.which(name, path=SEARCH_PATH)]
    if missing:
        lines = (f"{name} is missing. On Debian: {PROGRAMS[name]}" for name in missing)
        raise Failure("\n".join(lines))


def prepare_and_isolate(options: argparse.Namespace, python: downloads.WindowsPython) -> int:
    """Does all that needs the network, and then runs this script again where there is none."""
    check_programs()
    hosts.check_namespaces()
    with hosts.working_in(options.folder):
        python.download()
        if not options.run:
            downloads.set_up_linux_environment()
        command = [*hosts.ISOLATE, sys.executable, "-u", sys.argv[0], "--isolated", *sys.argv[1:]]
        try:
            return subprocess.call(command, timeout=options.minutes * 60)
        except subprocess.TimeoutExpired:
            raise Failure(f"Stopped after {options.minutes:g} minutes. See --minutes.") from None


def run_checks(scene: checks.Scene, chosen: list[str]) -> int:
    """Prints a line for each check, and returns the exit code."""
    failures = 0
    for name, check in checks.ALL.items():
        if chosen and name in checks.OPTIONAL and name not in chosen:
            continue
        started = time.monotonic()
        try:
            verdict, text = "ok", check(scene)
        except Failure as failure:
            verdict, text, failures = "FAILED", str(failure), failures + 1
        text = text.replace("\n", "\n    ")
        print(f"{verdict:<7}{name:<12}{time.monotonic() - started:4.0f} s  {text}")
        if verdict != "ok" and name not in checks.OPTIONAL:
            break  # The later checks build on this one.
    if failures:
        print(f"{failures} failed. Each program's output is in {scene.center.logs}.")
    return int(failures > 0)


def main() -> int:
    options = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    python = downloads.WindowsPython(options.folder, options.python, options.torch)
    if not options.isolated:
        return prepare_and_isolate(options, python)
    center = hosts.start_center(options.folder, python)
    if options.run:
        return center.run_in_project(options.run)
    return run_checks(checks.Scene(center, *hosts.start_laptops(center)), options.checks)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Failure as failure:
        sys.exit(str(failure))
    except KeyboardInterrupt:
        sys.exit(130)
