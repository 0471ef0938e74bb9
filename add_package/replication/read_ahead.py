"""Loads and uploads a GPU's next batch on another thread, while the GPU works on this one.

    loading thread   load 1 | load 2 | load 3 | load 1 of the next job |
    main thread             | step 1 | step 2 | step 3                 | the job ends

The data set needs the master's modules and working folder. So it is read only while a job of its
own copy computes, and that job ends only when nothing is being loaded.
"""

import contextlib
import copy
import pickle
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy
import torch

from add_package.data.folders import guard
from add_package.data.loaders import Batches
from add_package.replication.batches import map_tensors
from add_package.worker.devices import Device

# So many steps of each epoch are watched for draws from the generators that the data set uses.
_WATCHED_STEPS = 2
_END = object()


class JobData:
    """The batches of one job, which are being loaded."""

    def __init__(self, batches: Batches, count: int) -> None:
        self.batches, self.left, self._iterator = batches, count, iter(batches)
        # The next batch once it is being loaded, and the same epoch's next job once that is known.
        self.pending: Future[Any] | None = None
        self.following: JobData | None = None

    def load_next(self, device: Device, roots: Sequence[str], is_in_process: bool) -> Any:
        """Returns the next batch with its tensors uploaded, or `_END`.

        A data set or a collator in this process may fill one buffer again and again. So nothing of
        its batch is still theirs when the one after it is loaded.
        """
        with guard.read_only(roots):
            batch = next(self._iterator, _END)
        copies: dict[int, torch.Tensor] = {}

        def take(tensor: torch.Tensor) -> torch.Tensor:
            taken = device.upload(tensor) if type(tensor) is torch.Tensor else tensor
            if taken is tensor and is_in_process:
                taken = tensor.clone()
            return copies.setdefault(id(taken), taken)

        batch = map_tensors(take, batch)
        return copy.deepcopy(batch, copies) if is_in_process and batch is not _END else batch


class ReadAhead:
    """Reads the jobs of one copy. It keeps one thread, since SQLite's handles allow no other."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "add_package loading")
        self.begin_epoch(is_in_process=True)

    def begin_epoch(self, *, is_in_process: bool) -> None:
        """Forgets the last epoch, and watches the first steps for random draws if need be.

        A data set in this process shares the global generators with the step. One that rewinds
        them between an image and its mask must not meet the step's own draws. So nothing is read
        ahead of a step that draws from them.
        """
        self._is_in_process, self._step_draws = is_in_process, False
        self._to_watch = _WATCHED_STEPS * is_in_process
        self._latest: JobData | None = None

    def expect(self, data: JobData) -> None:
        """Notes the next job. Loader processes begin on that by themselves."""
        if self._latest and self._is_in_process:
            self._latest.following = data
        self._latest = data

    @contextlib.contextmanager
    def reading(
        self, data: JobData, device: Device, roots: Sequence[str]
    ) -> Iterator[Iterator[Any]]:
        """Gives a job's batches. Files under the `roots` are shared, and may not be written."""
        try:
            # A CPU has nothing to do meanwhile.
            yield self._read(data, device, roots) if device.is_gpu else iter(data.batches)
        finally:
            wait([job.pending for job in (data, data.following) if job and job.pending])

    def _read(self, data: JobData, device: Device, roots: Sequence[str]) -> Iterator[Any]:
        def begin(job: JobData) -> Future[Any]:
            job.pending = job.pending or self._thread.submit(
                job.load_next, device, roots, self._is_in_process
            )
            return job.pending

        while data.left and (batch := begin(data).result()) is not _END:
            data.pending, data.left = None, data.left - 1
            if self._to_watch:
                self._to_watch, before = self._to_watch - 1, _global_states()
                yield batch
                self._step_draws |= _global_states() != before
                continue
            job = data if data.left else data.following
            if job and job.left and not self._step_draws:
                begin(job)
            yield batch


def _global_states() -> object:
    numpys = pickle.dumps(numpy.random.get_state(legacy=False))
    return random.getstate(), numpys, torch.get_rng_state().numpy().tobytes()
