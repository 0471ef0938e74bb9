"""The master's end of the data plane: it sends the blobs of open jobs, and takes in results."""

import contextlib
import secrets
import socket
import threading
import time
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator

from add_package import system
from add_package.broker.data_plane.follow_ups import FollowUps
from add_package.broker.data_plane.messages import Accepted, Endpoint, Follow, Get, Hello, Put
from add_package.broker.data_plane.stream import SecureStream, hang_up
from add_package.broker.roster import Worker
from add_package.broker.submission import Submission
from add_package.broker.switches import is_on
from add_package.errors import Malformed
from add_package.wire.blob import Blob, allocate

# These lie between Redis's port and that of `join`, in the range that the set-up scripts open.
# Further masters take any port, which a firewall may block.
PORTS = range(6391, 6395)
# A stranger gets this long to prove the keys, and only so many may try at once.
_HELLO_SECONDS, _MOST_STRANGERS = 5.0, 64
# A worker that is silent for this long is hung up on. It lets go of idle connections sooner.
_SILENT_SECONDS = 60.0


def is_enabled() -> bool:
    """Says whether a master may listen, which ADD_PACKAGE_DATA_PLANE=off forbids."""
    return is_on("ADD_PACKAGE_DATA_PLANE")


def listen_for(workers: Iterable[Worker]) -> socket.socket | None:
    """Opens a port to the network, if another computer would use it and the user allows it."""
    is_useful = any(worker.has_data_plane and not worker.is_at_center for worker in workers)
    for port in (*PORTS, 0) if is_useful and is_enabled() else ():
        with contextlib.suppress(OSError):
            return system.listen_to_network(port)
    return None


class DataServer:
    """Serves each connection on a thread of its own."""

    def __init__(
        self,
        listener: socket.socket,
        key: bytes,
        jobs: dict[str, Submission],
        follow_ups: FollowUps,
    ) -> None:
        """`jobs` are the master's open jobs by their ids, which this only reads."""
        self.endpoint = Endpoint(listener.getsockname()[1], secrets.token_bytes(32))
        self._key, self._jobs = key + self.endpoint.secret, ChainMap(follow_ups.by_id, jobs)
        self._follow_ups = follow_ups
        # The ids of the workers that have asked for chunks through Redis, and not been here since.
        self.unreached: set[str] = set()
        # The payloads whose results have yet to come through the inbox, by job and token.
        self._payloads: dict[tuple[str, str], memoryview] = {}
        self._sockets = {listener}
        self._strangers = threading.BoundedSemaphore(_MOST_STRANGERS)
        self._is_closed = False
        _start(self._accept, listener)

    def take(self, job_id: str, token: str) -> memoryview | None:
        """Returns the payload that this claim has put here, once."""
        return self._payloads.pop((job_id, token), None)

    def sweep(self) -> None:
        """Drops the payloads of jobs that have ended in another way."""
        for job_id, token in list(self._payloads):
            if job_id not in self._jobs:
                self.take(job_id, token)

    def close(self) -> None:
        self._is_closed = True
        for connection in list(self._sockets):
            hang_up(connection)

    def _accept(self, listener: socket.socket) -> None:
        while not self._is_closed:
            try:
                connection, _ = listener.accept()
            except OSError:
                time.sleep(0.1)  # The process may be out of file descriptors for now.
                continue
            if not self._strangers.acquire(blocking=False):
                hang_up(connection)
                continue
            self._sockets.add(connection)
            try:
                _start(self._serve, connection)
            except RuntimeError:  # The process is out of threads.
                self._strangers.release()
                self._drop(connection)

    def _serve(self, connection: socket.socket) -> None:
        """Answers requests. After any failure the worker turns to Redis, which reports it."""
        with contextlib.suppress(Exception):
            stream, worker = self._greet(connection)
            while not self._is_closed:
                request = stream.read(Get | Put | Follow)
                self.unreached.discard(worker)
                if isinstance(request, Get):
                    self._send_blobs(stream, request)
                elif isinstance(request, Put):
                    self._take_in(stream, request)
                else:
                    self._follow_ups.serve(stream, worker, self.take)
        self._drop(connection)

    def _drop(self, connection: socket.socket) -> None:
        self._sockets.discard(connection)
        hang_up(connection)

    def _greet(self, connection: socket.socket) -> tuple[SecureStream, str]:
        try:
            connection.settimeout(_HELLO_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream = SecureStream(connection, self._key, is_server=True)
            worker = stream.read(Hello).worker_id
        finally:
            self._strangers.release()
        connection.settimeout(_SILENT_SECONDS)
        return stream, worker

    def _send_blobs(self, stream: SecureStream, request: Get) -> None:
        submission = self._jobs[request.job_id]
        named = {blob.ref: blob for blob in submission.blobs}
        stream.send(Accepted(), self._pieces(submission, [named[ref] for ref in request.refs]))

    def _pieces(self, submission: Submission, blobs: list[Blob]) -> Iterator[memoryview]:
        """Yields the blobs' bytes, for as long as their job is open."""
        for blob in blobs:
            for index in range(blob.ref.chunks):
                if submission.id not in self._jobs:
                    raise ConnectionAbortedError
                pieces = blob.pieces(index)
                submission.bytes_sent += sum(map(len, pieces))
                yield from pieces

    def _take_in(self, stream: SecureStream, request: Put) -> None:
        if request.job_id not in self._jobs:
            raise ConnectionAbortedError
        stream.read_into(data := allocate(request.ref.size))
        if not request.ref.matches(data):
            raise Malformed("a result has changed while it was sent")
        self._payloads[request.job_id, request.token] = data
        stream.send(Accepted())


def _start(work: Callable[[socket.socket], None], connection: socket.socket) -> None:
    threading.Thread(target=work, args=[connection], name="add_package data", daemon=True).start()
