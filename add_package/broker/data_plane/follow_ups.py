"""Takes a tile past its barriers over a standing connection to the worker that holds it.

A tile begins each pass as a record in Redis. A later phase is a few hundred bytes for that same
worker, and through Redis it would wake some twenty threads. As a *follow-up* it wakes five. It has
no lease: whatever is not answered in time, or not with a result, becomes a record after all.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from msgspec import Raw

from add_package.broker.data_plane.messages import Endpoint, FollowUp
from add_package.broker.data_plane.stream import SecureStream
from add_package.broker.messages import Done, InStream, WorkerMessage
from add_package.broker.submission import Reply, Submission
from add_package.wire.packing import pack, unpack

# More for one worker go through Redis, so that a frozen one cannot fill the connection.
_MOST_UNANSWERED = 8


class FollowUps:
    """The master's end of those connections. Any thread may use it."""

    def __init__(
        self,
        through_redis: Callable[[Submission], None],
        answered: Callable[[Submission, Reply], None],
    ) -> None:
        """Each follow-up goes once to `through_redis` or `answered`, unless it is cancelled."""
        self._through_redis, self._answered = through_redis, answered
        self._streams: dict[str, SecureStream] = {}
        self.by_id: dict[str, Submission] = {}
        # By job id: its connection, and when it is overdue.
        self._sent: dict[str, tuple[SecureStream, float]] = {}
        self._lock = threading.RLock()  # The garbage collector may cancel.

    def send(self, submission: Submission, endpoint: Endpoint | None) -> bool:
        """Sends a job to the worker that it is pinned to, or returns False if it cannot."""
        with self._lock:
            stream = self._streams.get(submission.pin or "")
            if not stream or len(self._unanswered_on(stream)) >= _MOST_UNANSWERED:
                return False
            submission.sent_at, submission.ways = time.perf_counter(), ("", endpoint)
            follow_up = FollowUp(submission.id, Raw(pack(submission.record())))
            self.by_id[submission.id] = submission
            self._sent[submission.id] = stream, time.monotonic() + submission.follow_up_seconds
        with contextlib.suppress(OSError):  # `serve` then ends, and hands the job on.
            submission.bytes_sent += stream.send(follow_up)
        return True

    def cancel(self, job_id: str) -> Submission | None:
        """Forgets a job, and returns it if it was unanswered."""
        with self._lock:
            self._sent.pop(job_id, None)
            return self.by_id.pop(job_id, None)

    def sweep(self) -> None:
        """Hangs up on each worker that is overdue."""
        for stream, due in list(self._sent.values()):
            if time.monotonic() > due:
                stream.close()

    def serve(
        self, stream: SecureStream, worker: str, take: Callable[[str, str], memoryview | None]
    ) -> None:
        """Reads a worker's answers until that raises. `take` gives the payloads that came apart."""
        self._streams[worker] = stream
        try:
            while True:
                job_id, message = stream.read(tuple[str, WorkerMessage])
                self._receive(job_id, message, take)
        finally:
            with self._lock:
                if self._streams.get(worker) is stream:
                    del self._streams[worker]
                lost = [self.cancel(job_id) for job_id in self._unanswered_on(stream)]
            for submission in filter(None, lost):
                self._through_redis(submission)

    def _unanswered_on(self, stream: SecureStream) -> list[str]:
        return [job_id for job_id, (own, _) in list(self._sent.items()) if own is stream]

    def _receive(
        self, job_id: str, message: WorkerMessage, take: Callable[[str, str], memoryview | None]
    ) -> None:
        done, reply = message.event, None
        if isinstance(done, Done) and (submission := self.by_id.get(job_id)):
            payload = None
            if isinstance(done.payload, InStream):
                payload = take(job_id, message.token)
            elif isinstance(done.payload, bytes):
                payload = memoryview(bytearray(done.payload))
            if payload:
                result = unpack(done.result, submission.job.result_type)
                facts = result, payload, done.times, len(payload), time.perf_counter()
                reply = Reply(message.worker_name, message.worker_id, *facts)
        if submission := self.cancel(job_id):
            if reply:
                self._answered(submission, reply)
            else:
                self._through_redis(submission)  # There a failure is reported, and a crash counted.
