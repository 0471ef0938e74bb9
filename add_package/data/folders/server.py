"""Answers a worker's questions about the folders of one job, on the master."""

import hashlib
import logging
import os
import time
import weakref
from collections.abc import Iterable, Iterator, Sized
from pathlib import Path

from add_package.broker.master_status import RunState, StatusCollector
from add_package.data.folders.listing import Listing, stamp_of
from add_package.data.folders.messages import (
    NO_FILE,
    PIECE_BYTES,
    Piece,
    Question,
    WantedPiece,
    WantIndex,
    WantPages,
    WantPieces,
)
from add_package.errors import Error
from add_package.reporting.progress import Progress
from add_package.wire.packing import pack, unpack

log = logging.getLogger(__name__)

# An answer is made on the queue's thread, which meanwhile sends no job. It ends after this long.
_ANSWER_SECONDS = 0.1


class _Transfer(Progress):
    """The bytes that workers have asked for. It goes on whenever a later job needs more files."""

    @property
    def state(self) -> RunState:
        return "finished" if self.done == self.total else super().state


class FileServer:
    """Reads the files of some listings for whoever asks, and shows the progress of that."""

    def __init__(self, listings: Iterable[Listing], status: StatusCollector | None = None) -> None:
        self._listings = {listing.folder.listing: listing for listing in listings}
        self._status, self.bytes_sent = status, 0
        # By worker, the bytes that it is still going to ask for.
        self._left: dict[str, int] = {}
        self._transfer: _Transfer | None = None
        self._changed: set[str] = set()

    def answer(self, worker: str, data: bytes) -> bytes:
        """Returns the answer to a packed `Question`, or raises an `Error` that refuses it."""
        question = unpack(data, Question)
        if not (listing := self._listings.get(question.listing)):
            raise Error("that folder is not shared with this job")
        match question:
            case WantIndex():
                return pack(listing.page_digests)
            case WantPages(_, numbers):
                return pack(list(_some(listing.pages[_checked(n, listing.pages)] for n in numbers)))
        return pack(self._pieces(worker, listing, question))

    def close(self) -> None:
        """Ends the transfer, whether or not workers still lack files."""
        if transfer := self._transfer:
            self._transfer = None
            transfer.end("cancelled")

    def _pieces(self, worker: str, listing: Listing, question: WantPieces) -> list[Piece]:
        pieces, sent, deadline = list[Piece](), 0, time.monotonic() + _ANSWER_SECONDS
        self._left[worker] = question.bytes_left
        for wanted in question.pieces:
            pieces.append(piece := self._read(listing, wanted))
            sent += len(piece.data) if isinstance(piece.data, bytes) else 0
            self._left[worker] -= max(min(piece.size - wanted.offset, PIECE_BYTES), 0)
            if sent >= PIECE_BYTES or time.monotonic() > deadline:
                break
        self.bytes_sent += sent
        self._show_progress(worker, sent)
        return pieces

    def _show_progress(self, worker: str, sent: int) -> None:
        left = sum(max(count, 0) for count in self._left.values())
        if not (self._transfer or sent):  # A host that has equal files is sent nothing.
            return
        if not (transfer := self._transfer):
            names = ", ".join(Path(listing.root).name for listing in self._listings.values())
            transfer = self._transfer = _Transfer(self._status, f"Sending {names}", None, "B")
            weakref.finalize(self, transfer.end, "cancelled")  # The server of tasks is not closed.
        transfer.add(sent, worker)
        transfer.total = transfer.done + left
        transfer.show()
        if not left:
            transfer.close_bar()

    def _read(self, listing: Listing, wanted: WantedPiece) -> Piece:
        entry = listing.entries[_checked(wanted.file, listing.entries)]
        path = listing.path_of(entry)
        # It may have been replaced by a link since it was listed.
        if wanted.offset < 0 or not listing.is_shared(os.path.realpath(path)):
            raise Error(f"{path} leads out of the shared folders")
        try:
            if not Path(path).is_file():  # Opening a pipe would wait for ever.
                return Piece(NO_FILE, 0, b"")
            with Path(path).open("rb") as file:
                before = os.fstat(file.fileno())
                file.seek(wanted.offset)
                data = file.read(PIECE_BYTES)
                status = os.fstat(file.fileno())
        except OSError as error:
            raise Error(f"{path} cannot be read ({error.strerror})") from None
        if (status.st_size, stamp_of(status)) != entry[1:] and path not in self._changed:
            self._changed.add(path)
            log.warning("share: %s changed while it travelled. Hosts get it as it is now.", path)
        if (before.st_size, stamp_of(before)) != (status.st_size, stamp_of(status)):
            return Piece(status.st_size, 0, b"")  # No file has that stamp, so it starts again.
        if wanted.candidates and (digest := hashlib.sha256(data).digest()) in wanted.candidates:
            return Piece(status.st_size, stamp_of(status), wanted.candidates.index(digest))
        return Piece(status.st_size, stamp_of(status), data)


def _checked(number: int, items: Sized) -> int:
    if not 0 <= number < len(items):
        raise Error("there is no such file in the shared folders")
    return number


def _some(pages: Iterable[bytes]) -> Iterator[bytes]:
    """Yields as many pages as fill one answer."""
    size = 0
    for page in pages:
        yield page
        if (size := size + len(page)) >= PIECE_BYTES:
            return
