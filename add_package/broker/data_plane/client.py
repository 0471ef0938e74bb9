"""A worker's end of the data plane. It gives up quietly, since Redis can carry everything."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from add_package import system
from add_package.broker.address import Address
from add_package.broker.data_plane.messages import (
    Accepted,
    Endpoint,
    Follow,
    FollowUp,
    Get,
    Hello,
    Put,
)
from add_package.broker.data_plane.stream import SecureStream, hang_up
from add_package.broker.route import Route, read_route
from add_package.wire.blob import Blob, Ref, allocate

log = logging.getLogger(__name__)

# A firewall drops the attempt silently, so a job waits this long for nothing. It allows for one
# lost packet, which TCP sends again after a second.
_CONNECT_SECONDS = 1.5
# A port that did not answer is left alone for a while, which doubles from the first to the second.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 15.0, 900.0
# A transfer that makes no progress for this long is given up. By then a host's leases have ended.
_STALL_SECONDS = 10.0
# An unused connection is closed after this long, well before its server would hang up.
_IDLE_SECONDS = 30.0
# So many refs fit into one request.
_REFS_PER_REQUEST = 4096


class _Idle(NamedTuple):
    stream: SecureStream
    endpoint: Endpoint
    route: Route | None
    since: float


class _Silence(NamedTuple):
    """Until when a port is left alone, and how long that pause is."""

    until: float = 0.0
    pause: float = 0.0
    # A master that had answered there. It may have ended, so the pause is not held against others.
    only_for: Endpoint | None = None


class DataClient:
    """Keeps a worker's connections to its masters. All of its threads may use it at once."""

    def __init__(self, address: Address, worker_id: str) -> None:
        self._address, self._id = address, worker_id
        self._idle: list[_Idle] = []
        # These two are by host and port.
        self._silent: dict[tuple[str, int], _Silence] = {}
        self._reached: dict[tuple[str, int], Endpoint] = {}
        self._followed: set[Endpoint] = set()
        self._lock = threading.Lock()

    def get(self, endpoint: Endpoint, job_id: str, refs: Sequence[Ref]) -> dict[Ref, memoryview]:
        """Returns those of a job's blobs that arrive whole."""
        found: dict[Ref, memoryview] = {}
        for start in range(0, len(refs), _REFS_PER_REQUEST):
            request = Get(job_id, list(refs[start : start + _REFS_PER_REQUEST]))
            for _, blobs in self.get_each(endpoint, [request]):
                found |= blobs
        return found

    def get_each(
        self, endpoint: Endpoint, requests: Sequence[Get]
    ) -> Generator[tuple[str, dict[Ref, memoryview]], None, None]:
        """Asks for several jobs' blobs in one round trip, and yields each job's as they come."""
        with contextlib.suppress(OSError), self._connection(endpoint) as stream:
            for request in requests:
                stream.send(request)
            for request in requests:
                stream.read(Accepted)
                blobs = {ref: allocate(ref.size) for ref in request.refs}
                for ref in request.refs:
                    stream.read_into(blobs[ref])
                yield (
                    request.job_id,
                    {ref: data for ref, data in blobs.items() if ref.matches(data)},
                )

    def put(self, endpoint: Endpoint, results: Sequence[tuple[str, str, Blob]]) -> int:
        """Sends payloads, each with its job's id and token. Returns how many the master has."""
        accepted = 0
        with contextlib.suppress(OSError), self._connection(endpoint) as stream:
            for job_id, token, payload in results:
                stream.send(Put(job_id, token, payload.ref_without_hashing()), payload.buffers)
            for _ in results:
                stream.read(Accepted)
                accepted += 1
        return accepted

    def follow(self, endpoint: Endpoint, take: Callable[[FollowUp, SecureStream], None]) -> None:
        """Has a thread pass a master's follow-ups to `take`, until none has come for a while."""

        def read() -> None:
            try:
                with (
                    contextlib.suppress(OSError),
                    self._connection(endpoint, may_idle=True) as stream,
                ):
                    stream.send(Follow())
                    stream.socket.settimeout(_IDLE_SECONDS)
                    while True:
                        take(stream.read(FollowUp), stream)
            finally:
                self._followed.discard(endpoint)

        if endpoint not in self._followed:
            self._followed.add(endpoint)
            threading.Thread(target=read, daemon=True).start()

    def sweep(self) -> None:
        """Closes the connections that have not been used for a while."""
        with self._lock:
            for idle in [i for i in self._idle if time.monotonic() - i.since > _IDLE_SECONDS]:
                self._idle.remove(idle)
                idle.stream.close()

    @contextlib.contextmanager
    def _connection(self, endpoint: Endpoint, *, may_idle: bool = False) -> Iterator[SecureStream]:
        """Lends a connection. One that has failed is not used again."""
        route = read_route(self._address.route_file)
        place = route.host if route else self._address.host, endpoint.port
        if time.monotonic() < self._silence(place, endpoint).until:
            raise TimeoutError
        self.sweep()
        with self._lock:
            alike = [i for i in self._idle if (i.endpoint, i.route) == (endpoint, route)]
            if alike:
                self._idle.remove(alike[-1])
        stream = alike[-1].stream if alike else self._connect(place, endpoint)
        try:
            yield stream
        except BaseException as error:
            stream.close()
            if isinstance(error, TimeoutError) and not may_idle:
                self._leave_alone(place, endpoint, error)
            raise
        self._silent.pop(place, None)
        self._reached[place] = endpoint
        with self._lock:
            self._idle.append(_Idle(stream, endpoint, route, time.monotonic()))

    def _silence(self, place: tuple[str, int], endpoint: Endpoint) -> _Silence:
        silence = self._silent.get(place, _Silence())
        return silence if silence.only_for in (None, endpoint) else _Silence()

    def _leave_alone(self, place: tuple[str, int], endpoint: Endpoint, error: OSError) -> None:
        """Pauses the use of a port, so that not every transfer waits for it."""
        until, pause, _ = self._silence(place, endpoint)
        if time.monotonic() < until:
            return  # Another thread has met the same silence.
        # Windows may be as silent about a closed port as about a blocked one.
        has_answered = self._reached.get(place) == endpoint
        if not (pause or has_answered):
            log.warning(
                "Port %d of the center does not answer (%s), so large values go through Redis, "
                "which is slower. If that lasts, allow Python in the center's firewall, or open "
                "TCP port %d.",
                place[1],
                error,
                place[1],
            )
        pause = min(2 * pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        only_for = endpoint if has_answered else None
        self._silent[place] = _Silence(time.monotonic() + pause, pause, only_for)

    def _connect(self, place: tuple[str, int], endpoint: Endpoint) -> SecureStream:
        try:
            connection = system.connect(*place, _CONNECT_SECONDS)
        except ConnectionRefusedError:
            raise  # That costs no wait, and the next master on this port may listen.
        except OSError as error:
            self._leave_alone(place, endpoint, error)
            raise
        try:
            connection.settimeout(_STALL_SECONDS)
            stream = SecureStream(connection, self._address.key + endpoint.secret, is_server=False)
            stream.send(Hello(self._id))
        except BaseException as error:
            hang_up(connection)
            if isinstance(error, TimeoutError):
                self._leave_alone(place, endpoint, error)
            raise
        return stream
