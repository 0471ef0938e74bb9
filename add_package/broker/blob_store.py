"""Keeps a master's blobs in Redis, within its share of the byte budget.

Redis is only a cache of them. A worker that misses a chunk there asks the master for it. That one
path serves evicted keys, a restarted server, and blobs that are larger than the whole budget.
Nothing is uploaded for workers that can get it from a file, or through the data plane.
"""

import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from add_package import system
from add_package.broker.connection import Command, RedisConnection
from add_package.broker.data_plane import server
from add_package.broker.data_plane.follow_ups import FollowUps
from add_package.broker.data_plane.messages import Endpoint
from add_package.broker.keys import EXPIRY_MS, chunk_field
from add_package.broker.messages import INLINE_BYTES, REPLY_HEADER, WorkerMessage
from add_package.broker.outbox import Outbox
from add_package.broker.roster import Worker
from add_package.broker.submission import KeepAlive, Submission
from add_package.storage import files
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import CHUNK_BYTES, Blob, Ref
from add_package.wire.signing import sign_chunk

# The budget on a server with room to spare. More would take memory from the center's own work, and
# with less, more chunks would wait for a worker's request to the master.
_MAX_BUDGET = 256 << 20
# The budget on a server that hides its limit. It is a quarter of what the smallest managed servers
# offer.
CAUTIOUS_BUDGET = 8 << 20


