"""The master's end of the queue: each submitted job is answered exactly once.

One thread owns all state, and other threads post calls to it. A job is *waiting* until there is
room for it in Redis, and from then on *open*.

Recovery has a single mechanism, the audit. Each heartbeat counts what Redis holds and, in the same
script, pushes a mark through the inbox. When the mark arrives, every job sent before it must be
answered, leased or queued. If some are not, the queue is recalled and sent again. That covers
broken connections, evicted keys, a restarted server and a master that slept past its keys' expiry.
"""

import contextlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.availability import Availability
from add_package.broker.backlog import Backlog
from add_package.broker.blob_store import BlobStore, read_budget
from add_package.broker.connection import Command, CommandRefused, RedisConnection
from add_package.broker.inbox import Inbox, Message
from add_package.broker.jobs import INLINE_BYTES, MARK, TILE_FAMILY, Job, Result, to_worker
from add_package.broker.keys import PROTOCOL
from add_package.broker.lanes import TILES
from add_package.broker.outage import Outage, configured_wait
from add_package.broker.outbox import Outbox
from add_package.broker.telemetry import TelemetryCollector
from add_package.broker.transport import Transport
from add_package.errors import Error, RedisUnavailable, ShutDown, TimeLimit, WorkerError, WorkerLost
from add_package.wire.limits import RECORD_BYTES
from add_package.wire.signing import new_id, seal

# A closed lid is not a job's fault, so this limit is apart from the one on crashes, and higher.
_MAX_HOSTS_LOST = 10
_BUSY_HEARTBEAT_SECONDS, _IDLE_HEARTBEAT_SECONDS, _RETRY_SECONDS = 0.25, 2.0, 0.2
# Tiles that no worker has touched for this long ask the hosts for relief workers.
_STARVING_SECONDS = 2.0
# For an answer from the queue's thread, which may be waiting for a Redis that is gone.
_ANSWER_SECONDS = 2.0


class _Audit(NamedTuple):
    mark: bytes
    # The jobs that were sent and not leased at the time, each with the number of that sending.
    unleased: dict[str, int]
    queued: int
    # Those that this heartbeat took out of the lists, and that so have not run.
    recalled: set[str]


