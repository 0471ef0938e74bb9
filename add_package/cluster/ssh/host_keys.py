"""Checks a host's key against the known_hosts files, and adds new keys to them.

paramiko's own reader raises on markers such as @revoked, and does not know patterns.
"""

import fnmatch
import threading
from pathlib import Path
from typing import NamedTuple

import paramiko

from add_package.cluster.ssh.login import Login
from add_package.cluster.ssh.prompts import Prompts
from add_package.errors import HostError

_SYSTEM_FILE = "/etc/ssh/ssh_known_hosts"
_writing = threading.Lock()


class _KnownKey(NamedTuple):
    """One line of a known_hosts file."""

    kind: str
    key: str
    revoked: bool
    file: str
    line: int


def _known_keys(login: Login) -> list[_KnownKey]:
    """Returns the lines that apply to this host, from the user's files and the system's."""
    known_keys = []
    for file in (*login.known_hosts, _SYSTEM_FILE):
        try:
            lines = Path(file).read_text("utf-8-sig", "replace").splitlines()
        except OSError:
            continue
        for number, line in enumerate(lines, 1):
            words = line.split()
            marker = words.pop(0) if line.lstrip().startswith("@") else ""
            is_key = len(words) >= 3 and marker in ("", "@revoked")
            if is_key and _matches(words[0], login.key_name):
                known_keys.append(_KnownKey(words[1], words[2], bool(marker), file, number))
    return known_keys


def _matches(names: str, name: str) -> bool:
    """Says whether a line's hashed name, or its list of patterns, covers `name`."""
    if names.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, names) == names
        except (ValueError, AssertionError):
            return False
    patterns = names.lower().replace("[", "[[]").split(",")
    matching = [pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern.lstrip("!"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def preferred_kinds(login: Login, offered: tuple[str, ...]) -> list[str]:
    """Sorts the key algorithms so that the host shows a key that we know, of its several."""
    known = {entry.kind for entry in _known_keys(login) if not entry.revoked}
    return sorted(offered, key=lambda kind: ("ssh-rsa" if "rsa" in kind else kind) not in known)


def check(login: Login, key: paramiko.PKey, prompts: Prompts) -> None:
    """Raises `HostError` unless the key is known or newly trusted. Call it before logging in."""
    known_keys, text = _known_keys(login), key.get_base64()
    fingerprint = f"{key.get_name()} {key.fingerprint}"
    if revoked := [entry for entry in known_keys if entry.revoked and entry.key == text]:
        raise HostError(f"its host key is revoked in {revoked[0].file}. Give it a new one.")
    known = [entry for entry in known_keys if not entry.revoked]
    if any(entry.key == text for entry in known):
        return
    if known:
        raise HostError(
            f"its host key has changed, to {fingerprint}. Someone may be posing as it.\n"
            f"If you reinstalled it, delete line {known[0].line} of {known[0].file} and try again."
        )
    question = f"{login.key_name} is new here. Its host key is {fingerprint}. Trust it?"
    if not (login.accepts_new_key or prompts.confirm(question)):
        raise HostError(
            f"its host key is unknown ({fingerprint}), as is usual the first time.\n"
            "If this is your computer, run again with --accept-new-host-keys."
        )
    _remember(Path(login.known_hosts[0]), f"{login.key_name} {key.get_name()} {text}\n")


def _remember(file: Path, line: str) -> None:
    try:
        with _writing:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            unfinished = file.is_file() and file.read_bytes()[-1:] not in (b"", b"\n")
            with file.open("a", encoding="utf-8") as output:
                output.write("\n" * unfinished + line)
    except OSError as error:
        problem = f"cannot save its host key in {file}: {error.strerror}."
        raise HostError(f"{problem} Name another file with --known-hosts.") from error
