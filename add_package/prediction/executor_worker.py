"""Computes one batch of a `predict` as a plain function, on a worker of a system such as Dask."""

import os
import threading
from pathlib import Path
from typing import Any, NamedTuple

import torch

from add_package.data import rng
from add_package.execution.executor_worker import own_device, own_process
from add_package.prediction.local_function import PurityCheck
from add_package.prediction.messages import MAX_SIDE_EFFECTS
from add_package.replication import device_names, function_payload
from add_package.replication.batches import autocast_to
from add_package.replication.local_loading import loader_over
from add_package.tiling import precision
from add_package.wire import pickling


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
    master_process: str


class InMastersProcess(Exception):
    """The worker is a thread of the master, where a copy would replace the user's own variables."""


class Answer(NamedTuple):
    """What has come of one batch."""

    worker: str
    # The function's result, pickled.
    result: bytes
    # What the function has changed, and whether it has drawn random numbers.
    side_effects: list[str]
    has_drawn: bool


class _Copy:
    """The function and the data set of one call, for one process."""

    def __init__(self, call: str, packed: bytes, worker_id: int) -> None:
        parcel: Parcel = pickling.loads(bytearray(packed))
        if parcel.master_process == own_process():
            raise InMastersProcess
        self.call, self._parcel = call, parcel
        for file in parcel.required:
            Path(file).stat()
        self._device = device = own_device().for_dtypes(parcel.dtypes)
        slots = function_payload.load_tensors(bytearray(parcel.tensors), device.torch)[1]
        with rng.seeded(seed := int.from_bytes(os.urandom(7))):
            self._dataset, self._collate, initialize, *_ = pickling.loads(
                bytearray(parcel.dataset), parcel.tables.__getitem__
            )
            self._function, _ = function_payload.load_function(
                bytearray(parcel.function), slots, device.torch, None
            )
        rng.seed_globals(seed)
        if initialize:
            initialize(worker_id)
        reached = self._function.reached()
        self._redirect = device_names.follow_worker(reached, parcel.master_device, device.torch)
        self._purity = PurityCheck(self._function)

    def compute(self, indices: Any) -> Answer:
        parcel, device = self._parcel, self._device
        loader = loader_over(
            self._dataset,
            [indices],
            is_batched=parcel.is_batched,
            collate_fn=self._collate,
            generator=torch.Generator(),
        )
        precision.apply(parcel.precision, is_gpu=device.is_gpu)
        with self._purity.noting_draws():
            (batch,) = loader
            with device.computing(), self._redirect(), autocast_to(parcel.autocast, device.torch):
                result = self._function(batch)
        pickled = b"".join(pickling.dumps(result, is_reply=True).buffers)
        changed = self._purity.changed()[:MAX_SIDE_EFFECTS]
        return Answer(own_process(), pickled, changed, self._purity.has_drawn)


# A copy sets the variables of the user's modules, so a process has one, and its threads take turns.
_copy: _Copy | None = None
_turn = threading.Lock()


def compute_batch(call: str, position: int, indices: bytes, parcel: bytes | None) -> Answer | None:
    """Returns None if this worker lacks the call's parcel.

    The indices are pickled, so that the other system's scheduler does not look into them. The
    `position` of a worker's first batch is its id for `worker_init_fn`.
    """
    global _copy
    with _turn:
        if not (_copy and _copy.call == call):
            if parcel is None:
                return None
            _copy = None  # Its memory is free for the next.
            _copy = _Copy(call, parcel, position)
        return _copy.compute(pickling.loads(bytearray(indices)))
