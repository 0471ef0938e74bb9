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
from functools import partial
from typing import NamedTuple

from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.inbox import Inbox, Message
from add_package.broker.jobs import INLINE_BYTES, MARK, Job, Result, to_worker
from add_package.broker.keys import PROTOCOL
from add_package.broker.link import Command, Link, expiring
from add_package.broker.outage import Outage, configured_wait
from add_package.broker.outbox import Outbox
from add_package.broker.store import BlobStore, read_budget
from add_package.errors import Error, NoWorkers, RedisUnavailable, WorkerError, WorkerLost
from add_package.wire.signing import new_id, seal

MAX_CRASHES = 5
_MAX_OPEN_JOBS = 1024
_BUSY_HEARTBEAT_SECONDS, _IDLE_HEARTBEAT_SECONDS, _RETRY_SECONDS = 0.25, 2.0, 0.2


class _Audit(NamedTuple):
    mark: bytes
    # The jobs that were sent and not leased at the time, each with the number of that sending.
    unleased: dict[str, int]
    queued: int


class MasterQueue:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.id = new_id()
        # As of the latest heartbeat.
        self.workers: list[roster.Worker] = []
        self._pid = os.getpid()
        self._link = Link(address, timeout=8)
        self._outbox = Outbox(self._link)
        self._store = BlobStore(self._link, self._outbox, self.id)
        self._no_redis, self._no_workers = Outage(configured_wait()), Outage(configured_wait())
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._waiting: deque[Job] = deque()
        self._open: dict[str, Job] = {}
        self._sent: dict[str, int] = {}
        self._sendings = 0
        self._pins: set[str] = set()
        self._audits: deque[_Audit] = deque(maxlen=64)
        self._recall = self._reserved = False
        self._last_busy = self._next_heartbeat = 0.0
        self._closed: Error | None = None
        self._closing = threading.Lock()

        self._budget = read_budget(self._link)
        self._heartbeat()
        self._inbox = Inbox(
            address,
            self.id,
            on_message=lambda message: self._calls.put(partial(self._receive, message)),
            on_mark=lambda mark: self._calls.put(partial(self._audit, mark)),
            on_failure=lambda error: self._calls.put(partial(self._fail_all, error)),
        )
        self._thread = threading.Thread(target=self._serve, name="add_package queue", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        if os.getpid() != self._pid:
            raise Error("A cluster does not survive a fork. Call ap.connect() in this process.")
        with self._closing:
            if self._closed:
                raise Error(str(self._closed))
            self._calls.put(partial(self._waiting.append, job))

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Their `on_done` may still be called for a moment."""
        self._calls.put(partial(self._withdraw, list(jobs)))

    def close(self) -> None:
        """Fails the unanswered jobs, and frees this master's keys."""
        self._refuse(
            Error("The cluster was shut down. Open another with ap.local() or ap.connect().")
        )
        self._calls.put(lambda: None)
        if threading.current_thread() is not self._thread:  # The garbage collector may call.
            self._thread.join()

    def _refuse(self, reason: Error) -> None:
        with self._closing:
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
                self._link.run("master_leave", self.id, *self._pins)
            self._link.close()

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
            while self._waiting and len(self._open) < _MAX_OPEN_JOBS:
                if not self._store.admit(self._waiting[0]):
                    break
                job = self._waiting.popleft()
                self._open[job.id] = job
                self._send(job)
            if self._outbox:
                self._outbox.send_some()
                self._no_redis.end()
        except RedisUnavailable as error:
            if not busy:
                self._no_redis.end()
            elif self._no_redis.is_hopeless(error):
                self._fail_all(error)
            time.sleep(_RETRY_SECONDS)

    def _send(self, job: Job, *, first: bool = False) -> None:
        def push() -> list[Command]:
            if job.id not in self._open:
                return []
            small = [blob for blob in job.inputs if blob.ref.size <= INLINE_BYTES]
            inline = {blob.ref.digest: blob.chunk(0) for blob in small}
            body = {"kind": job.kind, "body": job.body, "inline": inline}
            record = seal(self.address.key, to_worker(self.id), job.id, body)
            job.bytes_sent += len(record)
            self._sendings += 1
            self._sent[job.id] = self._sendings
            key = self._link.keys("queue", master=self.id)
            if job.pin:
                self._pins.add(job.pin)
                key = self._link.keys("pinned", master=self.id, worker=job.pin)
            return expiring(("LPUSH" if first else "RPUSH", key, record))

        self._sent.pop(job.id, None)
        self._outbox.add(push, repeatable=False)

    def _retry(self, job: Job) -> None:
        job.retries += 1
        job.pin = None
        self._send(job, first=True)

    def _heartbeat(self) -> None:
        # The reservation outlasts the short pauses between the calls of a loop.
        busy = time.monotonic() - self._last_busy < _IDLE_HEARTBEAT_SECONDS
        mark, stored = MARK + new_id().encode(), self._store.stored
        arguments = [
            mark,
            int(self._recall),
            self._budget,
            stored,
            self._budget if busy else stored,
        ]
        reply = self._link.run("master_heartbeat", self.id, *arguments, *self._pins)
        was_known, has_live, self._store.granted, queued, leased, revoked, workers = reply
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
        for job_id in map(bytes.decode, revoked):
            if job_id in self._sent:
                self._retry(self._open[job_id])
        held = set(map(bytes.decode, leased))
        unleased = {job_id: number for job_id, number in self._sent.items() if job_id not in held}
        self._audits.append(_Audit(mark, unleased, queued))
        self.workers = roster.parse(self.address.key, workers)
        self._check_workers()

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
                self._send(self._open[job_id])
        elif len(unanswered) > audit.queued:
            self._recall, self._next_heartbeat = True, 0

    def _check_workers(self) -> None:
        if not (self._open or self._waiting) or any(w.protocol == PROTOCOL for w in self.workers):
            self._no_workers.end()
            return
        others = "".join(
            f" {worker.name} speaks protocol {worker.protocol}, and this program {PROTOCOL}: "
            "install the same version of add_package on both."
            for worker in self.workers
        )
        advice = others or " Start some with init_compute.py, or use ap.local()."
        error = NoWorkers(f"The cluster at {self.address} has no live worker.{advice}")
        if self._no_workers.is_hopeless(error):
            self._fail_all(error)

    def _receive(self, message: Message) -> None:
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
                text = f"A job failed on worker {body['worker'][0]}:\n\n{body['traceback']}"
                self._finish(job, WorkerError(text))
            case "returned":
                job.pin = None
                self._send(job, first=True)
            case "crashed":
                job.crashes.append(f"{body['worker'][0]} {body['cause']}")
                if len(job.crashes) < MAX_CRASHES:
                    self._retry(job)
                else:
                    causes = "; ".join(dict.fromkeys(job.crashes))
                    text = f"A job took down its worker {MAX_CRASHES} times: {causes}."
                    self._finish(job, WorkerLost(f"{text} If memory ran out, use a smaller tile."))

    def _close_job(self, job: Job) -> None:
        self._open.pop(job.id, None)
        self._sent.pop(job.id, None)
        self._store.release(job)

    def _finish(self, job: Job, outcome: Result | Error) -> None:
        self._close_job(job)
        job.on_done(job, outcome)

    def _withdraw(self, jobs: list[Job]) -> None:
        gone = set(jobs)
        kept = [job for job in self._waiting if job not in gone]
        self._waiting.clear()
        self._waiting.extend(kept)
        if sent := [job.id for job in jobs if job.id in self._sent]:
            self._outbox.add(lambda: [("HDEL", self._link.keys("leases", master=self.id), *sent)])
            self._recall, self._next_heartbeat = True, 0
        for job in jobs:
            self._close_job(job)

    def _fail_all(self, error: Error) -> None:
        jobs = [*self._open.values(), *self._waiting]
        self._withdraw(jobs)
        for job in jobs:
            job.on_done(job, error)
