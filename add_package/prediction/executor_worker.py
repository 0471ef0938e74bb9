"""Computes one batch of a `predict` as a plain function, on a worker of a system such as Dask."""

import os
import socket
import threading
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from add_package.data import rng
from add_package.prediction.local_function import PurityCheck
from add_package.replication import device_names, function_payload
from add_package.replication.batches import autocast_to
from add_package.tasks import context
from add_package.tiling import precision
from add_package.wire import pickling
from add_package.worker.devices import Device, open_device


class Parcel(NamedTuple):
    """All that such a worker needs for one call. The first three are pickles."""

    function: bytes
    tensors: bytes
    dataset: bytes
    # The large arrays that the data set's pickle leaves out.
    tables: list[Any]
    is_batched: bool
    # Files that the worker must have, since their lack might pass for an empty sample.
    required: list[str]
    precision: tuple[Any, ...]
    dtypes: frozenset[torch.dtype]
    autocast: torch.dtype | None
    master_device: torch.device
    master_pid: int


class Answer(NamedTuple):
    """What has come of one batch."""

    worker: str
    # The function's result, pickled.
    result: bytes
    # What the function has changed, and whether it has drawn random numbers.
    side_effects: list[str]
    has_drawn: bool


class _Copy:
    """The function and the data set of one call, for one thread."""

    def __init__(self, call: str, packed: bytes) -> None:
        parcel: Parcel = pickling.loads(bytearray(packed))
        self.call, self._parcel, name = call, parcel, str(context.device())
        for file in parcel.required:
            Path(file).stat()
        device = Device(name) if name == "cpu" else open_device(name)[0]
        self._device = device = device.for_dtypes(parcel.dtypes)
        slots = function_payload.load_tensors(bytearray(parcel.tensors), device.torch)[1]
        with rng.seeded(int.from_bytes(os.urandom(7))):
            self._dataset, self._collate, initialize, *_ = pickling.loads(
                bytearray(parcel.dataset), parcel.tables.__getitem__
            )
            self._function, _ = function_payload.load_function(
                bytearray(parcel.function), slots, device.torch, None
            )
        if initialize:
            initialize(0)
        reached = self._function.reached()
        self._redirect = device_names.follow_worker(reached, parcel.master_device, device.torch)
        self._purity = PurityCheck(self._function)

    def compute(self, indices: Any) -> Answer:
        parcel, device = self._parcel, self._device
        sampling: dict[str, Any] = {"batch_sampler": [indices]}
        if not parcel.is_batched:
            sampling = {"sampler": [indices], "batch_size": None}
        loader = DataLoader(
            self._dataset, **sampling, collate_fn=self._collate, generator=torch.Generator()
        )
        precision.apply(parcel.precision, is_gpu=device.is_gpu)
        with self._purity.noting_draws():
            (batch,) = loader
            with device.computing(), self._redirect(), autocast_to(parcel.autocast, device.torch):
                result = self._function(batch)
        name = f"{socket.gethostname()}-{os.getpid()}-{threading.current_thread().name}"
        pickled = b"".join(pickling.dumps(result, is_reply=True).buffers)
        # A thread of the master cannot tell its own draws from those of the user's loop.
        has_drawn = self._purity.has_drawn and os.getpid() != parcel.master_pid
        return Answer(name, pickled, self._purity.changed()[:20], has_drawn)


# Each thread keeps the copy of the latest call, since a data set may not be shared between threads.
_kept = threading.local()


def compute_batch(call: str, indices: bytes, parcel: bytes | None) -> Answer | None:
    """Returns None if this worker lacks the call's parcel.

    The indices are pickled, so that the other system's scheduler does not look into them.
    """
    if not (getattr(_kept, "copy", None) and _kept.copy.call == call):
        if parcel is None:
            return None
        _kept.copy = None  # Its memory is free for the next.
        _kept.copy = _Copy(call, parcel)
    return _kept.copy.compute(pickling.loads(bytearray(indices)))
