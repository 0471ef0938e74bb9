"""Finds the names in a shared folder that another system's disk cannot hold."""

import re
import unicodedata
from collections.abc import Iterable

# Microsoft's "Naming Files, Paths, and Namespaces" lists these characters, endings and devices.
_NOT_ON_WINDOWS = re.compile(
    r'[<>:"\\|?*\x00-\x1f]|[ .](/|$)|(^|/)(con|prn|aux|nul|(com|lpt)[0-9¹²³])(\.[^/]*)?(/|$)',
    re.IGNORECASE,
)


def folded(name: str) -> str:
    """Returns the form in which names are equal if Windows or macOS may take them for one."""
    return unicodedata.normalize("NFC", name).lower()


def collision(names: Iterable[str]) -> str | None:
    """Says which two names would be one file on Windows or macOS, if any would."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(folded(name), name)) != name:
            return f"{other!r} and {name!r} would be the same file on Windows or macOS"
    return None


def forbidden_on_windows(names: Iterable[str]) -> str | None:
    """Says which name Windows forbids, if it forbids any."""
    name = next(filter(_NOT_ON_WINDOWS.search, names), None)
    return None if name is None else f"Windows does not allow the name {name!r}"
