"""Watches what the user's code opens in a mirror, through Python's audit hooks (PEP 578).

A write would never reach the master, and a file that has not arrived would pass for one that does
not exist. Libraries that open files in compiled code go unseen: `sample_files.py` allows for them.
"""

import contextlib
import errno
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from add_package.data.folders.listing import is_within
from add_package.data.tables import NotArrived

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "os.remove", "os.rename"})


class _Watch(threading.local):
    """What this thread may not do. The fetching thread goes on filling the mirrors."""

    read_only: Sequence[str] = ()
    incomplete: Sequence[str] = ()
    has_missed = False
    read: list[str] | None = None


_watch = _Watch()


@contextlib.contextmanager
def read_only(roots: Sequence[str]) -> Iterator[None]:
    """Refuses to write, rename or remove a file under these folders."""
    _install()
    before, _watch.read_only = _watch.read_only, roots
    try:
        yield
    finally:
        _watch.read_only = before


@contextlib.contextmanager
def incomplete(roots: Sequence[str]) -> Iterator[None]:
    """Raises `NotArrived` for a missing file under these folders, and for listing one of them.

    It raises again at the end, in case the code has swallowed that.
    """
    if roots:
        _install()
    _watch.incomplete, _watch.has_missed = roots, False
    try:
        yield
    finally:
        _watch.incomplete = ()
    if _watch.has_missed:
        raise NotArrived


@contextlib.contextmanager
def noting_reads() -> Iterator[list[str]]:
    """Gives the list of the files that this thread opens for reading, on any computer."""
    _install()
    _watch.read = files = list[str]()
    try:
        yield files
    finally:
        _watch.read = None


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)  # A hook cannot be removed.


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or isinstance(arguments[0], int):
        return
    if not (_watch.read_only or _watch.incomplete or _watch.read is not None):
        return
    path, is_open = os.fsdecode(arguments[0] or "."), event == "open"
    if is_open:
        is_write = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    else:  # With a `dir_fd`, which comes last, the path is not relative to the working folder.
        is_write = event in ("os.remove", "os.rename")
        if is_write and arguments[-1] not in (None, -1):
            return
    if is_open and not is_write and _watch.read is not None:
        _watch.read.append(path)
    if is_write and is_under(path, _watch.read_only):
        text = "A shared folder travels one way, so this would be lost. Return the result instead"
        raise PermissionError(errno.EACCES, text, path)
    if is_under(path, _watch.incomplete) and not (is_open and os.path.exists(path)):  # noqa: PTH110
        _watch.has_missed = True
        raise NotArrived


def is_under(path: str, roots: Sequence[str]) -> bool:
    """Says whether a path leads to one of these folders or into it."""
    path = os.path.abspath(path)  # noqa: PTH100
    return any(is_within(path, root) for root in roots)
