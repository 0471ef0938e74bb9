"""Runs a tile job as a plain function, on a worker of another system such as Dask."""

import multiprocessing
import os
import socket
import threading
import time
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch

from add_package.broker.messages import Times
from add_package.execution.messages import TileJob
from add_package.execution.tile_handler import TileHandler
from add_package.tasks import context
from add_package.wire.blob import Ref
from add_package.wire.packing import pack, unpack
from add_package.worker.devices import Device, open_device
from add_package.worker.handler import JobInputs
from add_package.worker.memory_share import MemoryShare

# The other system manages the memory. Our handler caches weights in a quarter of this figure.
_MEMORY_BYTES = 8 << 30


class _MissingBlob(Exception):
    pass


class _GivenInputs(JobInputs):
    """The blobs that came with the call, by digest."""

    def __init__(self, digests: bytes, blobs: list[Any]) -> None:
        self._blobs = {digests[32 * i : 32 * i + 32]: blob for i, blob in enumerate(blobs)}

    def fetch(self, refs: Iterable[Ref]) -> dict[Ref, memoryview]:
        try:
            return {ref: memoryview(bytearray(self._blobs[ref.digest])) for ref in refs}
        except KeyError:
            raise _MissingBlob from None


def own_device() -> Device:
    """Opens the device of this process of the other system."""
    if type(multiprocessing.current_process()).__name__ == "ForkProcess":
        torch.set_num_threads(1)  # OpenMP would wait for threads that the fork has left behind.
    name = str(context.device())
    return Device(name) if name == "cpu" else open_device(name)[0]


def own_process() -> str:
    """Returns a name for this process."""
    return f"{socket.gethostname()}-{os.getpid()}"


@cache
def _handler() -> TileHandler:
    device = own_device()
    return TileHandler(device, MemoryShare(device, _MEMORY_BYTES), keeps_state=False)


def run_tile(packed: bytes, digests: bytes, blobs: list[Any]) -> tuple[str, bytes, Any] | None:
    """Returns the worker's name, the packed result with its `Times`, and the payload.

    It returns None if this worker lacks the weights. The job and the result are bytes, so that
    the other system's scheduler does not look into them.
    """
    started, job, handler = time.perf_counter(), unpack(packed, TileJob), _handler()
    try:
        prepared = handler.prepare(job, _GivenInputs(digests, blobs))
    except _MissingBlob:
        return None
    fetched = time.perf_counter()
    result, payload = handler.compute(job, prepared)
    computed = time.perf_counter()
    data = handler.encode(payload).join().obj if payload else b""
    times = Times(started, fetched, fetched, computed, computed, time.perf_counter())
    name = f"{own_process()}-{threading.current_thread().name}"
    return name, pack((result, times)), data
