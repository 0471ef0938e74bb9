"""Finds the shared paths in a pickle, and translates them for another host and back.

A host's mirrors lie in one tree that has the shape of the master's own disk, and the user's code
runs in the image of the master's working folder. So a relative path needs no translating, which
could not be done anyway: nothing says whether "train" is a folder or a word.
"""

import hashlib
import ntpath
import os
import posixpath
import sys
from collections.abc import Callable
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from add_package import system
from add_package.data.folders.messages import SharedFolders
from add_package.data.folders.shares import Share

# No path is longer, and so longer texts are not looked at.
_MAX_CHARACTERS = 4096


class PathFinder:
    """Notes which shares one or more pickles refer to. It serves as their `pickling.Paths`."""

    def __init__(self, shares: list[Share]) -> None:
        self.shares, self._cwd = shares, system.working_folder()
        self._used = {share for share in shares if share.is_always_used}
        # Each text that leads into a share, with its absolute path.
        self.found: dict[str, str] = {}
        # A path into a share has one of these in it, unless the working folder is within one.
        roots = (root for share in shares for root in (share.root, share.real_root))
        self._hints = {PurePath(root).name.lower() for root in roots}
        if any(share.holds(self._cwd) for share in shares):
            self._hints = {""}

    @property
    def used(self) -> list[Share]:
        """The shares that the pickles so far refer to."""
        return [share for share in self.shares if share in self._used]

    def use_all(self) -> None:
        """Counts every share as used. Code may derive a path that no pickle holds."""
        self._used.update(self.shares)

    def mark(self, text: str) -> str | None:
        """Returns a text if another host must translate it."""
        if not (0 < len(text) < _MAX_CHARACTERS and any(h in text.lower() for h in self._hints)):
            return None
        path = os.path.normpath(os.path.join(self._cwd, text))  # noqa: PTH118
        if not (share := next((share for share in self.shares if share.holds(path)), None)):
            return None
        is_absolute = os.path.isabs(text)  # noqa: PTH117
        if is_absolute or share in self._used or os.path.lexists(path):
            self._used.add(share)
            self.found[text] = path
            # Other systems do not take Windows's separator.
            return text if is_absolute or (os.sep == "\\" and os.sep in text) else None
        return None


class PathMap:
    """Translates between a master's paths and one host's mirrors. It can be pickled."""

    def __init__(self, shared: SharedFolders, cache: Path) -> None:
        self._shared = shared
        self.base = str(cache / hashlib.sha256(shared.center.encode()).hexdigest()[:6])
        # For each folder, the true spelling of each name by its folded one, if the master folds.
        self.spell: Callable[[int, str], str] | None = None
        # The master's own text for each path that was translated.
        self._originals: dict[str, str] = {}
        self.roots = [self._image(folder.root) for folder in shared.folders]
        self.cwd = self._image(shared.cwd)
        # Each spelling of a root, with its folder's number.
        self._prefixes = [
            (self._master.normcase(root).rstrip(self._master.sep) + self._master.sep, number)
            for number, folder in enumerate(shared.folders)
            for root in (folder.root, folder.real_root)
        ]

    @property
    def _master(self) -> Any:
        return ntpath if self._shared.is_windows else posixpath

    def _image(self, absolute: str) -> str:
        """Returns where a path of the master's lies in the tree."""
        path = (PureWindowsPath if self._shared.is_windows else PurePosixPath)(absolute)
        drive = "".join(filter(str.isalnum, path.drive))
        return str(Path(self.base, drive, *path.parts[1:]))

    def to_host(self, text: str) -> str:
        """Returns this host's path for one of the master's. One that is not shared stays."""
        master = self._master
        path = master.normpath(master.join(self._shared.cwd, text))
        key = master.normcase(path) + master.sep
        for prefix, number in self._prefixes:
            if key.startswith(prefix):
                name = path[len(prefix) :].replace(master.sep, "/")
                name = self.spell(number, name) if self.spell else name
                local = self.roots[number] + (os.sep + name.replace("/", os.sep)) * bool(name)
                local += os.sep * text.endswith((master.sep, "/"))
                self._originals.setdefault(local, text)
                return local
        return text

    def mark(self, text: str) -> str | None:
        """Returns a text with the master's paths in place of this host's, if it has any.

        With it, this object serves as the `pickling.Paths` of a result.
        """
        if self.base not in text:
            return None
        if original := self._originals.get(text):
            return original
        pairs = [(local, f.root) for local, f in zip(self.roots, self._shared.folders, strict=True)]
        for local, root in sorted([*pairs, (self.cwd, self._shared.cwd)], reverse=True):
            if text.startswith(local):
                return root + text[len(local) :].replace(os.sep, self._master.sep)
            text = text.replace(local, root)
        return text

    def to_master(self, text: str) -> str:
        """Returns a message or a path as the master would have had it."""
        return self.mark(text) or text


# The map of the job whose code this process is running, if that uses mirrors.
current: PathMap | None = None


def folds_names(folder: Path) -> bool:
    """Says whether the disk of an existing folder takes "A" and "a" for one name."""
    return sys.platform == "win32" or Path(str(folder).swapcase()).exists()
