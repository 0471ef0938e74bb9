"""A worker's end of the queue: it claims jobs, fetches their blobs, and commits their outcomes."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, groupby
from typing import NamedTuple

from msgspec import Raw

from add_package.broker.connection import Command, RedisConnection, expiring
from add_package.broker.data_plane.client import DataClient
from add_package.broker.data_plane.messages import FollowUp, Get
from add_package.broker.data_plane.stream import SecureStream
from add_package.broker.keys import chunk_field
from add_package.broker.messages import (
    INLINE_BYTES,
    PART,
    PART_HEADER,
    REPLY_HEADER,
    Answer,
    Ask,
    Crashed,
    InParts,
    JobRecord,
    Outcome,
    WantChunks,
    WorkerMessage,
    to_asker,
    to_master,
    to_worker,
)
from add_package.broker.submission import TILE_FAMILY
from add_package.errors import Error, Malformed
from add_package.wire.blob import CHUNK_BYTES, Blob, Reassembly, Ref, batched_by_size
from add_package.wire.packing import unpack
from add_package.wire.signing import check_chunk, new_id, seal, unseal

log = logging.getLogger(__name__)

# A worker that is not woken looks again after this long, so a lost wake-up costs no more.
_BLOCK_SECONDS = 2
# A master sends chunks together, so the others follow the first this soon.
_FOLLOWING_SECONDS = 0.01
# How many chunks a worker asks for at once. Redis buffers them, so more would cost its memory, and
# fewer would leave the link idle during each round trip.
_WINDOW = 4
# A result's parts pause while the master has this many messages to read, for the same reason.
_INBOX_LIMIT = 8


class ClaimLost(Error):
    """The job was cancelled or given to another worker, or its master is gone."""


class Refused(Error):
    """The master does not answer a question. The message says why."""


class Claim(NamedTuple):
    """A job that a worker holds. Its outcome counts only while the lease has this token."""

    master: str
    job_id: str
    token: str
    record: JobRecord = JobRecord(Raw())
    # A follow-up has no lease, and is answered on the connection that has brought it.
    stream: SecureStream | None = None

    @property
    def family(self) -> str:
        return self.job_id[: len(TILE_FAMILY)]

    @property
    def is_task(self) -> bool:
        """Whether it runs the user's function, which may do anything for any time."""
        return not self.job_id.startswith(TILE_FAMILY)

    @property
    def time_limit(self) -> float:
        return self.record.time_limit


class ClaimRequest(NamedTuple):
    """What a worker asks for. `worker/prefetch.py` decides that."""

    # False when it is still computing, and only fetches ahead.
    idle: bool
    # The masters that have lately had more than their share of it, the one with the most last.
    overserved: Sequence[str]
    # The families that it takes ahead of time, each with how many jobs make a batch.
    batches: dict[str, int]


