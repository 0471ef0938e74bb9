"""The center's end of a conversation with a host's scout, and then with its landing."""

import base64
import contextlib
import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import IO, Any, cast

from add_package import system
from add_package.cluster import json_lines
from add_package.cluster.remote import package_archive
from add_package.cluster.remote.shells import Command, python_command
from add_package.cluster.ssh.connection import SSH_ERRORS, Connection
from add_package.errors import HostError

# The scout reports several times a second while it installs.
_SILENCE_SECONDS = 60
_CONDAS = ("miniconda3", "anaconda3", "miniforge3")
_PYTHONS = (
    "python3",
    "python",
    "py -3",
    # A session starts in the home folder.
    *(f"./{conda}/bin/python" for conda in _CONDAS),
    *(f".\\{conda}\\python.exe" for conda in _CONDAS),
    "/opt/conda/bin/python",
    "/opt/homebrew/bin/python3",
    "/usr/local/bin/python3",
)


def post(name: str) -> str:
    """Names a host's agent among those of other hosts and centers, and is safe as a file name."""
    digest = hashlib.sha256(f"{system.host_name()} {system.home()} {name}".encode()).hexdigest()
    return f"{re.sub(r'[^a-z0-9.-]', '_', name)}-{digest[:8]}"


def centers_torch() -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version("torch").partition("+")[0]
    return ""


class Session:
    def __init__(
        self, connection: Connection, python: str | None, install: bool, say: Callable[[str], None]
    ) -> None:
        self._connection, self._say = connection, say
        self._chatter: list[str] = []
        with self._explaining():
            self._start_scout(python)
            request = {
                "archive": base64.b64encode(package_archive.archive()).decode(),
                "python": python,
                "hint": sys.executable,
                "install": install,
                "torch": centers_torch(),
            }
            self._channel.sendall(json.dumps(request).encode() + b"\n")
            self.python: str = self._reply()["python"]

    def call(self, call: str, **arguments: Any) -> dict[str, Any]:
        with self._explaining():
            json_lines.send(cast(IO[bytes], self._channel.makefile("wb")), call=call, **arguments)
            return self._reply()

    def close(self) -> None:
        """Returns once the landing has ended what was not kept."""
        with contextlib.suppress(*SSH_ERRORS):
            self._channel.shutdown_write()
            self._channel.status_event.wait(10)
            self._channel.close()

    def _start_scout(self, python: str | None) -> None:
        source = package_archive.scout_source() + b"\nover_ssh()\n"
        # Only characters that mean the same, between double quotes, in every shell.
        arguments = f'-c "import sys;exec(sys.stdin.buffer.read({len(source)}))"'
        if python:
            commands = {python: python_command(python, arguments, self._output_of)}
        else:
            commands = {name: Command(f"{name} {arguments}") for name in _PYTHONS}
        too_old = None
        for name, command in commands.items():
            self._chatter.clear()
            self._start(command.line)
            with contextlib.suppress(OSError):  # The shell has given up already.
                self._channel.sendall(command.input + source)
            if json_lines.receive(self._output, self._chatter):
                return
            self._channel.close()
            if any(line.startswith(("SyntaxError", "AttributeError")) for line in self._chatter):
                too_old = name
        if too_old:
            problem = f"its {too_old} is too old: 3.11 or later is needed"
        elif python:
            problem = f"cannot run Python at {python} ({' '.join(self._chatter[-2:])[:200]})"
            if re.search(r"\$\w|%\w+%", python):
                problem += ". Variables in the path are not expanded: write ~/ for the home folder"
        else:
            problem = "found no Python there"
        raise HostError(f"{problem}.\nInstall one from python.org, or name its path with --python.")

    def _start(self, command: str) -> None:
        self._channel = self._connection.transport.open_session(timeout=_SILENCE_SECONDS)
        self._channel.set_combine_stderr(True)
        self._channel.settimeout(_SILENCE_SECONDS)
        self._output = cast(IO[bytes], self._channel.makefile("rb"))
        self._channel.exec_command(command)

    def _output_of(self, command: str) -> str:
        self._start(command)
        with self._channel:
            self._channel.shutdown_write()
            return self._output.read().decode(errors="replace")

    def _reply(self) -> dict[str, Any]:
        while (message := json_lines.receive(self._output, self._chatter)) is not None:
            if "error" in message:
                raise HostError(message["error"])
            if "say" not in message:
                return message
            if message["say"]:
                self._say(message["say"])
        last_words = self._chatter[-1] if self._chatter else "the connection closed"
        raise HostError(
            f"its Python stopped: {last_words}\n"
            "Run again with --install, or name another interpreter with --python."
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except SSH_ERRORS as error:
            reason = "it fell silent" if isinstance(error, TimeoutError) else str(error)
            raise HostError(
                f"the SSH session broke ({reason}). Check its network, and try again."
            ) from error
