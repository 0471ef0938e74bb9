"""Drains a master's inbox at all times, and turns what it finds into checked messages."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from add_package.broker.address import Address
from add_package.broker.jobs import MARK, PART, PART_HEADER, to_master
from add_package.broker.link import Link
from add_package.errors import Error, Malformed, RedisUnavailable
from add_package.wire.blob import Ref
from add_package.wire.signing import unseal

log = logging.getLogger(__name__)

# Parts whose record has not followed by then were sent by a worker that is gone.
_STALE_PARTS_SECONDS = 120


@dataclass(frozen=True)
class Message:
    job_id: str
    body: dict[str, Any]
    payload: bytearray | None
    size: int


@dataclass
class _Parts:
    chunks: dict[int, memoryview] = field(default_factory=dict)
    touched: float = 0.0


class Inbox:
    def __init__(
        self,
        address: Address,
        master: str,
        on_message: Callable[[Message], None],
        on_mark: Callable[[bytes], None],
        on_failure: Callable[[Error], None],
    ) -> None:
        self._link = Link(address, timeout=15)
        self._master = master
        self._on_message, self._on_mark, self._on_failure = on_message, on_mark, on_failure
        self._parts: dict[bytes, _Parts] = {}
        self._closed = threading.Event()
        threading.Thread(target=self._drain, name="add_package inbox", daemon=True).start()

    def close(self) -> None:
        """The thread ends within a second."""
        self._closed.set()

    def _drain(self) -> None:
        key = self._link.keys("inbox", master=self._master)
        while not self._closed.is_set():
            try:
                popped = self._link.call("BLPOP", key, 1)
                if popped:
                    self._receive(popped[1])
            except RedisUnavailable:
                self._closed.wait(0.2)  # What was lost on the way, the next audit finds missing.
            except Malformed as error:
                log.warning("Dropped a message to the master: %s.", error)
            except Exception as error:  # Out of memory, most likely. Nobody may wait for ever.
                self._parts.clear()
                self._on_failure(Error(f"The master could not receive a result: {error!r}."))
        self._link.close()

    def _receive(self, item: bytes) -> None:
        if item.startswith(MARK):
            self._forget_stale_parts()
            self._on_mark(item)
        elif item.startswith(PART) and len(item) > PART_HEADER.size:
            _, token, index = PART_HEADER.unpack_from(item)
            parts = self._parts.setdefault(token, _Parts())
            parts.chunks[index] = memoryview(item)[PART_HEADER.size :]
            parts.touched = time.monotonic()
        else:
            job_id, body = unseal(self._link.address.key, to_master(self._master), item)
            payload, size = None, len(item)
            if "inline" in body:
                payload = bytearray(body["inline"])
            elif "parts" in body:
                payload = self._assemble(body["token"].encode(), Ref(*body["parts"]))
                size += len(payload)
            self._on_message(Message(job_id, body, payload, size))

    def _assemble(self, token: bytes, ref: Ref) -> bytearray:
        chunks = self._parts.pop(token, _Parts()).chunks
        payload = bytearray().join(chunks.get(index, b"") for index in range(ref.chunks))
        if not ref.matches(payload):
            raise Malformed("parts of a result are missing or damaged, so its job will run again")
        return payload

    def _forget_stale_parts(self) -> None:
        oldest = time.monotonic() - _STALE_PARTS_SECONDS
        self._parts = {
            token: parts for token, parts in self._parts.items() if parts.touched > oldest
        }
