"""The mirrors that one job uses on a worker, and the translation of its paths."""

import contextlib
import os
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy

from add_package.data.folders import guard, names, paths
from add_package.data.folders.download import Ask
from add_package.data.folders.messages import FilesUnavailable, SharedFolders
from add_package.data.folders.mirror import Mirror
from add_package.data.folders.paths import PathMap
from add_package.storage.folder_cache import FolderCache

# Numbers of files. They run on from each of a job's folders to the next.
FileNumbers = numpy.ndarray[Any, Any]

# A worker keeps the listings of so many folders in memory, for the next job.
_KEPT_MIRRORS = 8


class Mirrors:
    """The mirrors that one worker has open. Only its fetching thread uses this."""

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache
        self._open: dict[str, Mirror] = {}

    def open(self, shared: SharedFolders, ask: Ask) -> "JobFiles":
        """Brings the mirrors in line with a job's listings. No file travels yet."""
        path_map, mirrors = PathMap(shared, self._cache.folder), []
        for folder, root in zip(shared.folders, path_map.roots, strict=True):
            mirror = self._open.pop(root, None)
            if not (mirror and mirror.is_current(folder)):
                mirror = Mirror(self._cache, folder, Path(root), ask)
            mirrors.append(self._open.setdefault(root, mirror))
        while len(self._open) > _KEPT_MIRRORS:
            del self._open[next(iter(self._open))]
        if shared.folds_names and not paths.folds_names(self._cache.folder):
            path_map.spell = _Spellings(mirrors)
        with contextlib.suppress(OSError):
            Path(path_map.cwd).mkdir(parents=True, exist_ok=True)
        return JobFiles(path_map, mirrors)


class JobFiles:
    """A job's view of its mirrors."""

    def __init__(self, path_map: PathMap, mirrors: list[Mirror]) -> None:
        self.paths, self._mirrors = path_map, mirrors
        self._starts = [0, *accumulate(len(mirror.entries) for mirror in mirrors)]

    @property
    def present(self) -> FileNumbers:
        """Whether each file is in place."""
        return numpy.concatenate([mirror.present for mirror in self._mirrors])

    @property
    def is_complete(self) -> bool:
        return all(mirror.present.all() for mirror in self._mirrors)

    def hide_outdated(self) -> None:
        for mirror in self._mirrors:
            mirror.hide_outdated()

    def pull(self, numbers: FileNumbers | None, ask: Ask) -> None:
        """Puts these files in place, or with None all. It may raise `FilesUnavailable`."""
        numbers = numpy.flatnonzero(~self.present) if numbers is None else numbers.astype(int)
        for mirror, start in zip(self._mirrors, self._starts, strict=False):
            own = numbers[(numbers >= start) & (numbers < start + len(mirror.entries))]
            mirror.pull((own - start).tolist(), ask)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Runs the user's code on these mirrors, and raises if they were removed meanwhile.

        A reader such as OpenCV's says nothing of a missing file, so no result could be trusted.
        """
        try:
            with entered(self.paths):
                yield
        finally:
            if not all(mirror.is_intact() for mirror in self._mirrors):
                raise FilesUnavailable("its cache was emptied while the files were in use")


@contextlib.contextmanager
def entered(path_map: PathMap) -> Iterator[None]:
    """Makes relative paths, and `ap.share`, lead to the mirrors in this process."""
    before, paths.current = paths.current, path_map
    try:
        with contextlib.suppress(OSError):
            os.chdir(path_map.cwd)
        with guard.read_only(path_map.roots):
            yield
    finally:
        paths.current = before


class _Spellings:
    """Gives a name the case and the Unicode form that the listing has for it."""

    def __init__(self, mirrors: list[Mirror]) -> None:
        self._names = [{names.folded(e.name): e.name for e in m.entries} for m in mirrors]

    def __call__(self, folder: int, name: str) -> str:
        return self._names[folder].get(names.folded(name), name)
