"""known_hosts. paramiko's own reader raises on markers, and does not know patterns."""

import base64
import fnmatch
import hashlib
import threading
from pathlib import Path
from typing import NamedTuple

import paramiko

from add_package.cluster.ssh.config import Login
from add_package.cluster.ssh.prompts import Prompts
from add_package.errors import HostError

_SYSTEM_FILE = "/etc/ssh/ssh_known_hosts"
_writing = threading.Lock()


class _Entry(NamedTuple):
    kind: str
    key: str
    revoked: bool
    file: str
    line: int


def _entries(login: Login) -> list[_Entry]:
    entries = []
    for file in (*login.known_hosts, _SYSTEM_FILE):
        try:
            lines = Path(file).read_text("utf-8-sig", "replace").splitlines()
        except OSError:
            continue
        for number, line in enumerate(lines, 1):
            words = line.split()
            marker = words.pop(0) if line.lstrip().startswith("@") else ""
            if (
                len(words) >= 3
                and marker in ("", "@revoked")
                and _matches(words[0], login.key_name)
            ):
                entries.append(_Entry(words[1], words[2], bool(marker), file, number))
    return entries


def _matches(names: str, name: str) -> bool:
    if names.startswith("|1|"):
        try:
            return paramiko.HostKeys.hash_host(name, names) == names
        except (ValueError, AssertionError):
            return False
    patterns = names.lower().replace("[", "[[]").split(",")
    matching = [pattern for pattern in patterns if fnmatch.fnmatchcase(name, pattern.lstrip("!"))]
    return bool(matching) and not any(pattern.startswith("!") for pattern in matching)


def preferred_kinds(login: Login, offered: tuple[str, ...]) -> list[str]:
    """A host has several keys. Ask for one that we know."""
    known = {entry.kind for entry in _entries(login) if not entry.revoked}
    return sorted(offered, key=lambda kind: ("ssh-rsa" if "rsa" in kind else kind) not in known)


def check(login: Login, key: paramiko.PKey, prompts: Prompts) -> None:
    """Before any credential is sent."""
    entries, text = _entries(login), key.get_base64()
    digest = base64.b64encode(hashlib.sha256(key.asbytes()).digest()).decode().rstrip("=")
    fingerprint = f"{key.get_name()} SHA256:{digest}"
    if revoked := [entry for entry in entries if entry.revoked and entry.key == text]:
        raise HostError(f"its host key is revoked in {revoked[0].file}. Give it a new one.")
    known = [entry for entry in entries if not entry.revoked]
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
        advice = "Name another file with --known-hosts."
        raise HostError(
            f"cannot save its host key in {file}: {error.strerror}. {advice}"
        ) from error
