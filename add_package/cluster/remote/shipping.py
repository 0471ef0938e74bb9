"""This very package, as far as a worker needs it."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_LEFT_OUT = ("master", "bench", "workers")


@cache
def archive() -> bytes:
    """The same files always give the same bytes."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as package:
        for file in sorted(_ROOT.rglob("*")):
            name = file.relative_to(_ROOT)
            if file.suffix in (".py", ".lua") and name.parts[0] not in _LEFT_OUT:
                entry = zipfile.ZipInfo(f"add_package/{name.as_posix()}")
                package.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return data.getvalue()


def digest() -> str:
    return hashlib.sha256(archive()).hexdigest()


def scout_source() -> bytes:
    return (Path(__file__).parent / "scout.py").read_bytes()
