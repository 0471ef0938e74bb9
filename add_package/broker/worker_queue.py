"""A worker's end of the queue: claim a job, fetch its blobs, and report how it went."""

import hashlib
import logging
import time
from collections.abc import Iterable, Sequence
from itertools import count, groupby
from typing import Any, NamedTuple

from add_package.broker.connection import Command, RedisConnection, expiring
from add_package.broker.jobs import (
    INLINE_BYTES,
    PART,
    PART_HEADER,
    REPLY_HEADER,
    to_master,
    to_worker,
)
from add_package.broker.keys import chunk_field
from add_package.errors import Error, Malformed
from add_package.storage import files
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import CHUNK_BYTES, Blob, Ref, allocate
from add_package.wire.signing import new_id, seal, unseal

log = logging.getLogger(__name__)

_BELL_SECONDS = 2
# How many chunks' worth may be on the way to or from one worker. Redis buffers them.
_WINDOW = 4
# A result's parts pause while the master has this many messages to read.
_INBOX_LIMIT = 8


class ClaimLost(Error):
    """The job was cancelled or given to another worker, or its master is gone."""


class Claim(NamedTuple):
    master: str
    job_id: str
    token: str
    kind: str = ""
    body: dict[str, Any] = {}  # noqa: RUF012
    inline: dict[bytes, bytes] = {}  # noqa: RUF012

    @property
    def family(self) -> str:
        return self.job_id[:4]

    @property
    def is_task(self) -> bool:
        return self.kind == "task"

    @property
    def time_limit(self) -> float:
        return self.body["time_limit"]


class ClaimRequest(NamedTuple):
    """What a worker asks for."""

    # False when it only fetches ahead of time.
    idle: bool
    # The masters that have lately had more than their share, the one with the most last.
    debtors: Sequence[str]
    # The families that it takes ahead of time, each with how many jobs make a batch.
    batches: dict[str, int]


