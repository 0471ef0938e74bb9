"""A worker's end of the queue: claim a job, fetch its blobs, and report how it went."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from add_package.broker.address import Address
from add_package.broker.jobs import (
    INLINE_BYTES,
    PART,
    PART_HEADER,
    REPLY_HEADER,
    to_master,
    to_worker,
)
from add_package.broker.keys import chunk_field
from add_package.broker.link import Command, Link, expiring
from add_package.errors import Error, Malformed
from add_package.wire.blob import CHUNK_BYTES, Blob, Ref
from add_package.wire.signing import new_id, seal, unseal

log = logging.getLogger(__name__)

_BELL_SECONDS = 2
# How many chunks' worth may be on the way to or from one worker. Redis buffers them.
_WINDOW = 4
# A result's parts pause while the master has this many messages to read.
_INBOX_LIMIT = 8


class ClaimLost(Error):
    """The job was cancelled or given to another worker, or its master is gone."""


@dataclass(frozen=True)
class Claim:
    master: str
    job_id: str
    token: str
    kind: str = ""
    body: dict[str, Any] = field(default_factory=dict)
    inline: dict[bytes, bytes] = field(default_factory=dict)


class WorkerQueue:
    """For one thread. Any method may raise `RedisUnavailable`, and can then be called again."""

    def __init__(self, address: Address, name: str, worker_id: str, timeout: float = 30) -> None:
        self._link = Link(address, timeout)
        self._name, self._id = name, worker_id
        self._turns = count()
        # Of a claim whose reply never came: it may hold a lease that we know nothing about.
        self._doubtful_token: str | None = None

    def claim(self, *, idle: bool) -> Claim | None:
        """`idle` is False when the job is only fetched ahead of time."""
        while True:
            if self._doubtful_token:
                self._link.run("release", self._doubtful_token)
            token = self._doubtful_token = new_id()
            claimed = self._link.run("claim", self._id, token, int(idle), next(self._turns))
            try:
                claim = claimed and self._open(claimed[0].decode(), token, claimed[2])
            except Malformed as error:
                log.warning("%s set a job record aside: %s.", self._name, error)
                self._link.run("release", token, claimed[2])
                continue
            self._doubtful_token = None
            return claim

    def _open(self, master: str, token: str, record: bytes) -> Claim:
        match unseal(self._link.address.key, to_worker(master), record):
            case job_id, {"kind": str(kind), "body": dict(body), "inline": dict(inline)}:
                return Claim(master, job_id, token, kind, body, inline)
        raise Malformed("it lacks the fields of a job")

    def wait_for_bell(self) -> None:
        self._link.call("BLPOP", self._link.keys("bell", worker=self._id), _BELL_SECONDS)

    def ring_own_bell(self) -> None:
        self._link.run("ring", self._id)

    def another_is_idle(self) -> bool:
        return any(since != b"0" for since in self._link.call("HVALS", self._link.keys("waiting")))

    def live_digests(self, master: str) -> set[bytes] | None:
        """What that master wants kept in caches, or None if it is gone."""
        data = self._link.call("GET", self._link.keys("live", master=master))
        return None if data is None else {data[at : at + 32] for at in range(0, len(data), 32)}

    def fetch(self, claim: Claim, refs: Iterable[Ref]) -> dict[Ref, bytearray]:
        """The blobs, checked against their digests: from the record, Redis, or the master."""
        blobs = {ref: bytearray(claim.inline.get(ref.digest) or ref.size) for ref in refs}
        outside = [ref for ref in blobs if ref.digest not in claim.inline]
        key = self._link.keys("blobs", master=claim.master)
        for batch in _batches(outside):
            chunks = self._link.call("HMGET", key, *(chunk_field(r.digest, i) for r, i in batch))
            for (ref, index), chunk in zip(batch, chunks, strict=True):
                _place(blobs[ref], index, chunk or b"")
        lacking = [ref for ref in outside if not ref.matches(blobs[ref])]
        for batch in _batches(lacking):
            self._ask_master(claim, batch, blobs)
        if not all(ref.matches(blobs[ref]) for ref in lacking):
            raise Malformed("a blob from the master does not match its digest")
        return blobs

    def _ask_master(
        self, claim: Claim, batch: list[tuple[Ref, int]], blobs: dict[Ref, bytearray]
    ) -> None:
        wanted = {REPLY_HEADER.pack(ref.digest, index): (ref, index) for ref, index in batch}
        replies = self._link.keys("reply", master=claim.master, token=claim.token)
        while wanted:
            chunks = [(ref.digest, index) for ref, index in wanted.values()]
            request = self._seal(claim, {"type": "want", "chunks": chunks})
            self._inbox_length(claim)
            self._link.send([("DEL", replies), *expiring(("RPUSH", self._inbox(claim), request))])
            while wanted and (popped := self._link.call("BLPOP", replies, _BELL_SECONDS)):
                if place := wanted.pop(popped[1][: REPLY_HEADER.size], None):
                    _place(blobs[place[0]], place[1], memoryview(popped[1])[REPLY_HEADER.size :])

    def succeed(self, claim: Claim, body: dict[str, Any], payload: Blob | None) -> None:
        """A large payload streams through the inbox, as fast as the master drains it."""
        message: dict[str, Any] = {"type": "done", "body": body}
        last_part: list[Command] = []
        if payload and payload.ref.size <= INLINE_BYTES:
            message["inline"] = payload.chunk(0)
        elif payload:
            message["parts"] = payload.ref
            for index in range(payload.ref.chunks):
                if last_part:
                    self._send_part(claim, last_part)
                part = payload.chunk(index, PART_HEADER.pack(PART, claim.token.encode(), index))
                last_part = expiring(("RPUSH", self._inbox(claim), part))
        self._commit(claim, message, last_part)

    def _send_part(self, claim: Claim, commands: list[Command]) -> None:
        check = self._link.script("wanted", claim.master, claim.job_id, claim.token)
        length = self._link.send([*commands, check])[-1]
        while not 0 <= length <= _INBOX_LIMIT:
            time.sleep(0.002)
            length = self._inbox_length(claim)

    def fail(self, claim: Claim, traceback: str) -> None:
        self._commit(claim, {"type": "failed", "traceback": traceback[-20_000:]})

    def report_crash(self, claim: Claim, cause: str) -> None:
        self._commit(claim, {"type": "crashed", "cause": cause})

    def give_back(self, claim: Claim) -> None:
        """Returns a job that was not started, for any worker to take."""
        self._commit(claim, {"type": "returned"})

    def close(self) -> None:
        self._link.close()

    def _commit(
        self, claim: Claim, message: dict[str, Any], before: Iterable[Command] = ()
    ) -> None:
        record = self._seal(claim, message)
        commit = self._link.script("commit", claim.master, claim.job_id, claim.token, record)
        self._link.send([*before, commit])

    def _seal(self, claim: Claim, message: dict[str, Any]) -> bytes:
        body = {**message, "token": claim.token, "worker": (self._name, self._id)}
        return seal(self._link.address.key, to_master(claim.master), claim.job_id, body)

    def _inbox(self, claim: Claim) -> str:
        return self._link.keys("inbox", master=claim.master)

    def _inbox_length(self, claim: Claim) -> int:
        length = self._link.run("wanted", claim.master, claim.job_id, claim.token)
        if length < 0:
            raise ClaimLost
        return length


def _batches(refs: list[Ref]) -> Iterable[list[tuple[Ref, int]]]:
    """The chunks of these blobs, in groups that fill the window."""
    batch: list[tuple[Ref, int]] = []
    size = 0
    for ref in refs:
        for index in range(ref.chunks):
            batch.append((ref, index))
            size += min(ref.size, CHUNK_BYTES)
            if size >= _WINDOW * CHUNK_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _place(blob: bytearray, index: int, chunk: bytes | memoryview) -> None:
    start = index * CHUNK_BYTES
    if len(chunk) == min(CHUNK_BYTES, len(blob) - start):
        memoryview(blob)[start : start + len(chunk)] = chunk
