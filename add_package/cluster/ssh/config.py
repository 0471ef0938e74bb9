"""From a host as the user names it, through ~/.ssh/config, to where and how to log in."""

import getpass
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import paramiko

from add_package.cluster.host_list import HostSpec, read_hosts
from add_package.cluster.ssh.settings import config_file, look_up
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
    try:
        return _resolve(spec, known_hosts, accept_new, spec.key, 0)
    except (paramiko.SSHException, ValueError, OSError, BadOption) as error:
        raise HostError(
            f"{config_file()} cannot be used: {error}. Correct it, or move it away."
        ) from error


def _settings(spec: HostSpec) -> dict[str, Any]:
    """A host list ignores letter case, so LAB also finds the alias lab."""
    settings, lower = look_up(spec), spec.host.lower()
    if spec.host != lower and settings["hostname"].lower() == lower:
        other = look_up(replace(spec, host=lower))
        if other["hostname"] != lower:
            return other
    return settings


def _resolve(
    spec: HostSpec, known_hosts: str | None, accept_new: bool, key: str | None, depth: int
) -> Login:
    settings = _settings(spec)
    hostname, port = settings["hostname"], spec.port or int(settings.get("port", 22))
    files = [str(Path(file).expanduser()) for file in settings["userknownhostsfile"]]
    keys = [key] if key else []
    checking = settings.get("stricthostkeychecking")
    login = Login(
        hostname,
        port,
        spec.user or settings.get("user") or getpass.getuser(),
        key_files=keys
        + [path for path in settings.get("identityfile", []) if Path(path).is_file()],
        only_these_keys=settings.get("identitiesonly") == "yes",
        key_name=settings.get("hostkeyalias")
        or (hostname if port == 22 else f"[{hostname}]:{port}").lower(),
        known_hosts=[known_hosts] if known_hosts else files or [os.devnull],
        accepts_new_key=accept_new or checking in ("accept-new", "no", "off", "false"),
        proxy_command=settings.get("proxycommand"),
    )
    hops = settings.get("proxyjump", "none")
    for hop in hops.split(",") if hops != "none" else ():
        if depth > _MAX_DEPTH:
            raise ValueError("its ProxyJump settings form a loop")
        jump = _resolve(_parse_hop(hop), known_hosts, accept_new, key, depth + 1)
        jump.jump = login.jump or jump.jump
        login.jump = jump
    return login


def _parse_hop(hop: str) -> HostSpec:
    """Unlike in a host list, a number after the colon is always a port."""
    return read_hosts([re.sub(r"(?<!:):(\d+)$", r" port=\1", hop)], None)[0]
