"""Drains a master's inbox at all times, and turns what it finds into checked messages."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.jobs import MARK, PART, PART_HEADER, to_master
from add_package.errors import Error, Malformed, RedisUnavailable
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import CHUNK_BYTES, Ref, allocate
from add_package.wire.signing import unseal

log = logging.getLogger(__name__)

# Parts whose record has not followed by then were sent by a worker that is gone.
_STALE_PARTS_SECONDS = 120
_MESSAGES_PER_READ = 256


class Message(NamedTuple):
    job_id: str
    body: dict[str, Any]
    payload: memoryview | None
    size: int


class _Arrival:
    """A large result on its way. Its parts come in order, and go straight to their place."""

    def __init__(self, ref: Ref) -> None:
        self._ref, self._payload = ref, allocate(ref.size)
        self._hasher, self._filled = hashlib.sha256(), 0
        self.touched = time.monotonic()

    def add(self, index: int, chunk: memoryview) -> None:
        if index * CHUNK_BYTES == self._filled <= self._ref.size - len(chunk):
            self._payload[self._filled : self._filled + len(chunk)] = chunk
            self._hasher.update(chunk)
            self._filled += len(chunk)
            self.touched = time.monotonic()

    def payload(self, ref: Ref) -> memoryview | None:
        return self._payload if ref == self._ref == (self._hasher.digest(), self._filled) else None


class Inbox:
    def __init__(
        self,
        address: Address,
        master: str,
        on_items: Callable[[list[Message | bytes]], None],
        on_failure: Callable[[str | None, Error], None],
    ) -> None:
        """The items are messages and audit marks. A failure names its job, if it is known."""
        self._connection = RedisConnection(address, timeout=15)
        self._context = to_master(master)
        self._key = self._connection.keys("inbox", master=master)
        self._on_items, self._on_failure = on_items, on_failure
        self._arrivals: dict[bytes, _Arrival] = {}
        # Why the latest read failed, or None if it did not.
        self.error: RedisUnavailable | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._drain, name="add_package inbox", daemon=True).start()

    def close(self) -> None:
        """The thread ends within a second."""
        self._closed.set()

    def _drain(self) -> None:
        while not self._closed.is_set():
            try:
                self._read()
                self.error = None
            except RedisUnavailable as error:
                self.error = error
                self._closed.wait(0.2)  # What was lost on the way, the next audit finds missing.
            except Exception as error:  # Out of memory, most likely. Nobody may wait for ever.
                self._arrivals.clear()
                self._on_failure(None, Error(f"The master could not receive a result: {error!r}."))
        self._connection.close()

    def _read(self) -> None:
        reads = [("BLPOP", self._key, 1), ("LPOP", self._key, _MESSAGES_PER_READ)]
        first, rest = self._connection.send(reads)
        items = []
        for raw in [*(first or ())[1:], *(rest or ())]:
            try:
                items.append(self._open(raw))
            except Malformed as error:
                log.warning("Dropped a message to the master: %s.", error)
        if found := [item for item in items if item]:
            self._on_items(found)

    def _open(self, raw: bytes) -> Message | bytes | None:
        if raw.startswith(MARK):
            oldest = time.monotonic() - _STALE_PARTS_SECONDS
            self._arrivals = {t: a for t, a in self._arrivals.items() if a.touched > oldest}
            return raw
        if raw.startswith(PART) and len(raw) > PART_HEADER.size:
            _, token, index = PART_HEADER.unpack_from(raw)
            if token in self._arrivals:  # Only a signed record makes the master set memory aside.
                self._arrivals[token].add(index, memoryview(raw)[PART_HEADER.size :])
            return None
        job_id, body = unseal(self._connection.address.key, self._context, raw)
        if "inline" in body:
            return Message(job_id, body, memoryview(bytearray(body["inline"])), len(raw))
        if "host_cache" in body:
            try:
                data = HostCache(Path(body["host_cache"])).take_result(job_id + body["token"])
            except OSError as error:
                raise Malformed(
                    f"a result's file is gone ({error}), so its job will run again"
                ) from None
            return Message(job_id, body, data, len(raw) + len(data))
        if "parts" not in body:
            return Message(job_id, body, None, len(raw))
        token, ref = body["token"].encode(), Ref(*body["parts"])
        if body["type"] == "coming":
            self._expect(job_id, token, ref)
            return None
        arrival = self._arrivals.pop(token, None)
        if not (arrival and (payload := arrival.payload(ref))):
            raise Malformed("parts of a result are missing or damaged, so its job will run again")
        return Message(job_id, body, payload, len(raw) + ref.size)

    def _expect(self, job_id: str, token: bytes, ref: Ref) -> None:
        try:
            self._arrivals[token] = _Arrival(ref)
        except MemoryError:
            text = f"The master has no memory for a result of {ref.size:,} bytes. Return less."
            self._on_failure(job_id, Error(text))
