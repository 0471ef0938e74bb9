"""Carries the borders of tiles from worker to worker, through a Redis list for each receiver.

Redis only passes them on. The sender keeps a log, so nothing here has to be reliable: a chunk says
where it belongs, and its receiver notices a gap.
"""

import logging
from collections.abc import Sequence

from add_package.broker.address import Address
from add_package.broker.connection import Command, RedisConnection, expiring
from add_package.errors import Malformed
from add_package.wire.packing import Message
from add_package.wire.signing import seal, unseal

log = logging.getLogger(__name__)

# A read blocks for this long, which must be well within the connection's timeout.
_BLOCK_SECONDS, _TIMEOUT_SECONDS = 2, 30
# More than a receiver's list holds before its senders pause.
_CHUNKS_PER_READ = 64


class BorderChunk(Message, frozen=True):
    """Some bytes of the stream from one band to another. Without any, it marks the stream's end."""

    # The run, which its master keeps alive.
    master: str
    run: bytes
    # The attempts of the two bands, and the sender's number.
    receiver: str
    sender: str
    band: int
    offset: int
    data: bytes


class BorderQueue:
    """One thread may push while another pops. Both may raise `RedisUnavailable`."""

    def __init__(self, address: Address, worker_id: str) -> None:
        self._key, self._id = address.key, worker_id
        self._outward = RedisConnection(address, _TIMEOUT_SECONDS)
        self._inward = RedisConnection(address, _TIMEOUT_SECONDS)

    def push(self, chunks: Sequence[tuple[str, BorderChunk]]) -> list[int]:
        """Sends each chunk to its worker, in one round trip. Returns their lists' new lengths."""
        commands: list[Command] = []
        for worker, chunk in chunks:
            record = seal(self._key, _context(worker), chunk.receiver, chunk)
            commands += expiring(("RPUSH", self._list(worker), record))
        return [reply[0] for reply in self._outward.send(commands) if isinstance(reply, list)]

    def length(self, worker: str) -> int:
        """Returns how many chunks a worker has yet to take. It is for the pushing thread."""
        return self._outward.call("LLEN", self._list(worker))

    def pop(self) -> list[BorderChunk]:
        """Returns this worker's next chunks, or none if a moment passes without any."""
        key, chunks = self._list(self._id), []
        reads = [("BLPOP", key, _BLOCK_SECONDS), ("LPOP", key, _CHUNKS_PER_READ)]
        first, rest = self._inward.send(reads)
        for record in [*(first or ())[1:], *(rest or ())]:
            try:
                chunks.append(unseal(self._key, _context(self._id), record, BorderChunk)[1])
            except Malformed as error:
                log.warning("Dropped a border: %s.", error)
        return chunks

    def _list(self, worker: str) -> str:
        return self._outward.keys("borders", worker=worker)


def _context(worker: str) -> str:
    return f"border:{worker}"
