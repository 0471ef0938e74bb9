"""Writes out the scripts of `workers/`, which prepare a computer."""

from pathlib import Path

from add_package.cluster import state
from add_package.cluster.ssh.credentials import own_public_key
from add_package.errors import Error

_PACKAGE = Path(__file__).parents[2]


def write_scripts(folder: Path) -> list[Path]:
    """Writes the scripts and this computer's public key into `folder`, and returns their paths.

    A host list that is already there is left as it is.
    """
    # They lie inside the package in a wheel, and beside it in a checkout.
    source = next(filter(Path.is_dir, (_PACKAGE / "workers", _PACKAGE.parent / "workers")))
    contents = {file.name: file.read_bytes() for file in sorted(source.iterdir()) if file.is_file()}
    with state.writing():
        contents["center.pub"] = own_public_key().encode() + b"\n"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            if name != "hosts.txt" or not (folder / name).exists():
                (folder / name).write_bytes(content)
    except OSError as error:
        raise Error(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from error
    return [folder / name for name in contents]
