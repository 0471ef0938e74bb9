"""Sets up a private environment in .venv, and runs something in it. Needs only Python.

    python scripts/run.py setup                only that, and says how to activate it
    python scripts/run.py demo [OPTION ...]    any add-package command
    python scripts/run.py test [OPTION ...]    the tests; the options go to pytest
    python scripts/run.py test --quick         only those of tiles, in under two minutes
    python scripts/run.py lint                 ruff, mypy and import-linter
    python scripts/run.py gpu                  the GPU tests and the GPU benchmarks

It installs the build of torch that fits this computer's GPU. A torch that this Python already has
is used if it works there, and nothing is installed outside .venv. `gpu` needs neither .venv nor a
network in a Python that has the package's dependencies, pytest and a Redis server.

With --torch RELEASE, as in "test --torch 2.9", the command runs on that release of torch, in an
environment of its own: .venv-torch-2.9.
"""

import argparse
import hashlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(f"This is Python {sys.version.split()[0]}. Install 3.11 or later from python.org.")
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tomllib

from add_package.installer.environment import Environment, InstallError
from add_package.installer.torch_install import TorchInstaller

ROOT = Path(__file__).resolve().parents[1]
# What the figures in the docs were measured with. Installed only where no torch fits.
TESTED_TORCH = "2.13.0"
# These compute nothing, and so never wait for another build of torch.
LIGHT_VERBS = ("down", "status", "logs", "cache", "dashboard", "lint")
# The modules that pyproject.toml and tests/conftest.py make pytest load.
TEST_MODULES = ["pytest", "xdist", "pytest_timeout", "hypothesis"]
FIND_REDIS = "from add_package.broker.server import find_program; find_program()"
OFFER_REDIS = """
from add_package import Error
from add_package.cli.redis_offer import offer_redis
try:
    offer_redis()
except Error as error:
    raise SystemExit(error)
"""
# What `test --quick` runs: every op and barrier, the planner, tiles through real Redis and
# workers, and a worker that is killed in a tile.
QUICK_TESTS = [
    "tests/tiling",
    "tests/planning",
    "tests/execution/test_tiles.py",
    "tests/execution/test_scheduler.py",
    "tests/execution/test_tile_faults.py::test_a_worker_killed_in_a_tile_costs_a_retry_and_restarts",
]


def say(text: str) -> None:
    """Prints a line of progress on standard error, because standard output may be JSON."""
    if text:
        print(text[0].upper() + text[1:], file=sys.stderr)


class ProjectEnvironment(Environment):
    """A virtual environment with add_package, and with a torch that fits this computer."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, say)

    def set_up(self, extras: "list[str]", computes: bool) -> None:
        """Installs what is missing, unless it did so since pyproject.toml last changed."""
        project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
        stamp = self.folder / "set-up"
        has = stamp.read_text().split() if stamp.exists() and self.python.exists() else None
        is_complete = has is not None and {project, *extras} <= set(has)
        if not is_complete:
            what = "add_package and what it needs" + (", with the test tools," if extras else "")
            say(f"Installing {what} into {self.folder}. This may take some minutes.")
        if has is None and Path(sys.prefix) != self.folder:
            self.create(sys.executable, self.borrowed_site())
            stamp.write_text("")  # What is downloaded from here on outlasts a failure.
        if computes or not is_complete:
            self.provide_torch()
        if not is_complete:
            self.install(extras)
            stamp.write_text(" ".join([project, *extras]))

    def describe(self) -> str:
        """Says which torch it has, and how to activate it: on Windows, in Command Prompt."""
        script = str(self.python.with_name("activate"))
        command = f'"{script}"' if os.name == "nt" else f"source {shlex.quote(script)}"
        return (
            f"Ready, with torch {self.version_of('torch')}. "
            f"To use `add-package` and this `python` in a window, run:\n\n    {command}"
        )

    def borrowed_site(self) -> "Path | None":
        """Returns the folder that holds this Python's torch, if it has one."""
        torch = importlib.util.find_spec("torch")
        return Path(torch.origin).parents[1] if torch and torch.origin else None

    def provide_torch(self) -> None:
        advice = "To try again, run scripts/run.py again, after `down` if a cluster is running."
        say(TorchInstaller(self, TESTED_TORCH, advice).provide())

    def install(self, extras: "list[str]") -> None:
        self.require("add_package", "-e", f"{ROOT}[dev]" if extras else ROOT)
        if "zoo" in extras:
            # Without the pin, torchvision would replace torch. Where none fits, its tests skip.
            outcome = self.pip_install("-e", f"{ROOT}[zoo]", f"torch=={self.torch_release()}")
            if outcome.code:
                say(outcome.explain("the models that some tests use"))

    def torch_release(self) -> str:
        """Returns the release of the torch that the environment imports, or "" if it has none."""
        return self.version_of("torch").partition("+")[0]


