"""What a job says of its shared folders, and how a worker asks its master for their files.

A worker names a file only by its number in a listing, so it has no way to ask for another.
"""

from typing import NamedTuple

from add_package.errors import Error
from add_package.wire.packing import Message

# A file travels in pieces of this size, and an answer holds about as much. A broken transfer loses
# one piece at most, and an edit of a large file sends only the pieces that it has changed.
PIECE_BYTES = 2 << 20
# The size that a listing gives to a folder, and that a `Piece` gives to a file which is gone.
NO_FILE = -1


class FilesUnavailable(Error):
    """A host cannot have the shared files that a job needs. The message says why."""


class Entry(NamedTuple):
    """A file or a folder in a listing."""

    # Its path within the shared folder, with slashes. It is empty if a single file was shared.
    name: str
    size: int
    # When it last changed, in whole microseconds. A mirror gives its copy this time.
    stamp: int


class Folder(NamedTuple):
    """A shared folder or file, as it is when a job is made."""

    # Its absolute path on the master, and the same with links resolved.
    root: str
    real_root: str
    # The digest of its listing.
    listing: bytes


class SharedFolders(Message, frozen=True):
    """The folders of one job, and how its master spells paths."""

    # The name of the master's computer, and its working folder.
    center: str
    cwd: str
    is_windows: bool
    # Whether its file system takes names that differ in case or Unicode form for the same.
    folds_names: bool
    folders: list[Folder]


class WantIndex(Message, frozen=True):
    """Asks for the digests of a listing's pages."""

    listing: bytes


class WantPages(Message, frozen=True):
    """Asks for pages of a listing. The answer may hold only the first few."""

    listing: bytes
    pages: list[int]


class WantedPiece(NamedTuple):
    """A piece of a file that a host may lack."""

    file: int
    offset: int
    # The digests of what the host has that might be this piece.
    candidates: list[bytes]


class WantPieces(Message, frozen=True):
    """Asks for pieces of files. The answer is a `Piece` for each, or only for the first few."""

    listing: bytes
    pieces: list[WantedPiece]
    # How many bytes the host is going to ask for, these included.
    bytes_left: int


class Piece(NamedTuple):
    """A piece of a file, with the size and the stamp that the file had when it was read."""

    size: int
    stamp: int
    # The bytes, or the index of the candidate that equals them.
    data: bytes | int


Question = WantIndex | WantPages | WantPieces
