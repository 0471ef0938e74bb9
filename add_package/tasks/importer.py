"""Lets a task import its master's own modules, from the sources that came with it.

One set is in `sys.modules` at a time. Each master gets fresh modules, which keep their state from
one of its tasks to the next.
"""

import importlib.abc
import importlib.machinery
import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from add_package.wire.packing import unpack


class Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Finds and loads the modules of one bundle, which `own_modules.py` has made."""

    def __init__(self, bundle: memoryview) -> None:
        """Unpacks a bundle. Nothing can be imported from it before `enter`."""
        self.bundle = bytes(bundle)
        self.folder, self._argv, self._paths, self._sources = unpack(zlib.decompress(bundle))
        self._by_file = {file: source for file, source, _ in self._sources.values()}
        # The script's functions and classes are entered in `__main__` as they arrive.
        self._loaded = {"__main__": ModuleType("__main__")}
        # These are the worker's modules of the same names, while the user's take their place.
        self._hidden: dict[str, ModuleType] = {}
        self._added_paths: list[str] = []

    def enter(self) -> None:
        """Makes the bundle's modules importable, and sets the master's `sys.argv`."""
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        # Where the host has the master's folders, compiled modules in them work as well.
        self._added_paths = [p for p in self._paths if p not in sys.path and os.path.isdir(p)]  # noqa: PTH112
        sys.path += self._added_paths
        sys.argv = list(self._argv)
        top_level = {"__main__", *self._sources} - {"torch", "numpy"}
        names = [name for name in list(sys.modules) if name.partition(".")[0] in top_level]
        self._hidden = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._loaded)

    def leave(self) -> None:
        """Takes the bundle's modules out of `sys.modules`, and keeps them for the next `enter`."""
        sys.meta_path.remove(self)
        sys.path[:] = [path for path in sys.path if path not in self._added_paths]
        self._loaded = {n: sys.modules.pop(n) for n in self._loaded if n in sys.modules}
        sys.modules.update(self._hidden)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Returns the spec of a bundled module, with the file name that it has on the master."""
        if name not in self._sources:
            return None
        file, _, folders = self._sources[name]
        spec = importlib.machinery.ModuleSpec(name, self, origin=file or None)
        spec.has_location = bool(file)
        spec.submodule_search_locations = None if folders is None else list(folders)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Runs a module, and notes it for `leave`."""
        self._loaded[module.__name__] = module
        super().exec_module(module)

    def get_filename(self, name: str) -> str:
        return self._sources[name][0]

    def get_data(self, path: str) -> bytes:
        """Returns a bundled source, or else a file of this host, as `pkgutil.get_data` asks."""
        if path in self._by_file:
            return self._by_file[path]
        return Path(path).read_bytes()