class PinnedEnvironment(ProjectEnvironment):
    """An environment with one release of torch, such as 2.9, and never with another.

    It installs with uv, which unpacks the gigabytes of a CUDA build much sooner than pip, and
    keeps one copy of what several environments have in common. UV_TORCH_BACKEND names the build.
    """

    def __init__(self, release: str) -> None:
        super().__init__(ROOT / f".venv-torch-{release}")
        self.release = release

    def set_up(self, extras: "list[str]", computes: bool) -> None:
        super().set_up(extras, computes)
        found = self.torch_release()
        if not f"{found}.".startswith(f"{self.release}."):
            raise InstallError(
                f"{self.python} finds {f'torch {found}' if found else 'no torch'}, and you asked "
                f"for {self.release}. Take any torch off PYTHONPATH, or delete {self.folder}, and "
                "run this again."
            )
        say(f"Running on torch {found}.")

    def borrowed_site(self) -> None:
        """Borrows nothing."""

    def provide_torch(self) -> None:
        """Leaves torch to `install`, which chooses it together with its torchvision."""

    def install(self, extras: "list[str]") -> None:
        self.require("uv", "uv")
        project = f".[{','.join(extras)}]" if extras else "."
        command = [self.python, "-m", "uv", "pip", "install", "--quiet", "--python", self.python]
        command += ["--compile-bytecode", "-e", project, f"torch=={self.release}.*"]
        if subprocess.call(command, cwd=ROOT, stdout=sys.stderr):
            raise InstallError(
                f"Installing torch {self.release} failed. Check the network, and in the messages "
                "above whether that release exists for this Python and this system."
            )


def is_ready_for_gpu() -> bool:
    """Says whether this Python has the package's dependencies, pytest and a Redis server."""
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    # It can do without those that have a marker.
    names = [re.split(r"[^\w-]", need)[0] for need in needs if ";" not in need]
    modules = ["PIL" if name == "pillow" else name for name in names]
    lacks = [name for name in [*modules, *TEST_MODULES] if not importlib.util.find_spec(name)]
    finding = [sys.executable, "-c", FIND_REDIS]
    if not lacks and subprocess.call(finding, cwd=ROOT, stderr=subprocess.DEVNULL):
        lacks = ["a Redis server that runs"]
    if lacks:
        say(f"This Python lacks {', '.join(lacks)}, so .venv is used.")
    return not lacks


def choose_environment(arguments: "list[str]") -> "tuple[ProjectEnvironment, list[str]]":
    """Returns the environment that --torch asks for, and the other arguments."""
    parser = argparse.ArgumentParser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    parser.add_argument("--torch")
    chosen, others = parser.parse_known_args(arguments)
    if chosen.torch is None:
        return ProjectEnvironment(ROOT / ".venv"), others
    if not re.fullmatch(r"[0-9]+\.[0-9]+(\.[0-9]+)?", chosen.torch):
        parser.error(f"--torch takes a release, such as 2.9 or 2.13.0, not {chosen.torch!r}")
    return PinnedEnvironment(chosen.torch), others


def pytest_arguments(options: "list[str]") -> "list[str]":
    """Returns pytest's arguments. One file runs in one process, because a second would idle."""
    if "--quick" in options:
        options = [*(option for option in options if option != "--quick"), *QUICK_TESTS]
    paths = {option.split("::")[0] for option in options if re.match(r"(\.[/\\])?tests\b", option)}
    is_one_file = len(paths) == 1 and paths.pop().endswith(".py")
    return options if is_one_file else ["-n", "2", "--dist", "loadgroup", *options]


def run_steps(python: "str | Path", steps: "list[list[str]]", **options: object) -> int:
    """Runs every step, also after one has failed, and returns 0 only if all succeeded."""
    codes = [subprocess.call([python, *step], cwd=ROOT, **options) for step in steps]
    return next(filter(None, codes), 0)


def main() -> int:
    environment, arguments = choose_environment(sys.argv[1:])
    if not arguments or arguments[0] in ("-h", "--help"):
        print(__doc__)
        return 0 if arguments else 2
    verb, *options = arguments
    if verb == "setup" and options:
        sys.exit(f"setup takes no {options[0]}. Give such options to `add-package` afterwards.")
    steps = {
        "test": [["-m", "pytest", *pytest_arguments(options)]],
        "gpu": [
            ["-m", "pytest", "tests/gpu"],  # In one process, because some tests fill the GPU.
            ["benchmarks/one_gpu.py"],
            ["benchmarks/averaging_gpu.py"],
        ],
        "lint": [
            ["-m", "ruff", "check"],
            ["-m", "ruff", "format", "--check"],
            ["-m", "mypy"],
            ["-m", "mypy", "--platform", "win32", "--cache-dir", ".mypy_cache/win32"],
            ["-c", "from importlinter.cli import lint_imports_command; lint_imports_command()"],
        ],
    }.get(verb)
    if verb == "gpu" and not isinstance(environment, PinnedEnvironment) and is_ready_for_gpu():
        paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
        variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        return run_steps(sys.executable, steps, env=variables)
    extras = {"test": ["dev", "zoo"], "lint": ["dev", "zoo"], "gpu": ["dev"]}.get(verb, [])
    try:
        environment.set_up(extras, computes=verb not in LIGHT_VERBS)
    except InstallError as error:
        sys.exit(str(error))
    if verb == "setup":
        print(environment.describe())
        return 0
    if steps is None:
        return subprocess.call([environment.python, "-m", "add_package", verb, *options])
    if os.name == "nt" and verb != "lint" and run_steps(environment.python, [["-c", OFFER_REDIS]]):
        return 1
    return run_steps(environment.python, steps)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
