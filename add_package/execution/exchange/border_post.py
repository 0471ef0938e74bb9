"""Logs, sends and receives the borders of a worker's bands, while the worker computes.

What one band sends to another is a stream of bytes, which the sender keeps (sender-based message
logging). A neighbour that starts again gets the whole stream again, and Redis holds only what is on
its way.
"""

import logging
import struct
import tempfile
import threading
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

from add_package.broker.border_queue import BorderChunk, BorderQueue
from add_package.errors import RedisUnavailable
from add_package.execution.exchange.messages import Attempt
from add_package.storage.memory_cache import MemoryCache
from add_package.wire.blob import CHUNK_BYTES, Blob
from add_package.worker.handler import LiveDigests

log = logging.getLogger(__name__)

# Each message of a stream begins with its size.
_SIZE = struct.Struct("<Q")
# Sending to a worker pauses while its list has this many chunks, which bounds Redis's memory.
_LIST_LIMIT = 8
# The pause before the next try, when a list is full and when Redis does not answer.
_FULL_SECONDS, _RETRY_SECONDS = 0.01, 0.2


class Inbox:
    """What has arrived for one attempt of a band."""

    def __init__(self) -> None:
        # Whole messages, each with the band that sent it.
        self.messages: deque[tuple[int, memoryview]] = deque()
        # The attempts whose streams have a gap.
        self.broken: set[str] = set()
        self._lengths: dict[str, int] = defaultdict(int)
        self._partial: dict[str, bytearray] = defaultdict(bytearray)

    def add(self, chunk: BorderChunk) -> None:
        """Appends what is new of a chunk. A sender that is in doubt sends one twice."""
        known = self._lengths[chunk.sender] - chunk.offset
        if known < 0:
            self.broken.add(chunk.sender)
            return
        partial, new = self._partial[chunk.sender], memoryview(chunk.data)[known:]
        partial += new
        self._lengths[chunk.sender] += len(new)
        while len(partial) >= _SIZE.size:
            if len(partial) < (end := _SIZE.size + _SIZE.unpack_from(partial)[0]):
                break
            self.messages.append((chunk.band, memoryview(partial[_SIZE.size : end])))
            del partial[:end]


class Stream:
    """All that one attempt of a band has sent to another band. A long one moves to the disk."""

    def __init__(self, heading: BorderChunk, memory: int) -> None:
        """`heading` says who sends, and `memory` how many bytes may stay in memory."""
        self._heading, self._lock = heading, threading.Lock()
        self._log = tempfile.SpooledTemporaryFile(max(memory, 1))  # noqa: SIM115
        weakref.finalize(self, self._log.close)
        self._receiver = Attempt("", "")
        self._length = self._sent = 0
        self._needs_mark = False

    def append(self, message: Blob) -> None:
        with self._lock:
            self._log.seek(self._length)
            for buffer in [memoryview(_SIZE.pack(message.size)), *message.buffers]:
                self._length += self._log.write(buffer)

    def address(self, receiver: Attempt) -> int:
        """Names the receiver, and has the stream's end marked, so that it notices a lost chunk.

        A new receiver gets everything again. Returns how many bytes that is.
        """
        with self._lock:
            again = self._length if receiver != self._receiver else 0
            self._sent = 0 if again else self._sent
            self._receiver, self._needs_mark = receiver, self._length > 0
            return again

    def next_chunk(self) -> tuple[str, BorderChunk] | None:
        """Returns the next chunk with its worker, until `note_sent` says that it has gone."""
        with self._lock:
            if self._sent == self._length and not self._needs_mark:
                return None
            self._log.seek(self._sent)
            heading, data = self._heading, self._log.read(CHUNK_BYTES)
            names = self._receiver.name, heading.sender, heading.band
            chunk = BorderChunk(heading.master, heading.run, *names, self._sent, data)
            return self._receiver.worker, chunk

    def note_sent(self, chunk: BorderChunk) -> None:
        with self._lock:
            if chunk.receiver == self._receiver.name:
                self._sent, self._needs_mark = chunk.offset + len(chunk.data), False


class BorderPost:
    """One worker's end of all streams. Its two threads start with the first band."""

    def __init__(self, queue: BorderQueue) -> None:
        self._queue = queue
        # Set whenever something has arrived.
        self.news = threading.Event()
        self._inboxes, self._lock = MemoryCache(0, outlives_masters=False), threading.Lock()
        # A stream ends with its band.
        self._streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._has_work = threading.Event()
        self._full: set[str] = set()
        self._threads: list[threading.Thread] = []

    def inbox(self, master: str, run: bytes, attempt: str) -> Inbox:
        """Returns an attempt's inbox. Borders may arrive before the attempt's first job does."""
        with self._lock:
            self._threads = self._threads or self._start_threads()
            if not (inbox := self._inboxes.get((run, attempt), master)):
                self._inboxes.put((run, attempt), master, inbox := Inbox(), 0)
            return inbox

    def add(self, stream: Stream) -> None:
        with self._lock:
            self._streams.add(stream)

    def flush(self) -> None:
        """Has what is new in any stream sent, without waiting for that."""
        self._has_work.set()

    def sweep(self, live_digests: LiveDigests) -> None:
        self._inboxes.sweep(live_digests)

    def _start_threads(self) -> list[threading.Thread]:
        works = self._send_some, self._receive_some
        threads = [threading.Thread(target=_repeat, args=[work], daemon=True) for work in works]
        for thread in threads:
            thread.start()
        return threads

    def _send_some(self) -> None:
        self._has_work.wait()
        self._has_work.clear()
        with self._lock:
            streams = list(self._streams)
        due = {stream: found for stream in streams if (found := stream.next_chunk())}
        if not due:
            return
        self._has_work.set()
        waited_for = self._full & {worker for worker, _ in due.values()}
        self._full = {worker for worker in waited_for if self._queue.length(worker) >= _LIST_LIMIT}
        due = {stream: found for stream, found in due.items() if found[0] not in self._full}
        if not due:
            time.sleep(_FULL_SECONDS)
            return
        lengths = self._queue.push(list(due.values()))
        for (stream, (worker, chunk)), length in zip(due.items(), lengths, strict=True):
            stream.note_sent(chunk)
            if length >= _LIST_LIMIT:
                self._full.add(worker)

    def _receive_some(self) -> None:
        for chunk in self._queue.pop():
            self.inbox(chunk.master, chunk.run, chunk.receiver).add(chunk)
            self.news.set()


def _repeat(work: Callable[[], None]) -> None:
    """Repeats the work for ever. Whatever a failure has lost shows as a gap in a stream."""
    while True:
        try:
            work()
        except Exception as error:
            level = logging.DEBUG if isinstance(error, RedisUnavailable) else logging.WARNING
            log.log(level, "Passing on borders failed: %r. Trying again.", error)
            time.sleep(_RETRY_SECONDS)
