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

PAGE_BYTES = 8192
_CLAIM = struct.Struct("16s16s16sd")  # master, job, token, time limit
_BEATS, _JOBS_DONE, _HAS_GREETING, _GREETING = 0, 8, 16, 256
_PLACES = {"running": 64, "fetching": 128}


class StatusPage:
    def __init__(self, fileno: int) -> None:
        self._page = mmap.mmap(fileno, PAGE_BYTES)

    def close(self) -> None:
        self._page.close()

    def beat(self) -> None:
        self._count(_BEATS)

    def count_job(self) -> None:
        self._count(_JOBS_DONE)

    @property
    def beats(self) -> int:
        return self._read(_BEATS)

    @property
    def jobs_done(self) -> int:
        return self._read(_JOBS_DONE)

    def set_claim(self, place: Literal["running", "fetching"], claim: Claim | None) -> None:
        claim = claim or Claim("", "", "")
        _CLAIM.pack_into(self._page, _PLACES[place], *map(str.encode, claim[:3]), claim.time_limit)

    def claim(self, place: Literal["running", "fetching"]) -> Claim | None:
        """Returns the claim that is in this place. Of its record, only the time limit is known."""
        *fields, limit = _CLAIM.unpack_from(self._page, _PLACES[place])
        master, job_id, token = (field.rstrip(b"\0").decode() for field in fields)
        return Claim(master, job_id, token, JobRecord(Raw(), time_limit=limit)) if master else None

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Shows the worker as idle while its job waits for a process that it watches itself. The
        supervisor would take a job that uses no CPU for one that hangs."""
        claim = self.claim("running")
        self.set_claim("running", None)
        try:
            yield
        finally:
            self.set_claim("running", claim)

    def greet(self, **facts: Any) -> None:
        """Once, when the worker is ready or knows that it cannot be."""
        data = json.dumps(facts).encode()
        self._page[_GREETING : _GREETING + len(data)] = data
        self._count(_HAS_GREETING)

    def greeting(self) -> dict[str, Any] | None:
        if not self._read(_HAS_GREETING):
            return None
        return json.loads(self._page[_GREETING:].rstrip(b"\0"))

    def _read(self, offset: int) -> int:
        return struct.unpack_from("Q", self._page, offset)[0]

    def _count(self, offset: int) -> None:
        struct.pack_into("Q", self._page, offset, self._read(offset) + 1)
