"""Gathers the user's own Python sources, which no worker has installed.

They are whatever can be imported from a folder on `sys.path` that is not part of Python's
installation, and whatever has been imported from any other such place. Modules that the script has
not imported count too, because a task may.
"""

import contextlib
import importlib.machinery
import logging
import os
import site
import struct
import sys
import sysconfig
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from add_package.system import working_folder
from add_package.wire.blob import Blob
from add_package.wire.packing import pack

log = logging.getLogger(__name__)

_MAX_BYTES = 32 << 20
# The script may lie in a home folder, or beside a million images.
_MAX_LISTED = 2000
_PLAIN_FOLDER_DEPTH = 2
_RESCAN_SECONDS = 2.0
_NEVER = {"__main__", "__mp_main__", "__pycache__", "add_package", "cloudpickle", "node_modules"}


class _Module(NamedTuple):
    # Empty for a folder without an __init__.py.
    file: str
    # Of a package.
    folders: tuple[str, ...] | None


class OwnModules:
    def __init__(self) -> None:
        self._bundle: Blob | None = None
        self._process_state: object = None
        # By name. `importlib.reload` gives a module a new spec.
        self._specs: dict[str, object] = {}
        self._sources: dict[str, bytes] = {}
        self._stale_at = 0.0

    def bundle(self, *, is_idle: bool) -> Blob:
        """The same object for as long as nothing has changed."""
        reloaded = [
            name
            for name, spec in self._specs.items()
            if getattr(sys.modules.get(name), "__spec__", None) is not spec
        ]
        process_state = len(sys.modules), list(sys.path), working_folder()
        is_stale = is_idle and time.monotonic() > self._stale_at
        if not self._bundle or reloaded or is_stale or process_state != self._process_state:
            started = time.monotonic()
            bundle = self._gather(self._specs.keys() - reloaded)
            if not self._bundle or bundle.ref != self._bundle.ref:
                self._bundle = bundle
            self._process_state = process_state
            self._stale_at = time.monotonic() + max(
                _RESCAN_SECONDS, 100 * (time.monotonic() - started)
            )
        return self._bundle

    def _gather(self, unchanged: set[str]) -> Blob:
        """An imported module keeps its source until it is reloaded, as it keeps its code here."""
        roots = [path for path in map(Path.absolute, map(Path, sys.path)) if _is_own_root(path)]
        imported = dict(_imported())
        modules = dict(imported)
        tops = [(name, m.folders) for name, m in imported.items() if m.folders and "." not in name]
        for name, folders in tops:
            for folder in folders:
                modules |= {n: m for n, m in _within(Path(folder), f"{name}.") if n not in modules}
        for root in roots:
            found = dict(_within(root, ""))
            first = {name for name in found if "." not in name and _resolves_in(name, root)}
            modules |= {
                n: m for n, m in found.items() if n.partition(".")[0] in first and n not in modules
            }

        sources, room = dict[str, bytes](), _MAX_BYTES
        for name, module in modules.items():
            try:
                if module.file and Path(module.file).stat().st_size > room:
                    log.warning("%s does not travel: own modules exceed 32 MiB.", module.file)
                    continue
                source = self._sources.get(name) if name in unchanged else None
                if source is None and name in imported and _was_edited(name):
                    log.warning("%s changed after its import. Tasks run the new code.", module.file)
                sources[name] = source or (Path(module.file).read_bytes() if module.file else b"")
                room -= len(sources[name])
            except OSError as error:
                if name in unchanged and name in self._sources:
                    sources[name] = self._sources[name]
                elif name in imported and name not in self._specs:
                    log.warning("%s does not travel: %s.", module.file, error.strerror)
        self._specs = {name: getattr(sys.modules.get(name), "__spec__", None) for name in imported}
        self._sources = {name: sources[name] for name in imported.keys() & sources.keys()}
        table = {n: (modules[n].file, sources[n], modules[n].folders) for n in sorted(sources)}
        paths = [str(root) for root in roots]
        return Blob(
            [zlib.compress(pack((working_folder(), list(map(str, sys.argv)), paths, table)), 1)]
        )


def _installed_folders() -> tuple[str, ...]:
    folders = [*map(sysconfig.get_path, ("stdlib", "platstdlib")), *site.getsitepackages()]
    return tuple(os.path.normcase(folder) + os.sep for folder in folders)


def _is_installed(path: str, installed: tuple[str, ...]) -> bool:
    path = os.path.normcase(path) + os.sep
    marks = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")
    return path.startswith(installed) or marks[0] in path or marks[1] in path


def _is_own_root(path: Path) -> bool:
    if _is_installed(str(path), _installed_folders()) or not path.is_dir():
        return False
    return not any(entry.name.endswith(".dist-info") for entry in _listing(path))


def _imported() -> Iterator[tuple[str, _Module]]:
    """Also those that are on no path, as editable installs and test runners make them."""
    installed = _installed_folders()
    own: dict[str, _Module] = {}
    compiled = set()
    for name, loaded in list(sys.modules.items()):
        spec = getattr(loaded, "__dict__", {}).get("__spec__")
        if not isinstance(spec, importlib.machinery.ModuleSpec) or spec.name != name:
            continue
        top, file = name.partition(".")[0], spec.origin if spec.has_location else None
        if file and top not in _NEVER and not _is_installed(file, installed):
            folders = spec.submodule_search_locations
            own[name] = _Module(file, None if folders is None else tuple(folders))
            if not file.endswith(".py"):
                compiled.add(top)
    for name, module in own.items():
        if name.partition(".")[0] not in compiled:  # Such a package must be installed on the host.
            yield name, module
            while (name := name.rpartition(".")[0]) and name not in own:
                yield name, _Module("", tuple(getattr(sys.modules.get(name), "__path__", ())))


def _was_edited(name: str) -> bool:
    """Its cached bytecode says which version of the file was imported."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    with contextlib.suppress(OSError, struct.error):
        if spec and spec.cached and not sys.dont_write_bytecode:
            status = Path(spec.origin).stat()
            flags, *then = struct.unpack_from("<3I", Path(spec.cached).read_bytes(), 4)
            return not flags and then != [int(status.st_mtime) % 2**32, status.st_size]
    return False


def _resolves_in(name: str, root: Path) -> bool:
    """A folder named `data` or `torch` is not what importing that name gives."""
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    spec = loaded or importlib.machinery.PathFinder.find_spec(name)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(Path(place).absolute().parent == root for place in places)


def _within(
    folder: Path, prefix: str, depth: int = _PLAIN_FOLDER_DEPTH
) -> Iterator[tuple[str, _Module]]:
    """The modules and packages in a folder. `depth` limits folders without an __init__.py."""
    for entry in _listing(folder):
        stem = entry.name.removesuffix(".py")
        if not stem.isidentifier() or stem in _NEVER or stem == "__init__":
            continue
        if stem != entry.name:
            yield prefix + stem, _Module(entry.path, None)
        elif entry.is_dir() and prefix.count(".") < 16:
            inside = {inner.name for inner in _listing(Path(entry))}
            is_package = "__init__.py" in inside
            if inside & {"pyvenv.cfg", "conda-meta"} or not (is_package or depth):
                continue
            members = list(_within(Path(entry), f"{prefix}{stem}.", depth - (not is_package)))
            if is_package or members:
                file = str(Path(entry, "__init__.py")) if is_package else ""
                yield prefix + stem, _Module(file, (entry.path,))
                yield from members


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry, _ in zip(entries, range(_MAX_LISTED), strict=False)]
    except OSError:
        return []
