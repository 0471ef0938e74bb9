"""From a host as the user names it, through ~/.ssh/config, to where and how to log in."""

import getpass
import glob
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import paramiko

from add_package.cluster.host_list import HostSpec, read_hosts
from add_package.errors import BadOption, HostError

_MAX_DEPTH = 8


@dataclass
class Login:
    hostname: str
    port: int
    user: str
    key_files: list[str] = field(default_factory=list)
    only_these_keys: bool = False
    # The name and the files under which its host key is known.
    key_name: str = ""
    known_hosts: list[str] = field(default_factory=list)
    accepts_new_key: bool = False
    proxy_command: str | None = None
    # The host to go through.
    jump: "Login | None" = None
    # What the user typed, kept only in memory: the password under "", and each key's passphrase.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Login":
        return cls(**{**data, "jump": data["jump"] and cls.from_data(data["jump"])})

    @property
    def first_hop(self) -> "Login":
        return self.jump.first_hop if self.jump else self


def resolve(spec: HostSpec, known_hosts: str | None = None, accept_new: bool = False) -> Login:
    file = Path.home() / ".ssh" / "config"
    try:
        config = paramiko.SSHConfig.from_file(io.StringIO(_with_includes(file)))
        return _resolve(config, spec, known_hosts, accept_new, spec.key, 0)
    except (paramiko.SSHException, ValueError, OSError, BadOption) as error:
        raise HostError(f"{file} cannot be used: {error}. Correct it, or move it away.") from error


def _with_includes(file: Path, depth: int = 0) -> str:
    """paramiko does not know Include."""
    if depth > _MAX_DEPTH or not file.is_file():
        return ""
    lines, block = [], "Host *"
    for line in file.read_text("utf-8-sig", "replace").splitlines():
        keyword, value = [*re.split(r"\s*=\s*|\s+", line.strip(), maxsplit=1), ""][:2]
        if keyword.lower() != "include":
            lines.append(line)
            block = line if keyword.lower() in ("host", "match") else block
            continue
        for pattern in _words(value):
            for name in sorted(glob.glob(str(Path.home() / ".ssh" / Path(pattern).expanduser()))):  # noqa: PTH207
                lines += [_with_includes(Path(name), depth + 1), block]
    return "\n".join(lines)


def _words(text: str) -> list[str]:
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', text)]


def _resolve(
    config: paramiko.SSHConfig,
    spec: HostSpec,
    known_hosts: str | None,
    accept_new: bool,
    key: str | None,
    depth: int,
) -> Login:
    settings: dict[str, Any] = config.lookup(spec.host)
    if settings["hostname"] == spec.host and len(settings) == 1:
        settings = config.lookup(spec.host.lower())
    hostname, port = settings["hostname"], spec.port or int(settings.get("port", 22))
    files = _words(settings.get("userknownhostsfile", "~/.ssh/known_hosts"))
    keys = [key] if key else []
    login = Login(
        hostname,
        port,
        spec.user or settings.get("user") or getpass.getuser(),
        key_files=keys
        + [path for path in settings.get("identityfile", []) if Path(path).is_file()],
        only_these_keys=settings.get("identitiesonly") == "yes",
        key_name=settings.get("hostkeyalias")
        or (hostname if port == 22 else f"[{hostname}]:{port}").lower(),
        known_hosts=[known_hosts] if known_hosts else [str(Path(f).expanduser()) for f in files],
        accepts_new_key=accept_new or settings.get("stricthostkeychecking") in ("accept-new", "no"),
        proxy_command=settings.get("proxycommand"),
    )
    hops = settings.get("proxyjump", "none")
    for hop in hops.split(",") if hops != "none" else ():
        if depth > _MAX_DEPTH:
            raise ValueError("its ProxyJump settings form a loop")
        jump = _resolve(config, read_hosts([hop], None)[0], known_hosts, accept_new, key, depth + 1)
        jump.jump = login.jump or jump.jump
        login.jump = jump
    return login
