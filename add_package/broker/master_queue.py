"""The master's end of the queue, with the one thread that owns its state.

    submit -> Backlog -> OpenJobs -> Outbox -> Redis -> worker
    reply_to <---------- OpenJobs <- Inbox <-- Redis <----'

A job waits in the backlog until there is room for it in Redis, and is open from then on. The
thread also sends the master's heartbeats, which drive the `audit`.
"""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.audit import Auditor
from add_package.broker.availability import Availability
from add_package.broker.blob_store import read_budget
from add_package.broker.connection import CommandRefused, RedisConnection
from add_package.broker.data_plane import server
from add_package.broker.data_plane.follow_ups import FollowUps
from add_package.broker.inbox import Inbox, InboxItem, Received, ReceiveFailure
from add_package.broker.keys import PROTOCOL
from add_package.broker.lanes import TILES
from add_package.broker.master_status import StatusCollector
from add_package.broker.messages import MARK
from add_package.broker.open_jobs import OpenJobs
from add_package.broker.outage import Outage, configured_wait
from add_package.broker.submission import TILE_FAMILY, Completions, Reply, Submission
from add_package.broker.transport import Transport
from add_package.errors import Error, RedisUnavailable, ShutDown
from add_package.storage.host_cache import HostCache
from add_package.wire.buffer_pool import POOL
from add_package.wire.signing import new_id

# A busy master notices a lost job within one heartbeat. An idle one only has to renew its lease,
# and does that five times in `keys.LEASE_MS`.
_BUSY_HEARTBEAT_SECONDS, _IDLE_HEARTBEAT_SECONDS = 0.25, 2.0
# The pause after Redis has failed to answer, so that the thread does not spin.
_RETRY_SECONDS = 0.2
# Tiles that no worker has touched for this long ask the hosts for relief workers. One of those
# takes about as long to start, so asking sooner would mostly waste it.
_STARVING_SECONDS = 2.0
# How long a caller waits for the queue's thread, which may be waiting for a Redis that is gone.
_ANSWER_SECONDS = 2.0


