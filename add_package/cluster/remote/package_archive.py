"""The zip file that hosts get: this package, and our cloudpickle, since both ends must match."""

import hashlib
import io
import zipfile
from functools import cache
from pathlib import Path

import cloudpickle

_ROOT = Path(__file__).parents[2]
# No worker needs these folders.
_LEFT_OUT = ("bench", "dashboard", "workers")


@cache
def archive() -> bytes:
    """Returns the zip file. The same sources always give the same bytes."""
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
    """Returns the SHA-256 of the zip file."""
    return hashlib.sha256(archive()).hexdigest()


def bootstrap_source() -> bytes:
    return (Path(__file__).parent / "bootstrap.py").read_bytes()
