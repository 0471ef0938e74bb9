"""Proving who we are: with the named keys, the agent, the usual keys, or a password."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import paramiko
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from add_package import system
from add_package.cluster.ssh.config import Login
from add_package.cluster.ssh.prompts import Prompts
from add_package.errors import HostError

_ATTEMPTS = 3
# One key serves many hosts, and its passphrase is asked for once.
_passphrases: dict[str, str] = {}
_unlocking = threading.Lock()


def _own_key_file() -> Path:
    return system.home() / "id_ed25519"


def own_public_key() -> str:
    """Of the key that the set-up scripts authorise. It is made when first asked for."""
    if not _own_key_file().exists():
        formats = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
        data = ed25519.Ed25519PrivateKey.generate().private_bytes(
            *formats, serialization.NoEncryption()
        )
        system.write_private(_own_key_file(), data)
    key = paramiko.Ed25519Key.from_private_key_file(str(_own_key_file()))
    return f"{key.get_name()} {key.get_base64()} add-package@{system.host_name()}"


def authenticate(transport: paramiko.Transport, login: Login, prompts: Prompts) -> None:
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
    if "" in login.secrets:
        yield login.secrets[""]
    for attempt in range(_ATTEMPTS):
        again = "That password was refused. " * bool(attempt)
        if not (
            password := prompts.secret(f"{again}Password of {login.user} on {login.hostname}: ")
        ):
            return
        yield password


def _keys(login: Login, prompts: Prompts, problems: list[str]) -> Iterator[paramiko.PKey]:
    """Those that need no question come first."""
    usual = [Path.home() / ".ssh" / f"id_{kind}" for kind in ("ed25519", "ecdsa", "rsa")]
    others = [] if login.only_these_keys else [_own_key_file(), *usual]
    locked = []
    for file in dict.fromkeys([*login.key_files, *(str(f) for f in others if f.is_file())]):
        try:
            yield _load(file, login.secrets.get(file))
        except paramiko.PasswordRequiredException:
            locked.append(file)
        except OSError as error:
            problems.append(f"{file} cannot be read: {error.strerror}.")
        except ValueError:
            problems.append(f"{file} is not a private key in OpenSSH's format.")
    with (
        contextlib.suppress(paramiko.SSHException, OSError),
        contextlib.closing(paramiko.Agent()) as agent,
    ):
        yield from agent.get_keys()
    for file in locked:
        if key := _unlock(file, login, prompts):
            yield key
        else:
            problems.append(f"{file} needs its passphrase: run this in a terminal, or use ssh-add.")


def _unlock(file: str, login: Login, prompts: Prompts) -> paramiko.PKey | None:
    with _unlocking:
        for _ in range(_ATTEMPTS):
            passphrase = _passphrases.get(file) or prompts.secret(f"Passphrase of {file}: ")
            if not passphrase:
                break
            with contextlib.suppress(ValueError):
                key = _load(file, passphrase)
                _passphrases[file] = login.secrets[file] = passphrase
                return key
    return None


def _load(file: str, passphrase: str | None) -> paramiko.PKey:
    kinds: list[type[paramiko.PKey]] = [paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey]
    for kind in kinds:
        try:
            return kind.from_private_key_file(file, passphrase)
        except paramiko.PasswordRequiredException:
            raise
        except (paramiko.SSHException, ValueError, IndexError):
            continue
    raise ValueError(file)