class WorkerQueue:
    """Claims and commits jobs for one thread of a worker.

    Any method may raise `RedisUnavailable`, and can then be called again.
    """

    def __init__(
        self,
        connection: RedisConnection,
        name: str,
        worker_id: str,
        lanes: Sequence[str] = (),
        data_plane: DataClient | None = None,
    ) -> None:
        self.connection, self._data_plane = connection, data_plane
        self._name, self._id, self._lanes = name, worker_id, " ".join(lanes)
        self._turns = count()
        # The token of a claim whose reply never came. It may hold leases that we know nothing of.
        self._doubtful_token: str | None = None
        self._last_inbox_length = 0
        # The inputs of the latest batch, which come in its order, and the jobs that have yet to.
        self._coming: Iterator[tuple[str, dict[Ref, memoryview]]] = iter(())
        self._expected: set[str] = set()

    def claim(self, request: ClaimRequest) -> tuple[list[Claim], bool]:
        """Leases some jobs of one master. Returns them, and whether more like them wait."""
        batches = " ".join(f"{family}={size}" for family, size in request.batches.items())
        while True:
            if self._doubtful_token:
                self.connection.run("release", self._id, self._doubtful_token, "")
            token = self._doubtful_token = new_id()
            wanted = int(request.idle), next(self._turns), self._lanes, " ".join(request.overserved)
            claimed = self.connection.run("claim", self._id, token, *wanted, batches)
            master, left, records = claimed or (b"", 0, [])
            claims = [claim for r in records if (claim := self._open(master, token, r))]
            self._doubtful_token = None
            if claims or not records:
                self._ask_ahead(claims)
                return claims, left > 0

    def _ask_ahead(self, claims: list[Claim]) -> None:
        """Has the inputs of a batch come in one round trip, and not in one for each job."""
        requests = [Get(c.job_id, c.record.outside) for c in claims if c.record.outside]
        self._coming, self._expected = iter(()), set()
        if len(requests) > 1 and self._data_plane and (endpoint := claims[0].record.data_plane):
            self._coming = self._data_plane.get_each(endpoint, requests)
            self._expected = {request.job_id for request in requests}

    def _arrived(self, claim: Claim) -> dict[Ref, memoryview]:
        """Returns the inputs that `_ask_ahead` has asked for, if it has and they come."""
        if claim.stream or claim.job_id not in self._expected:
            return {}
        found = next((blobs for job_id, blobs in self._coming if job_id == claim.job_id), {})
        self._expected.discard(claim.job_id)
        if not self._expected:
            next(self._coming, None)  # That frees its connection for the next batch.
        return found

    def _open(self, master: bytes, token: str, raw: bytes) -> Claim | None:
        """Checks a claimed record. One that is forged or damaged is set aside."""
        owner = master.decode(errors="replace")
        try:
            job_id, record = unseal(self.connection.address.key, to_worker(owner), raw, JobRecord)
        except Malformed as error:
            log.warning("%s set a job record aside: %s.", self._name, error)
            self.connection.run("reject", master, raw[3:19], token, raw[:1024])
            return None
        return Claim(owner, job_id, token, record)

    def wait_for_work(self) -> None:
        """Blocks until a master has pushed a job, or until `wake` is called."""
        self.connection.call("BLPOP", self.connection.keys("bell", worker=self._id), _BLOCK_SECONDS)

    def wake(self) -> None:
        """Ends the `wait_for_work` of this worker's other thread."""
        self.connection.run("wake", self._id)

    def follow(self, claim: Claim, take: Callable[[Claim], None]) -> None:
        """Has another thread pass any follow-ups of this claim's master to `take`."""
        master, endpoint = claim.master, claim.record.data_plane

        def as_claim(sent: FollowUp, stream: SecureStream) -> None:
            take(Claim(master, sent.job_id, new_id(), unpack(sent.record, JobRecord), stream))

        if self._data_plane and endpoint and claim.record.has_follow_ups:
            self._data_plane.follow(endpoint, as_claim)

    def live_digests(self, master: str) -> set[bytes] | None:
        """Returns the digests that a master wants kept in caches, or None if it is gone."""
        if self._data_plane:
            self._data_plane.sweep()
        data = self.connection.call("GET", self.connection.keys("live", master=master))
        return None if data is None else {data[at : at + 32] for at in range(0, len(data), 32)}

    def fetch(self, claim: Claim, refs: Iterable[Ref]) -> dict[Ref, memoryview]:
        """Returns blobs that are the master's: from the record, the data plane or Redis."""
        blobs, outside = {}, []
        for ref in refs:
            if ref.digest in claim.record.inline:
                blobs[ref] = memoryview(bytearray(claim.record.inline[ref.digest]))
            else:
                outside.append(ref)
        if not outside:
            return blobs
        if not set(outside).isdisjoint(claim.record.outside):
            arrived = self._arrived(claim)
            blobs |= {ref: arrived[ref] for ref in outside if ref in arrived}
            outside = [ref for ref in outside if ref not in blobs]
        if outside and self._data_plane and claim.record.data_plane:
            blobs |= self._data_plane.get(claim.record.data_plane, claim.job_id, outside)
        if lacking := {ref: Reassembly(ref) for ref in outside if ref not in blobs}:
            if claim.stream:
                raise ClaimLost
            blobs |= self._download(claim, lacking)
        return blobs

    def _download(self, claim: Claim, blobs: dict[Ref, Reassembly]) -> dict[Ref, memoryview]:
        key = self.connection.keys("blobs", master=claim.master)

        def add(ref: Ref, index: int, chunk: bytes | memoryview) -> None:
            blobs[ref].add(index, check_chunk(self.connection.address.key, ref, index, chunk))

        for window in _windows(blobs):
            fields = (chunk_field(ref.digest, index) for ref, index in window)
            chunks = self.connection.call("HMGET", key, *fields)
            for (ref, index), chunk in zip(window, chunks, strict=True):
                add(ref, index, chunk or b"")
        lacking = {ref: blob for ref, blob in blobs.items() if not blob.is_whole}
        for blob in lacking.values():
            blob.restart()
        for window in _windows(lacking):
            for (ref, index), chunk in zip(window, self._ask_master(claim, window), strict=True):
                add(ref, index, chunk)
        if not all(blob.is_whole for blob in lacking.values()):
            raise Malformed("a blob from the master does not match its digest")
        return {ref: blob.data for ref, blob in blobs.items()}

    def _ask_master(self, claim: Claim, window: list[tuple[Ref, int]]) -> list[memoryview]:
        """Asks the master until it has sent these chunks straight to this claim."""
        wanted = {REPLY_HEADER.pack(ref.digest, i): (ref.digest, i) for ref, i in window}
        found = dict.fromkeys(wanted, memoryview(b""))
        replies = self.connection.keys("reply", master=claim.master, token=claim.token)
        while wanted:
            request = self._seal(claim, WantChunks(list(wanted.values())))
            self._inbox_length(claim)
            push = expiring(("RPUSH", self._inbox(claim), request))
            self.connection.send([("DEL", replies), *push])
            while wanted and (popped := self._pop(replies, len(wanted))):
                for reply in popped:
                    if wanted.pop(header := reply[: REPLY_HEADER.size], None):
                        found[header] = memoryview(reply)[REPLY_HEADER.size :]
        return list(found.values())

    def _pop(self, key: str, count: int) -> list[bytes]:
        """Waits for up to so many items of a list in one round trip, so the link does not pause."""
        waits = [_BLOCK_SECONDS] + [_FOLLOWING_SECONDS] * (count - 1)
        answers = self.connection.send([("BLPOP", key, seconds) for seconds in waits])
        return [answer[1] for answer in answers if answer]

    def ask(self, claim: Claim, question: bytes) -> bytes:
        """Asks the master until it has answered. Its answer is signed, since no digest names it."""
        ask, key = Ask(new_id(), question), self.connection.address.key
        replies = self.connection.keys("reply", master=claim.master, token=claim.token)
        check = self._check(claim)
        push = expiring(("RPUSH", self._inbox(claim), self._seal(claim, ask)))
        while self.connection.send([("DEL", replies), *push, check])[-1] >= 0:
            while popped := self.connection.call("BLPOP", replies, _BLOCK_SECONDS):
                with contextlib.suppress(Malformed):
                    subject, answer = unseal(key, to_asker(claim.master), popped[1], Answer)
                    if subject == ask.id:
                        if answer.refusal:
                            raise Refused(f"the master refuses to send a file: {answer.refusal}")
                        return answer.data
        raise ClaimLost

    def put(self, payloads: Sequence[tuple[Claim, Blob]]) -> set[tuple[str, str]]:
        """Sends large payloads through the data plane. Returns the job and token of each taken."""
        large = ((claim, blob) for claim, blob in payloads if blob.size > INLINE_BYTES)
        arrived: set[tuple[str, str]] = set()
        for endpoint, group in groupby(large, lambda pair: pair[0].record.data_plane):
            if endpoint and self._data_plane:
                results = [(claim.job_id, claim.token, blob) for claim, blob in group]
                count = self._data_plane.put(endpoint, results)
                arrived.update((job_id, token) for job_id, token, _ in results[:count])
        return arrived

    def upload(self, claim: Claim, payload: Blob) -> bytes | InParts:
        """Returns a small payload, to ride in its message. A large one is sent ahead through the
        inbox, as fast as the master reads that."""
        if payload.size <= INLINE_BYTES:
            return payload.chunk(0)
        if claim.stream:
            raise ClaimLost
        if not payload.ref.is_hash:  # Parts are not signed, so the signed name must vouch for them.
            payload = Blob(payload.buffers)
        check = self._check(claim)
        items = [self._seal(claim, InParts(payload.ref))]
        for index in range(payload.ref.chunks):
            self._wait_for_room(claim)
            items.append(payload.chunk(index, PART_HEADER.pack(PART, claim.token.encode(), index)))
            push = expiring(("RPUSH", self._inbox(claim), *items))
            self._last_inbox_length, items = self.connection.send([*push, check])[-1], []
        return InParts(payload.ref)

    def _wait_for_room(self, claim: Claim) -> None:
        pause = 0.0
        while not 0 <= self._last_inbox_length <= _INBOX_LIMIT:
            time.sleep(pause)
            pause = min(2 * pause + 0.001, 0.1)
            self._last_inbox_length = self._inbox_length(claim)

    def commit(self, outcomes: Sequence[tuple[Claim, Outcome]]) -> None:
        """Ends claims, in one round trip. Each outcome reaches its master if its lease holds."""
        commands: list[Command] = []
        for claim, event in outcomes:
            if claim.stream:
                message = WorkerMessage(claim.token, self._name, self._id, event)
                with contextlib.suppress(OSError):  # The master then sends the job again.
                    claim.stream.send((claim.job_id, message))
        leased = (pair for pair in outcomes if not pair[0].stream)
        for master, group in groupby(leased, lambda pair: pair[0].master):
            fields = (x for c, event in group for x in (c.job_id, c.token, self._seal(c, event)))
            commands.append(self.connection.script("commit", master, *fields))
        if commands:
            self._last_inbox_length = self.connection.send(commands)[-1]

    def report_crash(self, claim: Claim, cause: str, *, is_overrun: bool) -> None:
        """Commits, for a worker that is dead, the job that it died on."""
        self.commit([(claim, Crashed(cause, is_overrun))])

    def is_wanted(self, claim: Claim) -> bool:
        """Asks Redis whether the master still waits for this claim."""
        return self.connection.call(*self._check(claim)) >= 0

    def release_all_but(self, claim: Claim) -> None:
        """Gives back every other job that this worker holds."""
        self.connection.run("release", self._id, "", claim.job_id)

    def _seal(self, claim: Claim, event: Outcome | WantChunks | Ask | InParts) -> bytes:
        message = WorkerMessage(claim.token, self._name, self._id, event)
        return seal(self.connection.address.key, to_master(claim.master), claim.job_id, message)

    def _inbox(self, claim: Claim) -> str:
        return self.connection.keys("inbox", master=claim.master)

    def _check(self, claim: Claim) -> Command:
        """Returns the command that gives the inbox's length, or less than 0 for a lost claim."""
        return self.connection.script("check_claim", claim.master, claim.job_id, claim.token)

    def _inbox_length(self, claim: Claim) -> int:
        """Raises `ClaimLost` if nobody waits for the claim any more."""
        length = self.connection.call(*self._check(claim))
        if length < 0:
            raise ClaimLost
        return length


def _windows(refs: Iterable[Ref]) -> Iterator[list[tuple[Ref, int]]]:
    """Yields the chunks of these blobs in order, in groups that fill one window."""
    chunks = ((ref, index) for ref in refs for index in range(ref.chunks))
    return batched_by_size(chunks, lambda c: min(c[0].size, CHUNK_BYTES), _WINDOW * CHUNK_BYTES)