class WorkerQueue:
    """For one thread. Any method may raise `RedisUnavailable`, and can then be called again."""

    def __init__(
        self,
        connection: RedisConnection,
        name: str,
        worker_id: str,
        lanes: Sequence[str] = (),
        host_cache: HostCache | None = None,
    ) -> None:
        self._connection, self._host_cache = connection, host_cache
        self._name, self._id, self._lanes = name, worker_id, " ".join(lanes)
        self._turns = count()
        # Of a claim whose reply never came: it may hold leases that we know nothing about.
        self._doubtful_token: str | None = None
        self._last_inbox_length = 0

    def check_commands(self) -> None:
        self._connection.check_commands()

    def claim(self, wishes: ClaimRequest) -> tuple[list[Claim], bool]:
        """Some jobs of one master, and whether more like them wait."""
        batches = " ".join(f"{family}={size}" for family, size in wishes.batches.items())
        while True:
            if self._doubtful_token:
                self._connection.run("release", self._id, self._doubtful_token, "")
            token = self._doubtful_token = new_id()
            wanted = int(wishes.idle), next(self._turns), self._lanes, " ".join(wishes.debtors)
            claimed = self._connection.run("claim", self._id, token, *wanted, batches)
            master, left, records = claimed or (b"", 0, [])
            claims = [claim for r in records if (claim := self._open(master, token, r))]
            self._doubtful_token = None
            if claims or not records:
                return claims, left > 0

    def _open(self, master: bytes, token: str, record: bytes) -> Claim | None:
        owner = master.decode(errors="replace")
        try:
            match unseal(self._connection.address.key, to_worker(owner), record):
                case job_id, {"kind": str(kind), "body": dict(body), "inline": dict(inline)}:
                    return Claim(owner, job_id, token, kind, body, inline)
            raise Malformed("it lacks the fields of a job")
        except Malformed as error:
            log.warning("%s set a job record aside: %s.", self._name, error)
            self._connection.run("reject", master, record[3:19], token, record[:1024])
            return None

    def wait_for_bell(self) -> None:
        self._connection.call(
            "BLPOP", self._connection.keys("bell", worker=self._id), _BELL_SECONDS
        )

    def ring_own_bell(self) -> None:
        self._connection.run("ring", self._id)

    def live_digests(self, master: str) -> set[bytes] | None:
        """What that master wants kept in caches, or None if it is gone."""
        data = self._connection.call("GET", self._connection.keys("live", master=master))
        return None if data is None else {data[at : at + 32] for at in range(0, len(data), 32)}

    def fetch(self, claim: Claim, refs: Iterable[Ref]) -> dict[Ref, memoryview]:
        """The blobs, checked against their digests: from the record, Redis, or the master."""
        blobs, outside = {}, {}
        for ref in refs:
            if ref.digest in claim.inline:
                blobs[ref] = memoryview(bytearray(claim.inline[ref.digest]))
            else:
                outside[ref] = allocate(ref.size)
        if outside:
            self.fetch_into(claim, outside)
        return blobs | outside

    def fetch_into(self, claim: Claim, blobs: dict[Ref, memoryview]) -> None:
        key = self._connection.keys("blobs", master=claim.master)
        hashers = {ref: hashlib.sha256() for ref in blobs}
        for batch in _batches(list(blobs)):
            chunks = self._connection.call(
                "HMGET", key, *(chunk_field(r.digest, i) for r, i in batch)
            )
            for (ref, index), chunk in zip(batch, chunks, strict=True):
                if chunk and _place(blobs[ref], index, chunk):
                    hashers[ref].update(chunk)
        lacking = [ref for ref in blobs if hashers[ref].digest() != ref.digest]
        for batch in _batches(lacking):
            self._ask_master(claim, batch, blobs)
        if not all(ref.matches(blobs[ref]) for ref in lacking):
            raise Malformed("a blob from the master does not match its digest")

    def _ask_master(
        self, claim: Claim, batch: list[tuple[Ref, int]], blobs: dict[Ref, memoryview]
    ) -> None:
        wanted = {REPLY_HEADER.pack(ref.digest, index): (ref, index) for ref, index in batch}
        replies = self._connection.keys("reply", master=claim.master, token=claim.token)
        while wanted:
            chunks = [(ref.digest, index) for ref, index in wanted.values()]
            request = self._seal(claim, {"type": "want", "chunks": chunks})
            self._inbox_length(claim)
            self._connection.send(
                [("DEL", replies), *expiring(("RPUSH", self._inbox(claim), request))]
            )
            while wanted and (popped := self._connection.call("BLPOP", replies, _BELL_SECONDS)):
                if place := wanted.pop(popped[1][: REPLY_HEADER.size], None):
                    _place(blobs[place[0]], place[1], memoryview(popped[1])[REPLY_HEADER.size :])

    def stream(self, claim: Claim, payload: Blob) -> dict[str, Any]:
        """The fields that name `payload` in a message. Unless it is small, it is sent ahead
        through the inbox, as fast as the master drains that."""
        if payload.size <= INLINE_BYTES:
            return {"inline": payload.chunk(0)}
        host_cache = self._host_cache if payload.size >= files.MIN_BYTES else None
        is_shared = host_cache and claim.body.get("host_cache") == str(host_cache.folder)
        if host_cache and is_shared and host_cache.put_result(claim.job_id + claim.token, payload):
            return {"host_cache": claim.body["host_cache"]}
        check = self._connection.script("wanted", claim.master, claim.job_id, claim.token)
        items = [self._seal(claim, {"type": "coming", "parts": payload.ref})]
        for index in range(payload.ref.chunks):
            self._wait_for_room(claim)
            items.append(payload.chunk(index, PART_HEADER.pack(PART, claim.token.encode(), index)))
            push = expiring(("RPUSH", self._inbox(claim), *items))
            self._last_inbox_length, items = self._connection.send([*push, check])[-1], []
        return {"parts": payload.ref}

    def _wait_for_room(self, claim: Claim) -> None:
        pause = 0.0
        while not 0 <= self._last_inbox_length <= _INBOX_LIMIT:
            time.sleep(pause)
            pause = min(2 * pause + 0.001, 0.1)
            self._last_inbox_length = self._inbox_length(claim)

    def commit(self, outcomes: Sequence[tuple[Claim, dict[str, Any]]]) -> None:
        """Each is a message whose "type" is one of those that `MasterQueue` heeds."""
        commands: list[Command] = []
        for master, group in groupby(outcomes, lambda outcome: outcome[0].master):
            fields = (
                x for c, message in group for x in (c.job_id, c.token, self._seal(c, message))
            )
            commands.append(self._connection.script("commit", master, *fields))
        if commands:
            self._last_inbox_length = self._connection.send(commands)[-1]

    def report_crash(self, claim: Claim, cause: str, *, is_overrun: bool) -> None:
        self.commit([(claim, {"type": "overran" if is_overrun else "crashed", "cause": cause})])

    def is_wanted(self, claim: Claim) -> bool:
        return self._connection.run("wanted", claim.master, claim.job_id, claim.token) >= 0

    def release_all_but(self, claim: Claim) -> None:
        self._connection.run("release", self._id, "", claim.job_id)

    def _seal(self, claim: Claim, message: dict[str, Any]) -> bytes:
        body = {**message, "token": claim.token, "worker": (self._name, self._id)}
        return seal(self._connection.address.key, to_master(claim.master), claim.job_id, body)

    def _inbox(self, claim: Claim) -> str:
        return self._connection.keys("inbox", master=claim.master)

    def _inbox_length(self, claim: Claim) -> int:
        length = self._connection.run("wanted", claim.master, claim.job_id, claim.token)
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


def _place(blob: memoryview, index: int, chunk: bytes | memoryview) -> bool:
    start = index * CHUNK_BYTES
    if fits := len(chunk) == min(CHUNK_BYTES, len(blob) - start):
        blob[start : start + len(chunk)] = chunk
    return fits