class MasterQueue(Transport):
    def __init__(self, address: Address) -> None:
        self.address, self.is_at_center = address, address.is_loopback
        self.id = new_id()
        # As of the latest heartbeat: the workers of this version, and whether Redis answered.
        self.workers: list[roster.Worker] = []
        self.is_connected = True
        self._pid = os.getpid()
        self._connection = RedisConnection(address, timeout=8)
        self._outbox = Outbox(self._connection)
        self._store = BlobStore(self._connection, self._outbox, self.id)
        self._no_redis, self._availability = Outage(configured_wait()), Availability(address)
        self._no_inbox = Outage(configured_wait())
        self._telemetry = TelemetryCollector(address.key, self.id)
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._waiting = Backlog()
        self._open: dict[str, Job] = {}
        self._sent: dict[str, int] = {}
        self._sendings = 0
        self._lanes = {TILES: None}
        self._pins: set[str] = set()
        self._audits: deque[_Audit] = deque(maxlen=64)
        self._recall = self._reserved = False
        self._last_busy = self._next_heartbeat = self._tiles_moved = 0.0
        self._closed: Error | None = None
        # Orders submitting with closing, and admitting with retracting.
        self._lock = threading.RLock()

        self._connection.check_commands()
        self._budget = read_budget(self._connection)
        self._heartbeat()
        self._inbox = Inbox(
            address,
            self.id,
            on_items=lambda items: self._calls.put(partial(self._receive, items)),
            on_failure=lambda *failure: self._calls.put(partial(self._fail_to_receive, *failure)),
        )
        self._thread = threading.Thread(target=self._serve, name="add_package queue", daemon=True)
        self._thread.start()

    @property
    def host_cache(self) -> str | None:
        """The folder in which workers on this computer may leave large results."""
        host_cache = self._store.host_cache
        return str(host_cache.folder) if host_cache else None

    def submit(self, job: Job) -> None:
        if os.getpid() != self._pid:
            raise Error("A cluster does not survive a fork. Call ap.connect() in this process.")
        with self._lock:
            if self._closed:
                raise type(self._closed)(str(self._closed))
            self._calls.put(partial(self._waiting.add, job, threading.get_ident()))

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Running or not. Their `on_done` may still be called for a moment."""
        self._calls.put(partial(self._withdraw, list(jobs)))

    def retract(self, jobs: Iterable[Job]) -> list[Job]:
        """Cancels those that no worker has taken, and returns them: they will never run."""
        unsent, admitted = list[Job](), list[Job]()
        with self._lock:
            for job in jobs:
                job.is_withdrawn |= not job.is_admitted
                (admitted if job.is_admitted else unsent).append(job)
        return unsent + self._ask(self._retract, admitted)

    def is_running(self, job: Job) -> bool:
        return job.is_admitted and bool(self._ask(self._leased, [job]))

    def _ask(self, choose: Callable[[list[Job]], list[Job]], jobs: list[Job]) -> list[Job]:
        """Has the queue's thread choose among the open ones. While Redis is away, none is."""
        # The garbage collector may call on the queue's own thread.
        if not jobs or self._closed or threading.current_thread() is self._thread:
            return []
        answer: Future[list[Job]] = Future()

        def call() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(choose([job for job in jobs if job.id in self._open]))
                except RedisUnavailable:
                    answer.set_result([])

        self._calls.put(call)
        with contextlib.suppress(TimeoutError):
            return answer.result(_ANSWER_SECONDS)
        return [] if answer.cancel() else answer.result()

    def close(self) -> None:
        """Fails the unanswered jobs, and frees this master's keys."""
        self._refuse(
            ShutDown("The cluster was shut down. Open another with ap.local() or ap.connect().")
        )
        self._calls.put(lambda: None)
        if threading.current_thread() is not self._thread:  # The garbage collector may call.
            self._thread.join()

    def _refuse(self, reason: Error) -> None:
        with self._lock:
            self._closed = self._closed or reason

    def _serve(self) -> None:
        try:
            while not self._closed:
                self._run_calls(0 if self._outbox else self._next_heartbeat - time.monotonic())
                self._talk_to_redis()
        except Exception as error:
            self._refuse(Error(f"The master's queue failed: {error!r}. Please report this."))
            raise
        finally:
            self._inbox.close()
            self._run_calls(0)
            self._fail_all(self._closed or Error("The master's queue was interrupted."))
            with contextlib.suppress(RedisUnavailable):
                last_words = self._telemetry.report((), 0, is_last=True)
                self._connection.run("master_leave", self.id, *self._lists(), last_words)
            self._connection.close()

    def _run_calls(self, wait: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=max(0, wait))()
            for _ in range(self._calls.qsize()):
                self._calls.get_nowait()()

    def _talk_to_redis(self) -> None:
        busy = bool(self._waiting or self._open)
        if busy:
            self._last_busy = time.monotonic()
        try:
            if time.monotonic() >= self._next_heartbeat or (busy and not self._reserved):
                self._heartbeat()
            self._waiting.admit(len(self.workers), self._try_to_open)
            if self._outbox:
                self._outbox.send_some()
                self._no_redis.end()
        except RedisUnavailable as error:
            self.is_connected = False
            self._note_outage(self._no_redis, error if busy else None)
            time.sleep(_RETRY_SECONDS)
        else:
            self._note_outage(self._no_inbox, self._inbox.error if busy else None)

    def _note_outage(self, outage: Outage, error: RedisUnavailable | None) -> None:
        """Fails every job once waiting for Redis has no more point."""
        if error is None:
            outage.end()
        elif isinstance(error, CommandRefused) or outage.is_hopeless(error):
            self._fail_all(error)

    def _try_to_open(self, job: Job) -> bool:
        with self._lock:
            # A lane with nothing open must not wait for room that long tasks in another hold.
            may_wait = self._waiting.open[job.lane] > 0
            if job.is_withdrawn or not self._store.admit(job, may_wait=may_wait):
                return False
            job.is_admitted = True
        if job.lane not in self._lanes:
            self._lanes[job.lane], self._next_heartbeat = None, 0  # Can any worker serve it?
        if job.lane == TILES and not may_wait:
            self._tiles_moved = time.monotonic()
        if job.tile_map:
            self._telemetry.tile_map = job.tile_map
        self._open[job.id] = job
        self._send(job)
        return True

    def _record(self, job: Job) -> bytes:
        blobs = (blob for blob in job.inputs if blob.ref.size <= INLINE_BYTES)
        inline = {blob.ref.digest: blob.chunk(0) for blob in blobs}
        body = {"kind": job.kind, "body": job.body, "inline": inline}
        return seal(self.address.key, to_worker(self.id), job.id, body)

    def _list(self, job: Job) -> str:
        if job.pin:
            return self._connection.keys("pinned", master=self.id, worker=job.pin)
        return self._connection.keys("lane", master=self.id, lane=job.lane)

    def _lists(self) -> tuple[str, str]:
        """All that may hold our jobs, as scripts take them: the lanes, and the pins."""
        return " ".join(self._lanes), " ".join(self._pins)

    def _send(self, job: Job, *, first: bool = False) -> None:
        def push() -> Command | None:
            if job.id not in self._open or job.id in self._sent:
                return None
            if len(record := self._record(job)) > RECORD_BYTES:
                self._fail([job], Error(f"{job.name} names too many stored values. Store fewer."))
                return None
            job.bytes_sent += len(record)
            if not job.may_have_run:
                job.sent_at = time.perf_counter()
            self._sendings += 1
            self._sent[job.id] = self._sendings
            if job.pin:
                self._pins.add(job.pin)
            return "LPUSH" if first else "RPUSH", self._list(job), record

        self._sent.pop(job.id, None)
        self._outbox.add(push, repeatable=False)

    def _retry(self, job: Job) -> None:
        job.retries += 1
        job.may_have_run = True
        self._send_again(job)

    def _send_again(self, job: Job) -> None:
        if job.may_be_stolen:
            job.pin = None
        self._send(job, first=True)

    def _heartbeat(self) -> None:
        # The reservation outlasts the short pauses between the calls of a loop.
        busy = time.monotonic() - self._last_busy < _IDLE_HEARTBEAT_SECONDS
        mark, stored = MARK + new_id().encode(), self._store.stored
        room = self._budget, stored, self._budget if busy else stored
        report = self._telemetry.report(self._open.values(), len(self._waiting))
        must_wait = " ".join(job.id for job in self._open.values() if not job.may_be_stolen)
        arguments = self.id, mark, int(self._recall), *room, *self._lists(), report, must_wait
        reply = self._connection.run("master_heartbeat", *arguments)
        self.is_connected = True
        was_known, has_live, self._store.granted, queued, watched_at, *job_ids, workers = reply
        self._telemetry.note_watcher(watched_at)
        held, revoked, vanished, recalled = (
            {i.decode(errors="replace") for i in ids} for ids in job_ids
        )
        if self._recall or not self._open:
            self._pins.clear()
        self._recall, self._reserved = False, busy
        pause = _BUSY_HEARTBEAT_SECONDS if busy else _IDLE_HEARTBEAT_SECONDS
        self._next_heartbeat = time.monotonic() + pause
        if not self._outbox:
            self._no_redis.end()

        self._store.tidy(republish=not has_live)
        if not was_known:
            for job_id in self._sent:
                self._open[job_id].retries += 1
        for job_id in sorted((revoked | vanished) & self._sent.keys(), reverse=True):
            job = self._open[job_id]
            job.hosts_lost += job_id in vanished
            if job.hosts_lost < _MAX_HOSTS_LOST:
                self._retry(job)
            else:
                text = f"{job.name} was {job.hosts_lost} times on a host that then fell silent."
                self._finish(job, WorkerLost(f"{text} {job.advice}"))
        unleased = {job_id: number for job_id, number in self._sent.items() if job_id not in held}
        self._audits.append(_Audit(mark, unleased, queued, recalled))
        everyone = roster.parse(self.address.key, workers, with_failed=True)
        self.workers = [w for w in everyone if w.protocol == PROTOCOL and not w.failure]
        self._store.note_workers(self.workers, is_at_center=self.address.is_loopback)
        for lane, error in self._availability.hopeless(self._waiting.lanes(), everyone):
            self._fail_all(error, lane)
        self._watch_tiles(held)

    def _watch_tiles(self, held: set[str]) -> None:
        has_tiles = any(job.lane == TILES and job.may_be_stolen for job in self._open.values())
        if not has_tiles or any(i.startswith(TILE_FAMILY) for i in held):
            self._tiles_moved = time.monotonic()
        elif time.monotonic() - self._tiles_moved > _STARVING_SECONDS:
            self._outbox.add(lambda: ("SET", self._connection.keys("starving"), 1, "PX", 1500))

    def _audit(self, mark: bytes) -> None:
        audit = next((audit for audit in self._audits if audit.mark == mark), None)
        if audit is None:
            return
        self._audits.remove(audit)
        unanswered = [
            key for key, number in audit.unleased.items() if self._sent.get(key) == number
        ]
        if audit.queued == 0:
            for job_id in unanswered:
                self._open[job_id].may_have_run |= job_id not in audit.recalled
                self._send(self._open[job_id])
        elif len(unanswered) > audit.queued:
            self._recall, self._next_heartbeat = True, 0

    def _receive(self, items: list[Message | bytes]) -> None:
        for item in items:
            if isinstance(item, bytes):
                self._audit(item)
            else:
                self._heed(item)

    def _heed(self, message: Message) -> None:
        job, body = self._open.get(message.job_id), message.body
        if job is None:
            return  # A duplicate, or cancelled.
        match body["type"]:
            case "want":
                self._store.serve(job, body["token"], body["chunks"])
            case "done":
                name, worker_id = body["worker"]
                result = Result(name, worker_id, body["body"], message.payload, message.size)
                self._finish(job, result)
            case "failed":
                text = f"{job.name} failed on worker {body['worker'][0]}:\n\n{body['traceback']}"
                self._finish(job, WorkerError(text))
            case "returned":
                self._send_again(job)
            case "overran":
                text = f"{job.name} was stopped on {body['worker'][0]}: it {body['cause']}."
                self._finish(job, TimeLimit(text))
            case "crashed" if body["token"] not in job.crashes:
                job.crashes[body["token"]] = f"{body['worker'][0]} {body['cause']}"
                if len(job.crashes) < job.max_crashes:
                    self._retry(job)
                else:
                    causes = "; ".join(dict.fromkeys(job.crashes.values()))
                    times = "once" if job.max_crashes == 1 else f"{job.max_crashes} times"
                    text = f"{job.name} took down its worker {times}: {causes}. {job.advice}"
                    self._finish(job, WorkerLost(text))

    def _close_job(self, job: Job) -> None:
        if self._open.pop(job.id, None):
            self._sent.pop(job.id, None)
            self._store.release(job)
            self._waiting.note_closed(job)

    def _finish(self, job: Job, outcome: Result | Error) -> None:
        if job.lane == TILES:
            self._tiles_moved = time.monotonic()
        self._close_job(job)
        if self._telemetry.is_watched:
            self._telemetry.note(job, outcome)
        job.on_done(job, outcome)

    def _leased(self, jobs: list[Job]) -> list[Job]:
        key = self._connection.keys("leases", master=self.id)
        return [job for job in jobs if self._connection.call("HGET", key, job.id)]

    def _retract(self, jobs: list[Job]) -> list[Job]:
        jobs = [job for job in jobs if not job.may_have_run]
        sent = [job for job in jobs if job.id in self._sent]
        removed = self._connection.send([("LREM", self._list(j), 0, self._record(j)) for j in sent])
        taken = {job for job, count in zip(sent, removed, strict=True) if not count}
        jobs = [job for job in jobs if job not in taken]
        for job in jobs:
            job.is_withdrawn = True
            self._close_job(job)
        return jobs

    def _withdraw(self, jobs: list[Job]) -> None:
        if sent := [job.id for job in jobs if job.id in self._sent]:
            self._outbox.add(
                lambda: ("HDEL", self._connection.keys("leases", master=self.id), *sent)
            )
            self._recall, self._next_heartbeat = True, 0
        for job in jobs:
            job.is_withdrawn = True
            self._close_job(job)

    def _fail_to_receive(self, job_id: str | None, error: Error) -> None:
        self._fail([job for job in self._open.values() if job_id in (job.id, None)], error)

    def _fail_all(self, error: Error, lane: str | None = None) -> None:
        jobs = (*self._open.values(), *self._waiting)
        self._fail([job for job in jobs if lane in (job.lane, None)], error)

    def _fail(self, jobs: list[Job], error: Error) -> None:
        self._withdraw(jobs)
        if jobs and self._telemetry.is_watched and not self._closed:
            self._telemetry.note(jobs[0], error)
        for job in jobs:
            job.on_done(job, type(error)(str(error)))  # Raising one object twice mixes tracebacks.
