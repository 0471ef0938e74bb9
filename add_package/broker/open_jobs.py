"""A master's open jobs: those that it has admitted to Redis, and has no answer to yet."""

import time
from collections.abc import Iterable
from functools import cache, partial
from itertools import count

from add_package.broker.backlog import Backlog
from add_package.broker.blob_store import BlobStore
from add_package.broker.connection import Command, RedisConnection
from add_package.broker.data_plane.follow_ups import FollowUps
from add_package.broker.inbox import Received
from add_package.broker.lanes import TILES
from add_package.broker.messages import (
    Answer,
    Ask,
    Crashed,
    Done,
    Failed,
    Returned,
    WantChunks,
    WorkerMessage,
    to_asker,
    to_worker,
)
from add_package.broker.outbox import Outbox
from add_package.broker.submission import Reply, Submission
from add_package.broker.telemetry import TelemetryCollector
from add_package.errors import Error, Malformed, ShutDown, TimeLimit, WorkerError, WorkerLost
from add_package.wire.blob import CHUNK_BYTES
from add_package.wire.limits import RECORD_BYTES
from add_package.wire.packing import unpack
from add_package.wire.signing import seal

# A closed lid is not a job's fault, so this limit is apart from its `replays`, and higher. It only
# stops a job that freezes every host that it reaches.
_MAX_HOSTS_LOST = 10


