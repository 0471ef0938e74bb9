"""One host's copy of one shared folder, which pulls from the master the files that it lacks.

A file is in place if it has the size and the time that the listing gives. It gets its name only
once it is whole. So a mirror needs no index, and any worker of the host may be killed at any time.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy
from msgspec.structs import replace

from add_package.data.folders import names, paths
from add_package.data.folders.download import Ask, Places, asked, download
from add_package.data.folders.listing import unpack_page
from add_package.data.folders.messages import (
    NO_FILE,
    Entry,
    FilesUnavailable,
    Folder,
    WantIndex,
    WantPages,
)
from add_package.storage import files
from add_package.storage.fetch_lock import fetch_lock
from add_package.storage.folder_cache import FolderCache


class Mirror:
    """Knows which files of one listing are in place. Other workers may add to them meanwhile."""

    def __init__(self, cache: FolderCache, folder: Folder, root: Path, ask: Ask) -> None:
        """Gets the listing, and removes what is not in it. It pulls no file yet."""
        self._cache, self._folder, self.root = cache, folder, root
        self._state = cache.state_of(root)
        with self._locked():
            self._generation = cache.create(root).generation
            self.entries = self._read_listing(ask)
            self._check_names()
            self.present = numpy.array([entry.size == NO_FILE for entry in self.entries], bool)
            # The files of which an earlier version is there.
            self._outdated: set[int] = set()
            self._reconcile()

    def is_intact(self) -> bool:
        """Says whether nobody has removed the mirror since it was opened. That counts as a use."""
        record = self._cache.read(self.root)
        return record is not None and record.generation == self._generation

    def is_current(self, folder: Folder) -> bool:
        """Says whether this object can serve a job with that listing."""
        record = self._cache.read(self.root)
        expected = self._generation, folder.listing
        return folder == self._folder and bool(
            record and expected == (record.generation, record.listing)
        )

    def hide_outdated(self) -> None:
        """Takes earlier versions out of sight, for a job that starts before it has all files."""
        with self._locked():
            for number in self._outdated:
                if not (self.present[number] or self._is_in_place(number)):
                    with contextlib.suppress(FileNotFoundError):
                        self._path(number).replace(self._partial(number))
            self._outdated.clear()

    def pull(self, numbers: Iterable[int], ask: Ask) -> None:
        """Puts these files in place, or raises `FilesUnavailable`."""
        if not (lacking := [n for n in dict.fromkeys(numbers) if not self.present[n]]):
            return
        with self._locked():
            self.present[lacking] = [self._is_in_place(number) for number in lacking]
            lacking = [number for number in lacking if not self.present[number]]
            growth = {number: self._growth(number) for number in lacking}
            if problem := self._cache.make_room(self.root, max(sum(growth.values()), 0)):
                raise FilesUnavailable(problem)
            sizes, grown = {number: self.entries[number].size for number in lacking}, 0
            try:
                for number in download(self._folder.listing, sizes, self._places, ask):
                    self.present[number], grown = True, grown + growth[number]
            finally:
                if record := self._cache.read(self.root):
                    self._cache.write(replace(record, size=record.size + grown))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps the host's other workers from pulling the same, and explains a disk's errors."""
        try:
            self._cache.create(self.root)
            with fetch_lock(self._state / "fetching.lock"):
                yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise FilesUnavailable(self._cache.describe_full_disk()) from error
            advice = "If its path is too long, set ADD_PACKAGE_WORKER_HOME to a short one there"
            raise FilesUnavailable(f"it cannot store a file ({error}). {advice}") from error

    def _path(self, number: int) -> Path:
        return self.root / self.entries[number].name

    def _partial(self, number: int) -> Path:
        name = hashlib.sha256(os.fsencode(self._path(number))).hexdigest()[:24]
        return self._state / "partial" / name

    def _places(self, number: int) -> Places:
        entry = self.entries[number]
        original, departed = Path(self._folder.root, entry.name), self._departed(entry.size)
        return Places(self._path(number), self._partial(number), original, departed)

    def _departed(self, size: int) -> Path:
        return self._state / "departed" / str(size)

    def _is_in_place(self, number: int) -> bool:
        with contextlib.suppress(OSError):
            return _matches(self._path(number).stat(), self.entries[number])
        return False

    def _growth(self, number: int) -> int:
        """Returns by how much the cache grows once a file is in place."""
        had = (_size(self._path(number)), _size(self._partial(number)))
        return self.entries[number].size - sum(had)

    def _read_listing(self, ask: Ask) -> list[Entry]:
        """Returns the listing's entries. It asks only for the pages that it has not kept."""
        listing, kept = self._folder.listing, self._state / "pages"
        kept.mkdir(0o700, exist_ok=True)
        digests: list[bytes] = asked(ask, WantIndex(listing), list[bytes])
        pages: dict[bytes, bytes] = {}
        for path in kept.iterdir():
            page = path.read_bytes()
            pages[digest := hashlib.sha256(page).digest()] = page
            if digest not in digests:
                files.remove(path)
        while lacking := [number for number, digest in enumerate(digests) if digest not in pages]:
            answer = asked(ask, WantPages(listing, lacking), list[bytes])
            for number, page in zip(lacking, answer, strict=False):
                pages[digests[number]] = page
                files.write_atomically(kept / digests[number].hex()[:24], [page])
        return [entry for digest in digests for entry in unpack_page(pages[digest])]

    def _check_names(self) -> None:
        found = [entry.name for entry in self.entries]
        problem = names.collision(found) if paths.folds_names(self._cache.folder) else None
        if sys.platform == "win32":
            problem = problem or names.forbidden_on_windows(found)
        if problem:
            raise FilesUnavailable(f"in {self._folder.root}, {problem}. Rename it")

    def _reconcile(self) -> None:
        """Finds which files are in place, sets aside those that are gone, and makes the folders."""
        numbers, size = {entry.name: n for n, entry in enumerate(self.entries)}, 0
        has_departed = False
        for name, path, status in _walk(self.root):
            number = numbers.get(name)
            is_listed_file = number is not None and self.entries[number].size != NO_FILE
            if status is None:
                if is_listed_file or number is None:
                    path.rmdir()  # What it held has been set aside.
            elif number is not None and is_listed_file:
                size += status.st_size
                self.present[number] = _matches(status, self.entries[number])
                if not self.present[number]:
                    self._outdated.add(number)
            else:
                if not has_departed:  # Only the latest are kept.
                    shutil.rmtree(self._state / "departed", ignore_errors=True)
                has_departed, aside = True, self._departed(status.st_size) / path.name
                aside.parent.mkdir(parents=True, exist_ok=True)
                path.replace(aside)
        for folder in (self.root.parent, self._state / "partial"):
            folder.mkdir(parents=True, exist_ok=True)
        for entry in self.entries:
            if entry.size == NO_FILE:
                (self.root / entry.name).mkdir(exist_ok=True)
        if self.present.all():
            shutil.rmtree(self._state / "departed", ignore_errors=True)
        size += sum(status.st_size for _, _, status in _walk(self._state) if status)
        record = self._cache.create(self.root)
        self._cache.write(replace(record, size=size, listing=self._folder.listing))


def _matches(status: os.stat_result, entry: Entry) -> bool:
    return (status.st_size, status.st_mtime_ns // 1000) == entry[1:]


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _walk(path: Path, name: str = "") -> Iterator[tuple[str, Path, os.stat_result | None]]:
    """Yields the name, path and status of each file. Each folder follows its files, with None."""
    if not path.is_dir():
        if path.exists():
            yield name, path, path.stat()
        return
    with os.scandir(path) as scan:
        children = list(scan)
    for child in children:
        inner = f"{name}/{child.name}" if name else child.name
        if child.is_dir(follow_symlinks=False):
            yield from _walk(Path(child), inner)
        else:
            yield inner, Path(child), child.stat(follow_symlinks=False)
    yield name, path, None