class MasterQueue(Transport):
    """Carries one master's jobs through Redis. Any thread may call its public methods."""

    def __init__(self, address: Address) -> None:
        server.is_enabled()  # A mistyped switch raises here, and not on the queue's thread.
        self.address, self.is_at_center = address, address.is_loopback
        self.id, self._pid = new_id(), os.getpid()
        # Both are as of the latest heartbeat.
        self.workers, self.is_connected = [], True
        self._connection = RedisConnection(address, timeout=8)
        self._follow_ups = FollowUps(self._redirect, self._note_answer)
        self._jobs = OpenJobs(self._connection, self.id, self._follow_ups)
        self.status: StatusCollector = self._jobs.telemetry.status
        self._auditor, self._availability = Auditor(self._jobs), Availability(address)
        self._no_redis, self._no_inbox = Outage(configured_wait()), Outage(configured_wait())
        # The thread's work: what the inbox has read, and what other threads want it to call.
        self._events: queue.SimpleQueue[list[InboxItem] | Callable[[], None]] = queue.SimpleQueue()
        self._has_budget = False
        self._last_busy = self._next_heartbeat = 0.0
        self._closed: Error | None = None
        # Orders submitting with closing, and admitting with retracting.
        self._lock = threading.RLock()

        self._connection.check_commands()
        self._budget = read_budget(self._connection)
        self._heartbeat()
        self._inbox = Inbox(address, self.id, self._events, self._jobs.blobs)
        self._thread = threading.Thread(target=self._serve, name="add_package queue", daemon=True)
        self._thread.start()

    @property
    def host_cache(self) -> HostCache | None:
        """The files that this master shares with the workers on its own computer, if any."""
        return self._jobs.blobs.host_cache

    @property
    def data_server(self) -> server.DataServer | None:
        """This master's end of the data plane, if it listens."""
        return self._jobs.blobs.data_server

    def submit(self, submission: Submission, reply_to: Completions) -> None:
        if os.getpid() != self._pid:
            raise Error("A cluster does not survive a fork. Call ap.connect() in this process.")
        submission.reply_to, blobs = reply_to, self._jobs.blobs
        may_follow = submission.follow_up_seconds and blobs.keeps_all_of(submission)
        if not (may_follow and self._follow_ups.send(submission, blobs.ways[1])):
            self._enqueue(submission)

    def _redirect(self, submission: Submission) -> None:
        """Sends a follow-up through Redis after all."""
        try:
            self._enqueue(submission)
        except Error as error:
            submission.complete(error)

    def _note_answer(self, submission: Submission, reply: Reply) -> None:
        """Completes a follow-up. The queue's thread is woken only for a dashboard."""
        self.status.note_job(submission.job.kind, has_failed=False)
        if self._jobs.telemetry.is_watched:
            self._events.put(partial(self._report_answer, submission, reply))
        submission.complete(reply)

    def _report_answer(self, submission: Submission, reply: Reply) -> None:
        telemetry, self._last_busy = self._jobs.telemetry, time.monotonic()
        telemetry.tile_map = submission.tile_map or telemetry.tile_map
        telemetry.note_times(submission, reply)

    def _enqueue(self, submission: Submission) -> None:
        with self._lock:
            if self._closed:
                raise type(self._closed)(str(self._closed))
            self._events.put(partial(self._jobs.backlog.add, submission, threading.get_ident()))

    def cancel(self, submissions: Iterable[Submission]) -> None:
        chosen = list(submissions)
        for submission in chosen:
            self._follow_ups.cancel(submission.id)
        self._events.put(partial(self._jobs.withdraw, chosen))

    def retract(self, submissions: Iterable[Submission]) -> list[Submission]:
        """Cancels the jobs that no worker has taken, and returns them. They will never run."""
        unsent, admitted = list[Submission](), list[Submission]()
        with self._lock:
            for submission in submissions:
                submission.is_withdrawn |= not submission.is_admitted
                (admitted if submission.is_admitted else unsent).append(submission)
        return unsent + self._select(self._jobs.retract, admitted)

    def is_running(self, submission: Submission) -> bool:
        """Asks Redis whether a worker holds the job."""
        return submission.is_admitted and bool(self._select(self._jobs.leased, [submission]))

    def close(self) -> None:
        """Fails the unanswered jobs, and frees this master's keys."""
        text = "The cluster was shut down. Open another with ap.local() or ap.connect()."
        self.status.note_leaving()
        self._refuse(ShutDown(text))
        self._events.put([])  # Wakes the thread.
        if threading.current_thread() is not self._thread:  # The garbage collector may call.
            self._thread.join()

    def _select(
        self, choose: Callable[[list[Submission]], list[Submission]], among: list[Submission]
    ) -> list[Submission]:
        """Has the queue's thread choose among open jobs. While Redis is away, none is chosen."""
        # The garbage collector may call on the queue's own thread.
        if not among or self._closed or threading.current_thread() is self._thread:
            return []
        answer: Future[list[Submission]] = Future()

        def call() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(choose([s for s in among if s.id in self._jobs.by_id]))
                except RedisUnavailable:
                    answer.set_result([])

        self._events.put(call)
        with contextlib.suppress(TimeoutError):
            return answer.result(_ANSWER_SECONDS)
        return [] if answer.cancel() else answer.result()

    def _refuse(self, reason: Error) -> None:
        with self._lock:
            self._closed = self._closed or reason

    def _serve(self) -> None:
        jobs = self._jobs
        try:
            while not self._closed:
                is_due = jobs.outbox or jobs.needs_recall
                self._handle_events(0 if is_due else self._next_heartbeat - time.monotonic())
                self._talk_to_redis()
        except Exception as error:
            self._refuse(Error(f"The master's queue failed: {error!r}. Please report this."))
            raise
        finally:
            self._inbox.close()
            if jobs.blobs.data_server:
                jobs.blobs.data_server.close()
            self._handle_events(0)
            self._fail(self._closed or Error("The master's queue was interrupted."))
            with contextlib.suppress(RedisUnavailable):
                records = jobs.telemetry.records((), 0, is_last=True)
                self._connection.run("master_leave", self.id, *self._lists(), *records)
            self._connection.close()
            POOL.trim(is_last=True)

    def _handle_events(self, wait: float) -> None:
        """Waits for the first event, and then handles those that are there."""
        with contextlib.suppress(queue.Empty):
            self._handle(self._events.get(timeout=max(0, wait)))
            for _ in range(self._events.qsize()):
                self._handle(self._events.get_nowait())

    def _handle(self, event: list[InboxItem] | Callable[[], None]) -> None:
        if callable(event):
            event()
            return
        for item in event:
            if isinstance(item, Received):
                self._jobs.receive(item)
            elif isinstance(item, ReceiveFailure):
                hit = (s for s in self._jobs.by_id.values() if item.job_id in (s.id, None))
                self._fail(item.error, hit)
            else:
                self._auditor.finish(item)

    def _talk_to_redis(self) -> None:
        jobs = self._jobs
        self._follow_ups.sweep()  # Their deadlines hold while Redis is away too.
        if is_busy := bool(jobs.backlog or jobs.by_id):
            self._last_busy = time.monotonic()
        try:
            is_urgent = jobs.needs_recall or (is_busy and not self._has_budget)
            if is_urgent or time.monotonic() >= self._next_heartbeat:
                self._heartbeat()
            jobs.backlog.admit(len(self.workers), self._try_to_open)
            if jobs.outbox:
                jobs.outbox.send_batch()
                self._no_redis.end()
        except RedisUnavailable as error:
            self.is_connected = False
            self._note_outage(self._no_redis, error if is_busy else None)
            time.sleep(_RETRY_SECONDS)
        else:
            self._note_outage(self._no_inbox, self._inbox.error if is_busy else None)

    def _try_to_open(self, submission: Submission) -> bool:
        """Opens a job from the backlog, unless it must wait for room for its blobs."""
        jobs, lane = self._jobs, submission.lane
        with self._lock:
            # A lane with nothing open must not wait for room that long tasks in another hold.
            may_wait = jobs.backlog.open_by_lane[lane] > 0
            if submission.is_withdrawn or not jobs.blobs.admit(submission, may_wait=may_wait):
                return False
            submission.is_admitted = True
        if lane not in jobs.lanes:
            self._next_heartbeat = 0  # That finds out whether any worker serves the lane.
        if lane == TILES and not may_wait:
            jobs.tiles_moved = time.monotonic()
        jobs.open(submission)
        return True

    def _heartbeat(self) -> None:
        """Renews the master's keys, and acts on what Redis says of its jobs and of the workers."""
        jobs, mark = self._jobs, MARK + new_id().encode()
        # The share of the budget outlasts the short pauses between the calls of a loop.
        is_busy = time.monotonic() - self._last_busy < _IDLE_HEARTBEAT_SECONDS
        room = self._budget, jobs.blobs.stored, self._budget if is_busy else jobs.blobs.stored
        records = jobs.telemetry.records(
            jobs.by_id.values(), len(jobs.backlog) + len(self._follow_ups.by_id)
        )
        must_wait = " ".join(s.id for s in jobs.by_id.values() if not s.job.policy.may_be_stolen)
        arguments = self.id, mark, int(jobs.needs_recall), *room, *self._lists(), *records
        reply = self._connection.run("master_heartbeat", *arguments, must_wait)
        was_known, has_live, jobs.blobs.granted, queued, now, watched, *job_ids, workers = reply
        leased, revoked, vanished, recalled = (
            {job_id.decode(errors="replace") for job_id in ids} for ids in job_ids
        )

        if jobs.needs_recall or not jobs.by_id:
            jobs.pins.clear()
        self.is_connected, self._has_budget, jobs.needs_recall = True, is_busy, False
        pause = _BUSY_HEARTBEAT_SECONDS if is_busy else _IDLE_HEARTBEAT_SECONDS
        self._next_heartbeat = time.monotonic() + pause
        if not jobs.outbox:
            self._no_redis.end()
        jobs.telemetry.note_heartbeat(now, is_watched=bool(watched))
        jobs.blobs.evict(republish=not has_live)
        for job_id in () if was_known else jobs.sent:
            jobs.by_id[job_id].retries += 1
        jobs.take_back(revoked, vanished)
        self._auditor.begin(mark, leased, queued, recalled)
        self._note_workers(roster.parse(self.address.key, workers))
        self._ask_for_relief(leased)
        POOL.trim()

    def _lists(self) -> tuple[str, str]:
        """Returns the lanes and the pins that may hold our jobs, as the scripts take them."""
        return " ".join(self._jobs.lanes), " ".join(self._jobs.pins)

    def _note_workers(self, everyone: list[roster.Worker]) -> None:
        """Updates `workers`, and fails the jobs that none of them will ever take."""
        jobs = self._jobs
        self.workers = [w for w in everyone if w.protocol == PROTOCOL and not w.failure]
        jobs.blobs.note_workers(self.workers, is_at_center=self.is_at_center)
        lanes = jobs.backlog.busy_lanes()
        for lane, error in self._availability.lanes_to_fail(lanes, self.workers, everyone):
            self._fail(error, (s for s in (*jobs.by_id.values(), *jobs.backlog) if s.lane == lane))

    def _ask_for_relief(self, leased: set[str]) -> None:
        """Tells the supervisors when tiles wait because long tasks hold every worker."""
        jobs = self._jobs
        has_tiles = any(s.lane == TILES and s.job.policy.may_be_stolen for s in jobs.by_id.values())
        if not has_tiles or any(job_id.startswith(TILE_FAMILY) for job_id in leased):
            jobs.tiles_moved = time.monotonic()
        elif time.monotonic() - jobs.tiles_moved > _STARVING_SECONDS:
            # It lasts until each supervisor's next heartbeat, which is a second away at most.
            jobs.outbox.add(lambda: ("SET", self._connection.keys("starving"), 1, "PX", 1500))

    def _note_outage(self, outage: Outage, error: RedisUnavailable | None) -> None:
        """Fails every job once there is no more point in waiting for Redis."""
        if error is None:
            outage.end()
        elif isinstance(error, CommandRefused) or outage.has_expired(error):
            self._fail(error)

    def _fail(self, error: Error, which: Iterable[Submission] | None = None) -> None:
        """Fails these jobs, or else all that have no answer."""
        jobs = self._jobs
        jobs.fail([*jobs.by_id.values(), *jobs.backlog] if which is None else list(which), error)