class OpenJobs:
    """Sends each job, sends it again as its policy allows, and completes it exactly once.

    Only the queue's thread may use it.
    """

    def __init__(self, connection: RedisConnection, master: str, follow_ups: FollowUps) -> None:
        self._connection, self._master = connection, master
        self._lane_key = cache(partial(connection.keys, "lane", master=master))
        self.outbox, self.backlog = Outbox(connection), Backlog()
        self.by_id: dict[str, Submission] = {}
        self.blobs = BlobStore(connection, self.outbox, master, self.by_id, follow_ups)
        self.telemetry = TelemetryCollector(connection.address.key, master)
        # The ids of those that have been written to Redis, each with the number of that sending.
        self.sent: dict[str, int] = {}
        self._sendings = count(1)
        # The lanes and the workers whose lists may hold some of them.
        self.lanes, self.pins = {TILES: None}, set[str]()
        # Whether the next heartbeat must empty those lists. The audit then sends what is wanted.
        self.needs_recall = False
        # When a job that is no task was last seen to move, by `monotonic`.
        self.tiles_moved = 0.0

    def open(self, submission: Submission) -> None:
        """Takes a job whose blobs have been admitted, and sends it."""
        self.lanes[submission.lane] = None
        if not self.by_id:
            self.telemetry.status.note_busy()
        if submission.tile_map:
            self.telemetry.tile_map = submission.tile_map
        self.by_id[submission.id] = submission
        self.send(submission)

    def send(self, submission: Submission, *, first: bool = False) -> None:
        """Has the job pushed to the end of its list, or to its front, behind its blobs."""
        self.sent.pop(submission.id, None)
        self.outbox.add(partial(self._push, submission, first), repeatable=False)

    def _push(self, submission: Submission, first: bool) -> Command | None:
        if submission.id not in self.by_id or submission.id in self.sent:
            return None
        submission.ways = self.blobs.ways
        if len(record := self._record(submission)) > RECORD_BYTES:
            text = f"{submission.name} names too many stored values. Store fewer."
            self.fail([submission], Error(text))
            return None
        submission.bytes_sent += len(record)
        if not submission.may_have_run:
            submission.sent_at = time.perf_counter()
        self.sent[submission.id] = next(self._sendings)
        if submission.pin:
            self.pins.add(submission.pin)
        return "LPUSH" if first else "RPUSH", self._list(submission), record

    def _record(self, submission: Submission) -> bytes:
        record = submission.record()
        return seal(self._connection.address.key, to_worker(self._master), submission.id, record)

    def _list(self, submission: Submission) -> str:
        if submission.pin:
            return self._connection.keys("pinned", master=self._master, worker=submission.pin)
        return self._lane_key(lane=submission.lane)

    def receive(self, received: Received) -> None:
        """Acts on a worker's message. One about a cancelled or finished job is ignored."""
        job_id, message, payload, size = received
        if not (submission := self.by_id.get(job_id)):
            return
        name, worker = submission.name, message.worker_name
        match message.event:
            case Done() as done:
                self.backlog.note_round_trip(done.round_trip)
                try:
                    result = unpack(done.result, submission.job.result_type)
                except Malformed as error:
                    text = f"{name} ran on {worker}, whose answer is {error}. Please report this."
                    self._finish(submission, WorkerError(text))
                else:
                    facts = payload, done.times, size, time.perf_counter()
                    self._finish(submission, Reply(worker, message.worker_id, result, *facts))
            case WantChunks(chunks):
                self.blobs.serve(submission, message, chunks)
            case Ask() as ask:
                answer = partial(self._answer, submission, message, ask)
                self.outbox.add(answer, 2 * CHUNK_BYTES, repeatable=False)
            case Returned():
                self._send_again(submission)
            case Failed(traceback):
                text = f"{name} failed on worker {worker}:\n\n{traceback}"
                self._finish(submission, WorkerError(text))
            case Crashed(cause, is_overrun=True):
                self._finish(submission, TimeLimit(f"{name} was stopped on {worker}: it {cause}."))
            case Crashed(cause) if message.token not in submission.crashes:
                submission.crashes[message.token] = f"{worker} {cause}"
                self._replay_or_fail(submission)

    def _answer(self, submission: Submission, message: WorkerMessage, ask: Ask) -> Command | None:
        if submission.id not in self.by_id:
            return None
        try:
            if not submission.answer:
                raise Error("nothing is shared with this job")
            answer = Answer(submission.answer(message.worker_name, ask.question))
        except Error as error:
            answer = Answer(refusal=str(error).encode(errors="replace").decode())
        record = seal(self._connection.address.key, to_asker(self._master), ask.id, answer)
        submission.bytes_sent += len(record)
        return (
            "RPUSH",
            self._connection.keys("reply", master=self._master, token=message.token),
            record,
        )

    def _replay_or_fail(self, submission: Submission) -> None:
        if (crashes := len(submission.crashes)) <= submission.job.policy.replays:
            self._retry(submission)
            return
        causes = "; ".join(dict.fromkeys(submission.crashes.values()))
        times = "once" if crashes == 1 else f"{crashes} times"
        text = f"{submission.name} took down its worker {times}: {causes}. {submission.advice}"
        self._finish(submission, WorkerLost(text))

    def take_back(self, revoked: set[str], vanished: set[str]) -> None:
        """Retries the jobs whose leases were revoked, or ended when their host fell silent."""
        for job_id in sorted((revoked | vanished) & self.sent.keys(), reverse=True):
            submission = self.by_id[job_id]
            submission.hosts_lost += job_id in vanished
            if (times := submission.hosts_lost) < _MAX_HOSTS_LOST:
                self._retry(submission)
            else:
                text = f"{submission.name} was {times} times on a host that then fell silent."
                self._finish(submission, WorkerLost(f"{text} {submission.advice}"))

    def _retry(self, submission: Submission) -> None:
        submission.retries += 1
        submission.may_have_run = True
        self._send_again(submission)

    def _send_again(self, submission: Submission) -> None:
        if submission.job.policy.may_be_stolen:
            submission.pin = None
        self.send(submission, first=True)

    def _finish(self, submission: Submission, outcome: Reply | Error) -> None:
        if submission.lane == TILES:
            self.tiles_moved = time.monotonic()
        self._close(submission)
        self.telemetry.note(submission, outcome)
        submission.complete(outcome)

    def _close(self, submission: Submission) -> None:
        if self.by_id.pop(submission.id, None):
            self.sent.pop(submission.id, None)
            self.blobs.release(submission)
            self.backlog.note_closed(submission)

    def leased(self, submissions: list[Submission]) -> list[Submission]:
        """Asks Redis which of these open jobs a worker holds."""
        key = self._connection.keys("leases", master=self._master)
        return [s for s in submissions if self._connection.call("HGET", key, s.id)]

    def retract(self, submissions: list[Submission]) -> list[Submission]:
        """Closes those of these open jobs that no worker has ever taken, and returns them."""
        untried = [submission for submission in submissions if not submission.may_have_run]
        sent = [submission for submission in untried if submission.id in self.sent]
        removed = self._connection.send([("LREM", self._list(s), 0, self._record(s)) for s in sent])
        taken = {submission for submission, found in zip(sent, removed, strict=True) if not found}
        retracted = [submission for submission in untried if submission not in taken]
        self._close_unanswered(retracted)
        return retracted

    def withdraw(self, submissions: list[Submission]) -> None:
        """Closes jobs without an answer, wherever they are. Their workers lose their leases."""
        if sent := [submission.id for submission in submissions if submission.id in self.sent]:
            key = self._connection.keys("leases", master=self._master)
            self.outbox.add(lambda: ("HDEL", key, *sent))
            self.needs_recall = True
        self._close_unanswered(submissions)

    def _close_unanswered(self, submissions: Iterable[Submission]) -> None:
        for submission in submissions:
            submission.is_withdrawn = True
            self._close(submission)

    def fail(self, submissions: list[Submission], error: Error) -> None:
        """Withdraws jobs, and completes each with its own copy of the error."""
        self.withdraw(submissions)
        for submission in submissions:
            if not isinstance(error, ShutDown):
                self.telemetry.note(submission, error)
            submission.complete(type(error)(str(error)))  # One object would mix the tracebacks.
