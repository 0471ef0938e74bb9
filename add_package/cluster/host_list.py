"""Parses hosts as the user types them, on the command line or in a file.

    [user@]host[:port]  [workers=N] [devices=cuda:0,cuda:1] [python=PATH] [key=FILE] [user=] [port=]

MPI's `slots=` means `workers=`. Backslashes are ordinary characters, as Windows paths need.
"""

import ipaddress
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from add_package.errors import BadOption
from add_package.worker.device_assignment import check_devices

_FORMAT_VERSION = "1"
_SYNONYMS = dict.fromkeys(("slots", "slot", "cpu", "worker"), "workers") | {"device": "devices"}
_IGNORED = ("max_slots", "max-slots")
_SETTINGS = ("user", "port", "key", "python", "devices", "workers")
# MPICH writes host:4 for four processes, and nobody runs sshd on so low a port but 22.
_SUSPICIOUS_PORTS = set(range(1, 65)) - {22}
# What Notepad and PowerShell write. A short file is too little evidence to choose among more.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# It matches a comment, or else a quoted value (group 1), in which # starts none.
_COMMENT = re.compile(r"""(=\s*(?:"[^"]*"|'[^']*'))|(?:^|\s)#.*""")
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}


@dataclass(frozen=True)
class HostSpec:
    """One host, with the settings that the user gave for it."""

    # A name, an address or an ssh_config alias.
    host: str
    user: str | None = None
    port: int | None = None
    key: str | None = None
    python: str | None = None
    devices: str | None = None
    workers: int | None = None

    @property
    def identity(self) -> tuple[str, int | None]:
        """Returns what two specs of the same host have in common."""
        return self.host.lower(), None if self.port == 22 else self.port

    @property
    def device_list(self) -> list[str]:
        return self.devices.split(",") if self.devices else []

    def with_defaults(self, **defaults: Any) -> "HostSpec":
        """Returns a copy in which `defaults` fill the settings that are not given."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})


def read_hosts(arguments: Iterable[str], file: Path | None) -> list[HostSpec]:
    """Returns the hosts in the arguments and the file. Raises `BadOption` for an unclear line.

    A host that is given twice is one host, unless its settings contradict each other.
    """
    lines = [
        (f"Host {re.sub(r':.*@', ':...@', word)!r}", _quote_user(word), Path())
        for text in arguments
        for word in ([text] if "=" in text else text.split(","))
    ]
    if file:
        numbered = enumerate(re.split(r"\r\n?|\n", _read_text(file)), 1)
        lines += [(f"{file}, line {number}", line, file.parent) for number, line in numbered]
    hosts: dict[tuple[str, int | None], tuple[HostSpec, str]] = {}
    for place, line, folder in lines:
        try:
            if spec := _parse_line(line, folder):
                earlier, where = hosts.get(spec.identity, (spec, place))
                hosts[spec.identity] = _merge(earlier, spec, where), where
        except BadOption as error:
            raise BadOption(f"{place}: {error}") from None
    if file and not hosts:
        raise BadOption(f"{file} names no host. Write one on each line, or leave out --hosts.")
    return [spec for spec, _ in hosts.values()]


def _quote_user(argument: str) -> str:
    """Puts back the quotes that the shell has taken from "Ada Lovelace"@laptop2."""
    return re.sub(r'^([^=@"]* [^=@"]*)@', r'"\1"@', argument.strip())


def _read_text(file: Path) -> str:
    try:
        return decode_text(file.read_bytes())
    except OSError as error:
        notepad = file.with_name(file.name + ".txt")
        hint = f" Did you mean {notepad}?" if notepad.is_file() else " Check the path."
        raise BadOption(f"Cannot read the host list {file}: {error.strerror}.{hint}") from None


def decode_text(data: bytes) -> str:
    """Returns the text of a file that a user has typed. It may begin with a byte-order mark."""
    import chardet  # Hosts import this module too, and lack chardet.

    # chardet needs ten bytes to tell UTF-16, so it is shown the file several times over. It names
    # no encoding for a file with control characters, such as the Ctrl-Z of DOS.
    encoding = chardet.detect(data * 5, include_encodings=_ENCODINGS)["encoding"]
    return data.decode(encoding or "cp1252", "replace")


def _parse_line(line: str, folder: Path) -> HostSpec | None:
    """Returns the host on a line, or None for a line that is blank, a comment or the version."""
    # Byte-order marks, zero-width and no-break spaces come with pasted text; Ctrl-Z, from DOS.
    line = "".join(char for char in line if unicodedata.category(char) != "Cf" and char != "\x1a")
    line = re.sub(r"\s", " ", unicodedata.normalize("NFC", line))
    line = _COMMENT.sub(lambda match: match[1] or "", line).strip(" ,;")
    if not line:
        return None
    if not line.isprintable():
        raise BadOption("it is not text. Save the list as plain text, with one host on each line.")
    if version := re.fullmatch(r"version\s*=\s*(\S+)", line, re.IGNORECASE):
        if version[1] != _FORMAT_VERSION:
            raise BadOption(f"version {version[1]} is not known here. Upgrade add_package.")
        return None
    end = line.find(" ", line.find('"', 1) if line.startswith('"') else 0)
    address, rest = (line, "") if end < 0 else (line[:end], line[end:])
    spec = _parse_address(_unquote(address.rstrip(",;")).partition("#")[0])
    # A value runs up to the next setting, so a path with spaces needs no quotes.
    stray, *pairs = re.split(r"(?:^|\s)([A-Za-z_-]+)\s*=", rest)
    if stray := stray.strip():
        meant = f"workers={stray} or port={stray}" if stray.isdigit() else "one host on each line"
        raise BadOption(f"it is not clear what {stray!r} means. Write {meant}.")
    for name, text in zip(pairs[::2], pairs[1::2], strict=True):
        name = _SYNONYMS.get(name.lower(), name.lower())
        if name not in _IGNORED:
            value = _parse_setting(name, _unquote(text.strip(" ,;")), folder)
            spec = _merge(spec, HostSpec(spec.host, **{name: value}), "this line")
    return spec


def _unquote(text: str) -> str:
    return text[1:-1] if len(text) > 1 and _QUOTES.get(text[0]) == text[-1] else text


def _parse_address(text: str) -> HostSpec:
    user, _, place = text.removeprefix("ssh://").rpartition("@")
    user = _unquote(user)
    if ":" in user:
        raise BadOption("a password does not belong here. Leave it out, and you will be asked.")
    try:
        return HostSpec(str(ipaddress.IPv6Address(place)), user or None)
    except ValueError:
        parts = re.fullmatch(r"(?:\[([0-9A-Fa-f:.%\w]+)\]|(\w[\w.-]*))(?::(\w*))?", place)
    if not parts:
        advice = "Write [user@]host[:port], one host on each line."
        if "=" in text:
            advice = "A setting follows its host, on the same line or within the same quotes."
        elif re.search(r"[/\\]", text):
            advice = "A file of hosts is named with --hosts."
        raise BadOption(f"{text!r} is not a host. {advice}")
    port = None if parts[3] is None else _number("port", parts[3], 65535)
    if port in _SUSPICIOUS_PORTS:
        raise BadOption(
            f"':{port}' may be a port or a number of workers. Write port={port} or workers={port}."
        )
    return HostSpec(parts[1] or parts[2], user or None, port)


def _parse_setting(name: str, text: str, folder: Path) -> Any:
    if name not in _SETTINGS:
        raise BadOption(f"there is no setting {name!r}. There are: {', '.join(_SETTINGS)}.")
    if not text:
        raise BadOption(f"{name}= has no value. Give one, or leave it out.")
    if name in ("port", "workers"):
        return _number(name, text, 65535 if name == "port" else 256)
    if name == "devices":
        devices = [f"cuda:{d}" if d.isdigit() else d for d in re.split(r"[,; ]+", text.lower())]
        check_devices(devices)
        return ",".join(devices)
    try:
        return str((folder / Path(text).expanduser()).absolute()) if name == "key" else text
    except (RuntimeError, ValueError):
        raise BadOption(f"key={text} names no user's home folder. Give the whole path.") from None


def _number(name: str, text: str, largest: int) -> int:
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= largest):
        raise BadOption(f"{name} is {text!r}. Give a whole number from 1 to {largest}.")
    return int(text)


def _merge(earlier: HostSpec, later: HostSpec, where: str) -> HostSpec:
    """Combines two specs of one host. `where` names the earlier one's place, for the error."""
    for name in _SETTINGS:
        first, second = getattr(earlier, name), getattr(later, name)
        if None not in (first, second) and first != second:
            raise BadOption(f"{later.host} has {name} {second}, but {first} in {where}. Keep one.")
    return earlier.with_defaults(**asdict(later))
