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
from types import ModuleType

from add_package.wire.packing import unpack


class Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self, bundle: memoryview) -> None:
        """The bundle is made by `tasks/own_modules.py`."""
        self.bundle = bytes(bundle)
        self.folder, self._argv, self._paths, self._sources = unpack(zlib.decompress(bundle))
        self._by_file = {file: source for file, source, _ in self._sources.values()}
        # The script's functions and classes are entered in `__main__` as they arrive.
        self._loaded = {"__main__": ModuleType("__main__")}
        # The worker's own modules of the same names.
        self._hidden: dict[str, ModuleType] = {}
        self._added_paths: list[str] = []

    def enter(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)
        # Where the host has the master's folders, compiled modules in them work as well.
        self._added_paths = [p for p in self._paths if p not in sys.path and os.path.isdir(p)]  # noqa: PTH112
        sys.path += self._added_paths
        sys.argv = list(self._argv)
        tops = {"__main__", *self._sources} - {"torch", "numpy"}
        names = [name for name in list(sys.modules) if name.partition(".")[0] in tops]
        self._hidden = {name: sys.modules.pop(name) for name in names}
        sys.modules.update(self._loaded)

    def leave(self) -> None:
        sys.meta_path.remove(self)
        sys.path[:] = [path for path in sys.path if path not in self._added_paths]
        self._loaded = {n: sys.modules.pop(n) for n in self._loaded if n in sys.modules}
        sys.modules.update(self._hidden)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self._sources:
            return None
        file, _, folders = self._sources[name]
        spec = importlib.machinery.ModuleSpec(name, self, origin=file or None)
        spec.has_location = bool(file)
        spec.submodule_search_locations = None if folders is None else list(folders)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        self._loaded[module.__name__] = module
        super().exec_module(module)

    def get_filename(self, name: str) -> str:
        return self._sources[name][0]

    def get_data(self, path: str) -> bytes:
        if path in self._by_file:
            return self._by_file[path]
        with open(path, "rb") as file:  # noqa: PTH123
            return file.read()
