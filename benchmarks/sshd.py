"""A real sshd with its own keys and its own home folder, for tests and benchmarks."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin")


def make_key(path: Path, passphrase: str = "", kind: str = "ed25519") -> Path:
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Sshd:
    def __init__(
        self,
        folder: Path,
        client_key: Path,
        *,
        address: str = "127.0.0.1",
        port: int | None = None,
        prefix: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        options: Sequence[str] = (),
    ) -> None:
        """`prefix` is a command that runs sshd somewhere, such as in a namespace."""
        self.home, self.address, self.port = folder / "home", address, port or free_port()
        self.home.mkdir(parents=True)
        host_key, self.log = make_key(folder / "host_key"), folder / "sshd.log"
        variables = {"HOME": str(self.home), **(env or {})}
        settings = [
            *options,  # The first value of a setting counts.
            f"ListenAddress {address}:{self.port}",
            f"HostKey {host_key}",
            f"AuthorizedKeysFile {client_key}.pub",
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
            *("PidFile none", "StrictModes no", "UsePAM no", "PermitRootLogin yes"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no"),
        ]
        (folder / "sshd_config").write_text("\n".join(settings) + "\n")
        name = address if self.port == 22 else f"[{address}]:{self.port}"
        self.known_hosts_line = f"{name} {Path(f'{host_key}.pub').read_text()}"
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        self.log.touch()
        self.process = subprocess.Popen(
            [*prefix, str(SSHD), "-D", "-f", folder / "sshd_config", "-E", self.log]
        )
        while "Server listening" not in self.log.read_text():
            if self.process.poll() is not None:
                raise RuntimeError(f"sshd did not start: {self.log.read_text()}")
            time.sleep(0.01)

    def __str__(self) -> str:
        return f"{self.address}:{self.port}"

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()
