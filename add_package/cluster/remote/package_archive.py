"""This very package, as far as a worker needs it, and our cloudpickle, as both ends must match."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

import cloudpickle

_ROOT = Path(__file__).parents[2]
_LEFT_OUT = ("bench", "dashboard", "workers")


@cache
def archive() -> bytes:
    """The same files always give the same bytes."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as package:
        for root in (_ROOT, Path(cloudpickle.__file__).parent):
            for file in sorted(root.rglob("*")):
                name = file.relative_to(root.parent)
                if file.suffix in (".py", ".lua") and name.parts[1] not in _LEFT_OUT:
                    entry = zipfile.ZipInfo(name.as_posix())
                    package.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return data.getvalue()


def digest() -> str:
    return hashlib.sha256(archive()).hexdigest()


def scout_source() -> bytes:
    return (Path(__file__).parent / "bootstrap.py").read_bytes()
