"""Works out where and how to log in, from a host as the user names it and from ~/.ssh/config."""

import getpass
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import paramiko

from add_package.cluster.host_list import HostSpec, read_hosts
from add_package.cluster.ssh.ssh_config import config_file, look_up
from add_package.errors import BadOption, HostError

# No real chain of jump hosts is this deep, so a deeper one is taken for a loop.
_MAX_JUMPS = 8


@dataclass
class Login:
    """Everything that is needed to log in to one host, through its jump hosts if it has any."""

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


def resolve(spec: HostSpec, known_hosts: str | None = None, accept_new: bool = False) -> Login:
    """Returns the login for a host. Raises `HostError` if ssh_config cannot be used."""
    try:
        return _resolve(spec, known_hosts, accept_new, spec.key, 0)
    except (paramiko.SSHException, ValueError, OSError, BadOption) as error:
        raise HostError(
            f"{config_file()} cannot be used: {error}. Correct it, or move it away."
        ) from error


def _settings(spec: HostSpec) -> dict[str, Any]:
    """Looks the host up in ssh_config. As in a host list, LAB also finds the alias lab."""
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
    keys += [path for path in settings.get("identityfile", []) if Path(path).is_file()]
    key_name = (hostname if port == 22 else f"[{hostname}]:{port}").lower()
    checking = settings.get("stricthostkeychecking")
    login = Login(
        hostname,
        port,
        spec.user or settings.get("user") or getpass.getuser(),
        key_files=keys,
        only_these_keys=settings.get("identitiesonly") == "yes",
        key_name=settings.get("hostkeyalias") or key_name,
        known_hosts=[known_hosts] if known_hosts else files or [os.devnull],
        accepts_new_key=accept_new or checking in ("accept-new", "no", "off", "false"),
        proxy_command=settings.get("proxycommand"),
    )
    hops = settings.get("proxyjump", "none")
    for hop in hops.split(",") if hops != "none" else ():
        if depth > _MAX_JUMPS:
            raise ValueError("its ProxyJump settings form a loop")
        jump = _resolve(_parse_hop(hop), known_hosts, accept_new, key, depth + 1)
        jump.jump = login.jump or jump.jump
        login.jump = jump
    return login


def _parse_hop(hop: str) -> HostSpec:
    """Parses one jump host. Unlike in a host list, a number after the colon is always a port."""
    return read_hosts([re.sub(r"(?<!:):(\d+)$", r" port=\1", hop)], None)[0]
