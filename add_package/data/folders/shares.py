"""The folders that this program has declared with `ap.share`, and their latest listings."""

import logging
import os
import re
import sys
import threading
import time
from collections.abc import Iterable
from functools import partial

from add_package import system
from add_package.data.folders import names
from add_package.data.folders.listing import Listing, is_within
from add_package.data.folders.messages import SharedFolders

log = logging.getLogger(__name__)

# While tasks are under way, a folder is listed again for at most one part in so many of the time.
_RELIST_RATIO = 20


class Share:
    """One declared folder or file."""

    def __init__(self, root: str) -> None:
        self.root, self.real_root = root, os.path.realpath(root)
        # The ids of the masters that may send it. None stands for all.
        self.masters: set[str | None] = set()
        # Whether a module declares it as it is imported. No pickle then shows who uses it.
        self.is_always_used = False
        self._listing: Listing | None = None
        self._stale_at = 0.0
        self._warnings: set[str] = set()
        self._lock = threading.Lock()

    def holds(self, path: str) -> bool:
        """Says whether an absolute, normal path is at or under this one, in either spelling."""
        return is_within(path, self.root) or is_within(path, self.real_root)

    def listing(self, among: list["Share"], *, is_idle: bool = True) -> Listing:
        """Returns the folder as it is now. Its links may lead to any of the shares `among`."""
        with self._lock:
            if not self._listing or is_idle or time.monotonic() > self._stale_at:
                started = time.monotonic()
                listing = Listing(self.root, partial(_is_really_in, among))
                if not self._listing or listing.folder != self._listing.folder:
                    self._warn_of_names(listing)
                if listing.outside_links:
                    self._warn_of_links(listing.outside_links)
                self._listing = listing
                self._stale_at = started + _RELIST_RATIO * (time.monotonic() - started)
            return self._listing

    def _warn_of_names(self, listing: Listing) -> None:
        found = [entry.name for entry in listing.entries]
        for problem in filter(None, [names.collision(found), names.forbidden_on_windows(found)]):
            self._warn_once(
                problem, f"in {self.root}, {problem}. Such a host is left out until you rename it."
            )

    def _warn_of_links(self, links: list[str]) -> None:
        more = f", and so do {len(links) - 1:,} more" * (len(links) > 1)
        self._warn_once(
            "links",
            f"the link {links[0]} leads out of the shared folders{more}. Other hosts do not get "
            f"such files. To send them, add {share_line(os.path.realpath(links[0]))}.",
        )

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warnings:
            self._warnings.add(topic)
            log.warning("share: %s", text)


_shares: dict[str, Share] = {}


def declare(root: str, master: str | None, *, is_always_used: bool = False) -> None:
    """Lets the absolute path `root` travel to the workers of one master, or with None of all."""
    if root not in _shares or _shares[root].real_root != os.path.realpath(root):
        _shares[root] = Share(root)
    _shares[root].masters.add(master)
    _shares[root].is_always_used |= is_always_used


def shared_by(master: str) -> list[Share]:
    """Returns what a master may send. A folder that lies within another is only a part of that."""
    if not _shares:
        return []
    shares = [share for share in list(_shares.values()) if share.masters & {master, None}]

    def is_part(inner: Share, outer: Share) -> bool:
        return inner is not outer and is_within(inner.root, outer.root)

    return [inner for inner in shares if not any(is_part(inner, outer) for outer in shares)]


def describe(listings: Iterable[Listing]) -> SharedFolders:
    """Returns what a job says of these folders."""
    return SharedFolders(
        center=system.host_name(),
        cwd=system.working_folder(),
        is_windows=sys.platform == "win32",
        folds_names=sys.platform in ("win32", "darwin"),
        folders=[listing.folder for listing in listings],
    )


def share_line(path: str) -> str:
    """Returns the line of Python that shares `path`."""
    return f"ap.share({path!r})"


def missing_file(error: BaseException) -> str:
    """Returns the file that an error is about, or "". Some libraries name it only in their text."""
    if isinstance(name := getattr(error, "filename", None), str | os.PathLike):
        return os.fspath(name)
    text = str(error)
    is_about_file = isinstance(error, FileNotFoundError) or "No such file or directory" in text
    return quoted[1] if is_about_file and (quoted := re.search(r"'([^']+)'", text)) else ""


def advice_on_missing(file: str, master: str, folders: Iterable[str] = ()) -> str | None:
    """Returns the line to add for a file that a host lacks, if this computer has it unshared.

    It names the outermost of the `folders` that holds the file, or else the file's own folder.
    """
    path = os.path.abspath(file)  # noqa: PTH100
    if not (file and os.path.exists(path)) or any(s.holds(path) for s in shared_by(master)):  # noqa: PTH110
        return None
    own = path if os.path.isdir(path) else os.path.dirname(path)  # noqa: PTH112, PTH120
    around = (f for f in map(os.path.abspath, folders) if is_within(path, f))
    return (
        f"To send it, add this line to your script: {share_line(min(around, key=len, default=own))}"
    )


def _is_really_in(shares: list[Share], real_path: str) -> bool:
    return any(is_within(real_path, share.real_root) for share in shares)
