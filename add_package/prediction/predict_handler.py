"""Runs the jobs of `predict` on a worker, and keeps the model on its device between calls."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

from add_package.data import rng
from add_package.data.folders import guard
from add_package.data.folders.messages import FilesUnavailable
from add_package.data.source import Thinned
from add_package.data.tables import Layout, NotArrived
from add_package.errors import Error
from add_package.prediction.local_function import BatchFunction, PurityCheck
from add_package.prediction.messages import (
    MAX_SIDE_EFFECTS,
    Computed,
    Declined,
    PredictDone,
    PredictJob,
    PredictRequest,
    WantBlocks,
)
from add_package.replication import device_names, function_payload, memory_format
from add_package.replication.batches import autocast_to
from add_package.replication.messages import CopyFailed, CopySetup, describe_failure, unpack_indices
from add_package.replication.read_ahead import JobData
from add_package.replication.resources import HostedCopy, JobContext, WorkerResources
from add_package.storage.disk_cache import Pieces
from add_package.wire import pickling
from add_package.wire.blob import Ref
from add_package.wire.packing import pack, unpack
from add_package.worker.handler import Handler, JobInputs, Output


class _PreparedJob(NamedTuple):
    """What the fetching thread hands to the main thread."""

    request: PredictRequest
    context: JobContext
    # With a setup: the assembled function, and the tensors unless the device has them already.
    pickles: tuple[bytearray, bytearray | None]
    data: JobData


class _HostedFunction(HostedCopy):
    """All that a worker keeps for one copy of a function."""

    def __init__(self, worker: WorkerResources, master: str) -> None:
        super().__init__(worker, master)
        # The call whose setup was fetched last, and the one whose setup has run.
        self.fetched_call = self.call = ""
        # The tensors on the device, and the pieces that they were made from.
        self.tensors: list[torch.Tensor] = []
        self.pieces: Pieces | None = None
        self.function: BatchFunction | None = None
        self.purity: PurityCheck | None = None
        # What each call of the function runs in.
        self.redirect: device_names.Redirect = nullcontext


class PredictHandler(Handler[PredictJob, _PreparedJob | CopyFailed | Declined]):
    """Builds this worker's copies of functions, and computes batches with them.

    Any failure goes to the master, which computes that batch itself to see whose fault it is.
    This handler needs no `sweep`: that of `RoundHandler` covers every copy on the worker.
    """

    job_types = (PredictJob,)

    def __init__(self, worker: WorkerResources) -> None:
        self._worker = worker

    def _hosted(self, job: PredictJob) -> _HostedFunction | None:
        hosted = self._worker.copies.get(job.copy)
        return hosted if isinstance(hosted, _HostedFunction) else None

    def prepare(self, job: PredictJob, inputs: JobInputs) -> _PreparedJob | CopyFailed | Declined:
        """Fetches the request, the files and for a setup the model, and starts loading batches."""
        if job.worker != self._worker.id:
            return CopyFailed("lost")
        request: PredictRequest = pickling.loads(inputs.fetch([job.request])[job.request])
        hosted, setup = self._hosted(job), request.setup
        if setup and not hosted:
            hosted = self._worker.copies[job.copy] = _HostedFunction(self._worker, inputs.master)
        if not (hosted and (setup or hosted.fetched_call == job.call)):
            return CopyFailed("lost")
        pickles: tuple[bytearray, bytearray | None] = bytearray(), None
        try:
            if setup:
                if self._lacking_bytes(hosted, setup) > request.max_start_bytes:
                    return Declined()
                pickles = self._fetch_setup(hosted, job, setup, inputs)
            context = hosted.fetch_job(job.modules, request.files, inputs)
        except FilesUnavailable as error:
            return describe_failure(error, None)
        try:
            if setup:
                hosted.begin()
        except Exception as error:
            return describe_failure(error, context.paths)
        if setup and setup.data:
            _fetch_blocks(hosted, setup.data.block_count, inputs)
            hosted.fetched_call = job.call
        batches = map(unpack_indices, request.batches)
        data = hosted.feed.load(batches, context.has_all_files, request.may_skip)
        return _PreparedJob(request, context, pickles, data)

    def _lacking_bytes(self, hosted: _HostedFunction, setup: CopySetup) -> int:
        """Returns about how much of a setup is neither on the device nor in the host's cache."""
        assert setup.data
        cached, data = self._worker.disk_cache.names(), setup.data
        tensors = [] if setup.tensors == hosted.pieces else setup.tensors
        refs = {p for p in (*setup.function, *tensors, *data.pieces) if isinstance(p, Ref)}
        blocks = sum(name.startswith(data.digest.hex()) for name in cached)
        tables = Layout(data.tables, data.block_count).nbytes * (
            1 - blocks / (data.block_count or 1)
        )
        return sum(ref.size for ref in refs if ref.digest.hex() not in cached) + int(tables)

    def _fetch_setup(
        self, hosted: _HostedFunction, job: PredictJob, setup: CopySetup, inputs: JobInputs
    ) -> tuple[bytearray, bytearray | None]:
        hosted.fetched_call, assemble = "", self._worker.disk_cache.assemble
        hosted.fetch_setup(setup, job.modules, inputs)
        tensors = None if setup.tensors == hosted.pieces else assemble(setup.tensors, inputs.fetch)
        return assemble(setup.function, inputs.fetch), tensors

    def compute(self, job: PredictJob, prepared: _PreparedJob | CopyFailed | Declined) -> Output:
        """Builds the copy, or computes batches with it until one fails."""
        hosted = self._hosted(job)
        if isinstance(prepared, Declined):
            return Output(prepared)
        if isinstance(prepared, CopyFailed):
            is_ours = job.worker == self._worker.id and prepared.cause != "lost"
            return Output(self._worker.fail(job.copy, prepared) if is_ours else prepared)
        request, context, pickles, data = prepared
        try:
            if not (hosted and (request.setup or hosted.call == job.call)):
                return Output(CopyFailed("lost"))
            with hosted.entered(context):
                if request.setup:
                    with context.device.computing():
                        self._build(hosted, job, context, pickles)
                    data.batches.wait_for_start()
                    return Output(PredictDone(held_files=context.held_files()))
                done, results = self._compute_batches(hosted, prepared)
                payload = pickling.dumps(results, is_reply=True, paths=context.paths).snapshot()
            return Output(done, payload)
        except (Exception, SystemExit) as error:
            return Output(self._worker.fail(job.copy, describe_failure(error, context.paths)))
        finally:
            data.batches.cancel()  # These are the ones that it did not get to.

    def _build(
        self,
        hosted: _HostedFunction,
        job: PredictJob,
        context: JobContext,
        pickles: tuple[bytearray, bytearray | None],
    ) -> None:
        setup, device, (function, tensors) = context.setup, context.device.torch, pickles
        self._worker.close_files()
        hosted.function, hosted.purity, hosted.call = None, None, ""
        if tensors is not None:
            hosted.tensors, hosted.pieces = [], None  # Their memory is free for the new ones.
            hosted.tensors = function_payload.load_tensors(tensors, device)[1]
            hosted.pieces = setup.tensors
        elif hosted.pieces != setup.tensors:
            raise Error("a job of the call before has changed the weights that it was to use")
        with rng.seeded(setup.seed):
            copy, modules = function_payload.load_function(
                function, hosted.tensors, device, context.paths
            )
        rng.seed_globals(setup.seed)
        memory_format.arrange(modules, context.device, setup)
        master = torch.device(setup.master_device)
        hosted.redirect = device_names.follow_worker(copy.reached(), master, device)
        hosted.function, hosted.purity, hosted.call = copy, PurityCheck(copy), job.call

    def _compute_batches(
        self, hosted: _HostedFunction, prepared: _PreparedJob
    ) -> tuple[PredictDone, list[Computed]]:
        request, context, _, data = prepared
        assert hosted.purity
        for file in request.unshared:
            Path(context.paths.to_host(file) if context.paths else file).stat()
        results, failure, computing, started = list[Computed](), None, 0.0, time.perf_counter()
        try:
            with hosted.purity.noting_draws(), hosted.reading(data, context) as batches:
                for batch in batches:
                    batch, skipped = batch if isinstance(batch, Thinned) else ((batch,), [])
                    loaded = time.perf_counter()
                    result = tuple(self._call(hosted, context, item) for item in batch)
                    results.append(Computed(result, skipped))
                    computing += time.perf_counter() - loaded
        except NotArrived:
            pass
        except Exception as error:
            failure = describe_failure(error, context.paths)
        if changed := hosted.purity.changed()[:MAX_SIDE_EFFECTS]:
            hosted.pieces = None  # The next call must not start from changed tensors.
        loading = time.perf_counter() - started - computing
        incidents = hosted.feed.take_incidents()
        done = PredictDone(loading, failure, changed, hosted.purity.has_drawn, None, incidents)
        return done, results

    def _call(self, hosted: _HostedFunction, context: JobContext, batch: Any) -> Any:
        assert hosted.function
        roots = context.paths.roots if context.paths and not context.has_all_files else ()
        autocast = autocast_to(context.setup.autocast, context.device.torch)
        with context.device.computing(), hosted.redirect(), autocast, guard.incomplete(roots):
            return hosted.function(batch)


def _fetch_blocks(hosted: _HostedFunction, count: int, inputs: JobInputs) -> None:
    """Fills the data set's tables, from the host's cache and then from the master."""
    arrived, _ = hosted.feed.fill({})
    while lacking := [number for number in range(count) if not arrived >> number & 1]:
        blocks = unpack(inputs.ask(pack(WantBlocks(lacking))), list[bytes])
        arrived, _ = hosted.feed.fill(dict(zip(lacking, blocks, strict=False)))
