"""A tile job as a plain function, for the workers of another system."""

import os
import socket
import threading
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

from add_package.broker.jobs import Job, Times
from add_package.broker.worker_queue import Claim
from add_package.execution.tile_handler import TileJobs
from add_package.tasks import context
from add_package.wire.blob import Ref
from add_package.wire.packing import pack
from add_package.wire.packing import unpack as unpack
from add_package.worker.devices import Device

_WEIGHTS_BYTES = 2 << 30


class _Lacking(Exception):
    pass


def pack_job(job: Job) -> bytes:
    """As bytes, so that no scheduler looks into it."""
    return pack(job.body)


@cache
def _jobs() -> TileJobs:
    return TileJobs(
        Device(str(context.device())),
        4 * _WEIGHTS_BYTES,
        lambda _, fetch, refs: fetch(refs),
        keeps_tiles=False,
    )


def run_tile(body: bytes, digests: bytes, blobs: list[Any]) -> tuple[str, bytes, Any] | None:
    """The worker's name, and the result's body and payload. None if it lacks the weights."""
    given = {digests[32 * i : 32 * i + 32]: blob for i, blob in enumerate(blobs)}

    def fetch(refs: Iterable[Ref]) -> dict[Ref, memoryview]:
        try:
            return {ref: memoryview(bytearray(given[ref.digest])) for ref in refs}
        except KeyError:
            raise _Lacking from None

    started = time.perf_counter()
    try:
        compute = _jobs().prepare_tile(Claim("", "", "", "tile", unpack(body)), fetch)
    except _Lacking:
        return None
    fetched = time.perf_counter()
    finish = compute()
    computed = time.perf_counter()
    answer, payload = finish()
    assert payload
    times = Times(started, fetched, fetched, computed, computed, time.perf_counter())
    name = f"{socket.gethostname()}-{os.getpid()}-{threading.current_thread().name}"
    return name, pack({**answer, "times": times}), payload.join().obj
