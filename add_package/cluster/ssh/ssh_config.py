"""Reads the settings of one host from ssh_config, with `ssh -G` or else with paramiko.

Both give a dictionary with lower-case keys, in which `identityfile` and `userknownhostsfile` are
lists of paths, and tokens such as %h are expanded.
"""

import contextlib
import getpass
import glob
import os
import re
import shlex
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paramiko

from add_package import system
from add_package.cluster.host_list import HostSpec, decode_text

# This limit ends a loop of files that include each other.
_MAX_INCLUDE_DEPTH = 8
# `Match exec` and `CanonicalizeHostname` may wait for the network.
_SSH_SECONDS = 30
# `ssh -G` lists at least these for a host that has no IdentityFile.
_DEFAULT_KEYS = {"~/.ssh/id_rsa", "~/.ssh/id_ecdsa", "~/.ssh/id_ed25519"}
_IS_DEFAULT_KEY = re.compile(r"~/\.ssh/id_(rsa|dsa|ecdsa|ed25519|xmss)(_sk)?").fullmatch


def config_file() -> Path:
    return Path.home() / ".ssh" / "config"


def look_up(spec: HostSpec) -> dict[str, Any]:
    """Returns the host's settings.

    Raises ValueError, OSError or paramiko's SSHException if the configuration is unusable.
    """
    ssh = shutil.which("ssh")
    return _ask_ssh(ssh, spec) if ssh else _ask_paramiko(spec)


def _ask_ssh(ssh: str, spec: HostSpec) -> dict[str, Any]:
    # `Match user` and the tokens depend on these. ssh refuses a user with a shell's characters.
    options = ["-p", str(spec.port)] if spec.port else []
    if spec.user and re.fullmatch(r"\w[\w .@-]*", spec.user):
        options += ["-l", spec.user]
    with _file_for_ssh() as file:
        options += ["-F", file] if file else []
        try:
            done = system.run_program([ssh, "-G", "-T", *options, "--", spec.host], _SSH_SECONDS)
        except subprocess.TimeoutExpired:
            raise ValueError(f"`ssh -G {spec.host}` did not end in {_SSH_SECONDS} s") from None
    if done.returncode:
        message = done.stderr.replace(file, str(config_file())) if file else done.stderr
        raise ValueError(
            f"`ssh -G {spec.host}` says: {'; '.join(message.splitlines()).rstrip('.')}"
        )
    lines = [line.partition(" ")[::2] for line in done.stdout.splitlines()]
    settings: dict[str, Any] = dict(lines)
    settings["user"] = spec.user or settings["user"]

    keys = [value for name, value in lines if name == "identityfile"]
    if settings.get("identitiesonly") != "yes" and _DEFAULT_KEYS.issubset(keys):
        # `credentials` tries the usual ones.
        keys = [key for key in keys if not _IS_DEFAULT_KEY(key)]
    settings["identityfile"] = [_expand(_expand_variables(key), spec, settings) for key in keys]
    settings["userknownhostsfile"] = _known_hosts(settings.get("userknownhostsfile", "none"))
    if command := settings.get("proxycommand"):
        # It runs without a shell, and what a token stands for stays one word.
        words = shlex.split(command)
        settings["proxycommand"] = shlex.join(_expand(word, spec, settings) for word in words)
    if hops := settings.get("proxyjump"):
        settings["proxyjump"] = _expand(hops, spec, settings)
    return settings


@contextlib.contextmanager
def _file_for_ssh() -> Iterator[str | None]:
    """Yields a copy of the configuration, if ssh would not find or not understand the file.

    ssh ignores HOME, and stumbles over the byte-order marks and line ends of some editors.
    """
    clean = _read_text(config_file()).encode()
    if (not clean or clean == config_file().read_bytes()) and Path.home() == system.account_home():
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="add-package-") as folder:
        # With -F, ssh skips the system's file.
        ending = f'\nHost *\nInclude "{system.system_ssh_config().as_posix()}"\n'
        Path(folder, "config").write_bytes(clean + ending.encode())
        yield str(Path(folder, "config"))


def _read_text(file: Path) -> str:
    """Returns a file's text as ssh needs it, or "" if the file does not exist."""
    text = decode_text(file.read_bytes()) if file.is_file() else ""
    return re.sub(r"\r(?!\n)", "\n", text.removeprefix("\ufeff"))


def _known_hosts(text: str) -> list[str]:
    """Splits the paths that ssh prints unquoted, and makes their `~` mean HOME again."""
    files = re.split(r" (?=[/\\~%]|[A-Za-z]:)", text) if text != "none" else []
    account, home = system.account_home(), Path.home()
    written = _read_text(config_file())
    return [
        str(home / Path(file).relative_to(account))
        if Path(file).is_relative_to(account) and file not in written
        else file
        for file in files
    ]


def _expand_variables(path: str) -> str:
    return re.sub(r"\$\{(\w+)\}", lambda m: os.environ.get(m[1], m[0]).replace("%", "%%"), path)


def _expand(text: str, spec: HostSpec, settings: dict[str, Any]) -> str:
    """Expands a leading `~` and the tokens of ssh_config(5), which `ssh -G` leaves as they are."""
    tokens = {
        "%": "%",
        "d": str(Path.home()),
        "h": settings["hostname"],
        "k": settings.get("hostkeyalias", spec.host),
        "L": socket.gethostname().partition(".")[0],
        "l": socket.gethostname(),
        "n": spec.host,
        "p": settings["port"],
        "r": settings["user"],
        "u": getpass.getuser(),
    }
    return re.sub(r"%(.)", lambda m: tokens.get(m[1], m[0]), re.sub(r"^~(?=[/\\])", "%d", text))


def _ask_paramiko(spec: HostSpec) -> dict[str, Any]:
    config = paramiko.SSHConfig.from_text(_text_for_paramiko(config_file()))
    settings: dict[str, Any] = dict(config.lookup(spec.host))
    files = _words(settings.get("userknownhostsfile", "~/.ssh/known_hosts"))
    settings["userknownhostsfile"] = [file for file in files if file != "none"]
    return settings


def _text_for_paramiko(file: Path, depth: int = 0) -> str:
    """Rewrites what paramiko does not know: Include, comments after values, `Match final all`."""
    if depth > _MAX_INCLUDE_DEPTH or not file.is_file():
        return ""
    lines, block = [], "Host *"
    for line in _read_text(file).splitlines():
        line = re.sub(r'("[^"]*")|\s#.*', lambda m: m[1] or "", line).strip()
        line = re.sub(r"(?i)^(match\s+final)\s+all$", r"\1", line)
        keyword, value = [*re.split(r"\s*=\s*|\s+", line, maxsplit=1), ""][:2]
        if keyword.lower() != "include":
            lines.append(line)
            block = line if keyword.lower() in ("host", "match") else block
            continue
        for pattern in _words(value):
            for name in sorted(glob.glob(str(Path.home() / ".ssh" / Path(pattern).expanduser()))):  # noqa: PTH207
                lines += [_text_for_paramiko(Path(name), depth + 1), block]
    return "\n".join(lines)


def _words(text: str) -> list[str]:
    """Splits a value at the spaces outside double quotes."""
    return [quoted or bare for quoted, bare in re.findall(r'"([^"]*)"|(\S+)', text)]