def read_budget(connection: RedisConnection) -> int:
    """Returns the bytes that all masters together may keep in this server.

    That is a quarter of its limit. The rest is for results, heartbeats and connections' buffers.
    """
    if not (memory := connection.info("memory")):
        return CAUTIOUS_BUDGET
    limit = int(memory.get("maxmemory", 0))
    return min(_MAX_BUDGET, limit // 4) if limit else _MAX_BUDGET


class BlobStore:
    """Uploads the blobs that jobs name, counts their users, and deletes them when those are gone.

    A job's inputs stay while it is open. Shared blobs, such as weights, stay while the master
    keeps the object and has the room.
    """

    def __init__(
        self,
        connection: RedisConnection,
        outbox: Outbox,
        master: str,
        jobs: dict[str, Submission],
        follow_ups: FollowUps,
    ) -> None:
        """`jobs` are the master's open jobs, by their ids."""
        self._cluster_key, self._served = connection.address.key, (jobs, follow_ups)
        self._keys, self._outbox, self._master = connection.keys, outbox, master
        self._key = connection.keys("blobs", master=master)
        # The bytes that this master may use, and those that it does.
        self.granted = self.stored = 0
        self._ref_counts: Counter[Ref] = Counter()
        self._inputs: dict[Submission, list[Ref]] = {}
        # The shared blobs that are in Redis, oldest first.
        self._shared: dict[Ref, None] = {}
        self._shared_bytes = 0
        # What the master still holds, and its digests as they were last published to workers.
        self._kept: weakref.WeakSet[Blob | KeepAlive] = weakref.WeakSet()
        self._live: set[bytes] = set()
        # The cache of the workers on this computer, and the way to the others past Redis.
        self.host_cache: HostCache | None = None
        self.data_server: server.DataServer | None = None
        self._workers: Sequence[Worker] = []

    def note_workers(self, workers: Sequence[Worker], *, is_at_center: bool) -> None:
        """Finds out whether this master can hand blobs to some or all workers past Redis."""
        folder = next((w.host_cache for w in workers if w.host_cache and is_at_center), "")
        is_usable = folder and system.is_private(Path(folder))
        self.host_cache = HostCache(Path(folder)) if is_usable else None
        self._workers = workers
        if self.data_server:
            self.data_server.sweep()
        elif is_at_center and (listener := server.listen_for(workers)):
            self.data_server = server.DataServer(listener, self._cluster_key, *self._served)

    @property
    def ways(self) -> tuple[str, Endpoint | None]:
        """The folder that this master shares with some workers, or "", and its data plane."""
        folder = str(self.host_cache.folder) if self.host_cache else ""
        return folder, self.data_server.endpoint if self.data_server else None

    def _off_the_plane(self, pin: str | None = None) -> list[Worker] | None:
        """Returns the workers that the data plane does not serve, or None if it may be anyone."""
        workers = [w for w in self._workers if w.id == pin] or self._workers
        if not self.data_server:
            return list(workers) or None
        return [w for w in workers if not w.has_data_plane or w.id in self.data_server.unreached]

    def admit(self, submission: Submission, *, may_wait: bool) -> bool:
        """Uploads what the job needs, or returns False if it should wait for room."""
        self._upload_shared(submission)
        large = [blob for blob in submission.inputs if blob.size > INLINE_BYTES]
        if not large or self._off_the_plane(submission.pin) == []:
            return True
        size = sum(blob.size for blob in large)
        if size > self.granted - self.stored:
            # Where waiting would not help, its worker will ask for the chunks.
            return size > self.granted - self._shared_bytes or not may_wait
        self._inputs[submission] = [blob.ref for blob in large]
        for blob in large:
            self._add(blob, submission)
        return True

    def keeps_all_of(self, submission: Submission) -> bool:
        """Says, to any thread, whether workers have been told to keep all that the job names."""
        return all(map(self._kept.__contains__, (*submission.shared, *submission.keep_alive)))

    def release(self, submission: Submission) -> None:
        """Deletes the inputs of a job that has ended, unless another job names them too."""
        for ref in self._inputs.pop(submission, ()):
            self._remove(ref)

    def serve(
        self, submission: Submission, message: WorkerMessage, wanted: list[tuple[bytes, int]]
    ) -> None:
        """Sends chunks straight to the claim that asked for them."""
        if self.data_server:
            self.data_server.unreached.add(message.worker_id)
        blobs = {blob.ref.digest: blob for blob in submission.blobs}
        key = self._keys("reply", master=self._master, token=message.token)

        def reply(digest: bytes, index: int) -> Command:
            header = REPLY_HEADER.pack(digest, index)
            chunk = sign_chunk(self._cluster_key, blobs[digest], index, header)
            submission.bytes_sent += len(chunk)
            return "RPUSH", key, chunk

        for digest, index in (chunk for chunk in wanted if chunk[0] in blobs):
            self._outbox.add(partial(reply, digest, index), CHUNK_BYTES, repeatable=False)

    def evict(self, *, republish: bool = False) -> None:
        """Deletes the shared blobs that the master has dropped, or has no room for.

        It tells workers which digests are live if that has changed, or with `republish`.
        """
        live = {kept.ref.digest if isinstance(kept, Blob) else kept.digest for kept in self._kept}
        for ref in list(self._shared):
            if ref.digest not in live or self._shared_bytes > self._shared_limit():
                del self._shared[ref]
                self._shared_bytes -= ref.size
                self._remove(ref)
        if republish or live != self._live:
            self._live = live
            key = self._keys("live", master=self._master)
            self._outbox.add(lambda: ("SET", key, b"".join(live), "PX", EXPIRY_MS))

    def _shared_limit(self) -> int:
        """Returns the bytes that shared blobs may take. They leave a quarter for any inputs."""
        return self.granted * 3 // 4 if self._inputs else self.granted

    def _upload_shared(self, submission: Submission) -> None:
        """Uploads the shared blobs that are new and fit. Workers ask for the others."""
        if self.keeps_all_of(submission):
            return
        new = {blob.ref: blob for blob in submission.shared if blob.ref.digest not in self._live}
        self._kept.update([*submission.shared, *submission.keep_alive])
        self.evict()
        if (others := self._off_the_plane()) == []:
            return
        are_here = [worker.host_cache == self.ways[0] for worker in others or ()]
        for ref, blob in new.items():
            if self.host_cache and ref.size >= files.MIN_BYTES and any(are_here):
                self._outbox.add(partial(self.host_cache.put, self._master, blob), ref.size)
                if all(are_here):
                    submission.bytes_sent += ref.size
                    continue
            room = min(self.granted * 3 // 4 - self._shared_bytes, self.granted - self.stored)
            if ref.size <= room:
                self._shared[ref] = None
                self._shared_bytes += ref.size
                self._add(blob, submission)

    def _add(self, blob: Blob, submission: Submission) -> None:
        """Counts a user of the blob, and uploads it for the first."""

        def upload(index: int) -> Command | None:
            if blob.ref not in self._ref_counts:
                return None
            chunk = sign_chunk(self._cluster_key, blob, index)
            return "HSET", self._key, chunk_field(blob.ref.digest, index), chunk

        self._ref_counts[blob.ref] += 1
        if self._ref_counts[blob.ref] == 1:
            self.stored += blob.ref.size
            submission.bytes_sent += blob.ref.size
            for index in range(blob.ref.chunks):
                self._outbox.add(partial(upload, index), min(blob.ref.size, CHUNK_BYTES))

    def _remove(self, ref: Ref) -> None:
        """Counts a user less, and deletes the blob after the last."""
        self._ref_counts[ref] -= 1
        if self._ref_counts[ref] == 0:
            del self._ref_counts[ref]
            self.stored -= ref.size
            fields = [chunk_field(ref.digest, index) for index in range(ref.chunks)]
            self._outbox.add(lambda: ("HDEL", self._key, *fields))
