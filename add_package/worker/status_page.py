"""A page of memory in which a worker tells its supervisor what it is doing.

It costs a job no system call, and can still be read after the worker has crashed.
"""

import contextlib
import json
import mmap
import struct
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Raw

from add_package.broker.messages import JobRecord
from add_package.broker.worker_queue import Claim

# This leaves room for the start-up report, whose error is cut to 1,000 characters.
PAGE_BYTES = 8192
_Activity = Literal["running", "fetching"]
_CLAIM = struct.Struct("16s16s16sd")  # master, job, token, time limit
_NO_CLAIM = b"", b"", b"", 0.0
# These are offsets in the page: of four numbers, of the report, and of two claims.
_BEATS, _JOBS_DONE, _HAS_REPORT, _MEMORY, _REPORT = 0, 8, 16, 24, 256
_CLAIMS = {"running": 64, "fetching": 128}


class StatusPage:
    """A mapping of the page's file. The worker writes it, and the supervisor reads it."""

    def __init__(self, fileno: int) -> None:
        self._page = mmap.mmap(fileno, PAGE_BYTES)

    def close(self) -> None:
        self._page.close()

    def beat(self) -> None:
        """Shows that the worker's threads still get the GIL."""
        self._count(_BEATS)

    def count_job(self) -> None:
        self._count(_JOBS_DONE)

    @property
    def beats(self) -> int:
        return self._read(_BEATS)

    @property
    def jobs_done(self) -> int:
        return self._read(_JOBS_DONE)

    @property
    def memory(self) -> int:
        """The bytes of its device that the worker may use at present."""
        return self._read(_MEMORY)

    def set_memory(self, size: int) -> None:
        struct.pack_into("Q", self._page, _MEMORY, size)

    def set_claim(self, activity: _Activity, claim: Claim | None) -> None:
        """Shows the job that is being run or fetched, which a crash would be blamed on."""
        fields = (*map(str.encode, claim[:3]), claim.record.time_limit) if claim else _NO_CLAIM
        _CLAIM.pack_into(self._page, _CLAIMS[activity], *fields)

    def claim(self, activity: _Activity) -> Claim | None:
        """Returns what `set_claim` has shown. Of its record, only the time limit is known."""
        *fields, limit = _CLAIM.unpack_from(self._page, _CLAIMS[activity])
        master, job_id, token = (field.rstrip(b"\0").decode() for field in fields)
        return Claim(master, job_id, token, JobRecord(Raw(), time_limit=limit)) if master else None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Shows the worker as idle while its job waits for a process that it watches itself.

        The supervisor would take a job that uses no CPU for one that hangs.
        """
        claim = self.claim("running")
        self.set_claim("running", None)
        try:
            yield
        finally:
            self.set_claim("running", claim)

    def report_start(self, **facts: Any) -> None:
        """Says once that the worker is ready and what it has found, or why it cannot start."""
        data = json.dumps(facts).encode()
        self._page[_REPORT : _REPORT + len(data)] = data
        self._count(_HAS_REPORT)

    def start_report(self) -> dict[str, Any]:
        """Returns the facts of `report_start`, which are empty until then."""
        return json.loads(self._page[_REPORT:].rstrip(b"\0")) if self._read(_HAS_REPORT) else {}

    def _read(self, offset: int) -> int:
        return struct.unpack_from("Q", self._page, offset)[0]

    def _count(self, offset: int) -> None:
        struct.pack_into("Q", self._page, offset, self._read(offset) + 1)
