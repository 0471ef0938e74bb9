"""Reads a master's inbox on a thread of its own, and checks what it finds there."""

import logging
import queue
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from add_package.broker.address import Address
from add_package.broker.blob_store import BlobStore
from add_package.broker.connection import RedisConnection
from add_package.broker.messages import (
    MARK,
    PART,
    PART_HEADER,
    Done,
    InFile,
    InParts,
    InStream,
    WorkerMessage,
    to_master,
)
from add_package.errors import Error, Malformed, RedisUnavailable
from add_package.storage import files
from add_package.wire.blob import Reassembly
from add_package.wire.signing import unseal

log = logging.getLogger(__name__)

# A result whose last part came this long ago was sent by a worker that is gone. That is twice
# the longest timeout of any connection.
_STALE_PARTS_SECONDS = 120
# Enough for two of a worker's largest batches of results in one round trip.
_MESSAGES_PER_READ = 256


class _Unwanted(Exception):
    """A payload is gone because its job has ended, as when a backup has overtaken it."""


class Received(NamedTuple):
    """A worker's message whose signature is right, with its whole payload."""

    job_id: str
    message: WorkerMessage
    payload: memoryview | None
    # The bytes of both.
    size: int


class ReceiveFailure(NamedTuple):
    """The master could not take in the result of this job, or of an unknown one."""

    job_id: str | None
    error: Error


# The bytes are an audit's mark.
InboxItem = Received | ReceiveFailure | bytes


class Inbox:
    """Puts what arrives on `events`, as lists of `InboxItem`, whatever the master is doing."""

    def __init__(
        self, address: Address, master: str, events: queue.SimpleQueue[Any], blobs: BlobStore
    ) -> None:
        self._blobs = blobs
        self._connection, self._events = RedisConnection(address, timeout=15), events
        self._context = to_master(master)
        self._key = self._connection.keys("inbox", master=master)
        # The large results that are on their way, by their claim's token.
        self._arriving: dict[bytes, Reassembly] = {}
        # Why the latest read failed, or None if it did not.
        self.error: RedisUnavailable | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._drain, name="add_package inbox", daemon=True).start()

    def close(self) -> None:
        """Has the thread end, which it does within a second."""
        self._closed.set()

    def _drain(self) -> None:
        while not self._closed.is_set():
            try:
                self._read()
                self.error = None
            except RedisUnavailable as error:
                self.error = error
                self._closed.wait(0.2)  # The next audit finds what was lost on the way.
            except Exception as error:  # Out of memory, most likely. Nobody may wait for ever.
                self._arriving.clear()
                failure = Error(f"The master could not receive a result: {error!r}.")
                self._events.put([ReceiveFailure(None, failure)])
        self._connection.close()

    def _read(self) -> None:
        reads = [("BLPOP", self._key, 1), ("LPOP", self._key, _MESSAGES_PER_READ)]
        first, rest = self._connection.send(reads)
        items = []
        for raw in [*(first or ())[1:], *(rest or ())]:
            try:
                if item := self._open(raw):
                    items.append(item)
            except _Unwanted:
                continue
            except Malformed as error:
                log.warning("Dropped a message to the master: %s.", error)
        if items:
            self._events.put(items)

    def _open(self, raw: bytes) -> InboxItem | None:
        """Returns what one element of the list holds. Parts are kept for their result."""
        if raw.startswith(MARK):
            oldest = time.monotonic() - _STALE_PARTS_SECONDS
            self._arriving = {t: r for t, r in self._arriving.items() if r.touched > oldest}
            return raw
        if raw.startswith(PART) and len(raw) > PART_HEADER.size:
            _, token, index = PART_HEADER.unpack_from(raw)
            if token in self._arriving:  # Only a signed record makes the master set memory aside.
                self._arriving[token].add(index, memoryview(raw)[PART_HEADER.size :])
            return None
        job_id, message = unseal(self._connection.address.key, self._context, raw, WorkerMessage)
        match message.event:
            case Done(payload=bytes(inline)):
                return Received(job_id, message, memoryview(bytearray(inline)), len(raw))
            case Done(payload=InParts() | InFile() | InStream() as where):
                payload = self._take_payload(job_id, message.token, where)
                return Received(job_id, message, payload, len(raw) + len(payload))
            case InParts(ref):
                try:
                    self._arriving[message.token.encode()] = Reassembly(ref)
                except MemoryError:
                    text = f"The master has no memory for a result of {ref.size:,} bytes."
                    return ReceiveFailure(job_id, Error(f"{text} Return less."))
                return None
        return Received(job_id, message, None, len(raw))

    def _take_payload(
        self, job_id: str, token: str, where: InParts | InFile | InStream
    ) -> memoryview:
        if isinstance(where, InStream):
            server = self._blobs.data_server
            if server and (payload := server.take(job_id, token)):
                return payload
            raise _Unwanted
        if isinstance(where, InFile):
            try:
                return files.take(Path(where.path))
            except OSError as error:
                raise Malformed(f"a result's file is gone ({error}), so its job reruns") from None
        parts = self._arriving.pop(token.encode(), None)
        if not (parts and parts.ref == where.ref and parts.is_whole):
            raise Malformed("parts of a result are missing or damaged, so its job reruns")
        return parts.data
