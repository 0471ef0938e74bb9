"""Authenticates an SSH connection, with key files, the SSH agent or a password."""

import contextlib
import copy
import threading
from collections.abc import Iterator
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519
from paramiko.pkey import UnknownKeyType

from add_package import system
from add_package.cluster.ssh.login import Login
from add_package.cluster.ssh.prompts import Prompts
from add_package.errors import HostError

_BAD_KEY = (ValueError, UnsupportedAlgorithm, paramiko.SSHException, UnknownKeyType)
# ssh also asks three times for a password or a passphrase.
_ATTEMPTS = 3
# One key serves many hosts, and its passphrase is asked for once.
_passphrases: dict[str, str] = {}
_unlocking = threading.Lock()


def _own_key_file() -> Path:
    return system.home() / "id_ed25519"


def own_public_key() -> str:
    """Returns the public key that the set-up scripts authorise, and makes it the first time."""
    if not (file := _own_key_file()).exists():
        formats = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
        new = ed25519.Ed25519PrivateKey.generate()
        system.write_private(file, new.private_bytes(*formats, serialization.NoEncryption()))
    key = paramiko.PKey.from_path(file)
    return f"{key.get_name()} {key.get_base64()} add-package@{system.host_name()}"


def authenticate(transport: paramiko.Transport, login: Login, prompts: Prompts) -> None:
    """Tries each key, and then passwords. Raises `HostError` if the host refuses them all."""
    try:
        transport.auth_none(login.user)
        return
    except paramiko.BadAuthenticationType as refusal:
        methods = refusal.allowed_types
    problems: list[str] = []
    if "publickey" in methods:
        for key in _keys(login, prompts, problems):
            with contextlib.suppress(paramiko.AuthenticationException):
                transport.auth_publickey(login.user, key)
            if transport.is_authenticated():
                return
    if {"password", "keyboard-interactive"} & set(methods):
        for password in _passwords(login, prompts):
            with contextlib.suppress(paramiko.AuthenticationException):
                transport.auth_password(login.user, password)
            if transport.is_authenticated():
                login.secrets[""] = password
                return
            problems.append("The password was refused.")
        problems = problems or ["It takes a password: run this in a terminal to be asked for it."]
    raise HostError(
        f"it refused the login of user {login.user}. {' '.join(dict.fromkeys(problems))}".rstrip()
        + "\nCheck the user name (user@host), name a key with -i, or authorise this computer with "
        "the script from `up --write-scripts`."
    )


def _passwords(login: Login, prompts: Prompts) -> Iterator[str]:
    """Yields the password that has worked before, and then those that the user types."""
    if "" in login.secrets:
        yield login.secrets[""]
    for attempt in range(_ATTEMPTS):
        again = "That password was refused. " * bool(attempt)
        password = prompts.secret(f"{again}Password of {login.user} on {login.hostname}: ")
        if not password:
            return
        yield password


def _keys(login: Login, prompts: Prompts, problems: list[str]) -> Iterator[paramiko.PKey]:
    """Yields the keys to try, first those that need no question. It adds to `problems`."""
    usual = [Path.home() / ".ssh" / f"id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")]
    others = [] if login.only_these_keys else [_own_key_file(), *usual]
    locked = []
    for file in dict.fromkeys([*login.key_files, *(str(f) for f in others if f.is_file())]):
        try:
            yield from _load(file, login.secrets.get(file))
        except TypeError:
            locked.append(file)
        except OSError as error:
            problems.append(f"{file} cannot be read: {error.strerror}.")
        except _BAD_KEY:
            problems.append(f"{file} is not a private key in OpenSSH's format.")
    with (
        contextlib.suppress(paramiko.SSHException, OSError),
        contextlib.closing(paramiko.Agent()) as agent,
    ):
        yield from agent.get_keys()
    for file in locked:
        if keys := _unlock(file, login, prompts):
            yield from keys
        else:
            problems.append(f"{file} needs its passphrase: run this in a terminal, or use ssh-add.")


def _unlock(file: str, login: Login, prompts: Prompts) -> list[paramiko.PKey]:
    """Loads an encrypted key as `_load` does, or returns nothing without the right passphrase."""
    with _unlocking:
        for _ in range(_ATTEMPTS):
            passphrase = _passphrases.get(file) or prompts.secret(f"Passphrase of {file}: ")
            if not passphrase:
                break
            with contextlib.suppress(*_BAD_KEY):
                keys = _load(file, passphrase)
                _passphrases[file] = login.secrets[file] = passphrase
                return keys
    return []


def _load(file: str, passphrase: str | None) -> list[paramiko.PKey]:
    """Returns the key in a file; and then, if a certificate lies beside it, the key with that.

    Raises TypeError if the key is encrypted and there is no passphrase, and else one of `_BAD_KEY`.
    """
    key = paramiko.PKey.from_path(file, passphrase.encode() if passphrase else None)  # type: ignore[arg-type]
    plain = copy.copy(key)
    plain.public_blob = None
    return [plain, key] if key.public_blob else [key]
