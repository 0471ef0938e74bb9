"""Runs round jobs on a worker, and owns that worker's replicas."""

from typing import NamedTuple

from add_package import torch_compat
from add_package.data.folders.messages import FilesUnavailable
from add_package.replication.messages import CopyFailed, describe_failure, unpack_indices
from add_package.replication.read_ahead import JobData
from add_package.replication.resources import HostedCopy, JobContext, WorkerResources
from add_package.training.delta_compression import Selection, decode, encode
from add_package.training.freezing import FreezingChanged
from add_package.training.messages import (
    RoundDone,
    RoundJob,
    RoundReport,
    RoundRequest,
    dump_report,
)
from add_package.training.replica.replica import Diverged, Replica
from add_package.wire import pickling
from add_package.wire.blob import Blob
from add_package.worker.devices import Device
from add_package.worker.handler import Handler, JobInputs, LiveDigests, Output


class _PreparedRound(NamedTuple):
    """What the fetching thread hands to the main thread."""

    request: RoundRequest
    context: JobContext
    # The assembled function and tensors, if the request has a setup.
    pickles: tuple[bytearray, bytearray]
    data: JobData
    # The request's pull, decoded and uploaded.
    pull: Selection | None
    # The blocks that the replica has, and those that it found in its host's disk cache.
    blocks: tuple[int, int]


class _HostedReplica(HostedCopy):
    """All that a worker keeps for one replica."""

    def __init__(self, worker: WorkerResources, master: str) -> None:
        super().__init__(worker, master)
        # It is None until the first round runs.
        self.replica: Replica | None = None
        # The number of the round that must run next.
        self.serial = 0
        # By number, the rounds that were fetched and have not run. One that is handed back comes
        # again.
        self.fetched: dict[int, _PreparedRound] = {}


class RoundHandler(Handler[RoundJob, _PreparedRound | CopyFailed]):
    """Runs each replica's rounds in order. After a gap or any failure, it drops the replica."""

    job_types = (RoundJob,)

    def __init__(self, worker: WorkerResources) -> None:
        self._worker = worker

    def sweep(self, live_digests: LiveDigests) -> None:
        self._worker.sweep(live_digests)

    def _hosted(self, job: RoundJob) -> _HostedReplica | None:
        hosted = self._worker.copies.get(job.replica)
        return hosted if isinstance(hosted, _HostedReplica) else None

    def prepare(self, job: RoundJob, inputs: JobInputs) -> _PreparedRound | CopyFailed:
        """Fetches the round's request and its files, and starts loading its batches."""
        if job.worker != self._worker.id:
            return CopyFailed("lost")
        if job.serial == 0 and not self._hosted(job):
            if lack := torch_compat.lacking("train_epoch"):
                return CopyFailed("error", lack)
            self._worker.copies[job.replica] = _HostedReplica(self._worker, inputs.master)
        hosted = self._hosted(job)
        if not hosted or not 0 <= job.serial - hosted.serial <= len(hosted.fetched):
            return CopyFailed("lost")
        if prepared := hosted.fetched.get(job.serial):
            return prepared
        request: RoundRequest = pickling.loads(inputs.fetch([job.request])[job.request])
        pickles, assemble = (bytearray(), bytearray()), self._worker.disk_cache.assemble
        try:
            if setup := request.setup and request.setup.copy:
                pickles = (
                    assemble(setup.function, inputs.fetch),
                    assemble(setup.tensors, inputs.fetch),
                )
                hosted.fetch_setup(setup, job.modules, inputs)
            context = hosted.fetch_job(job.modules, request.files, inputs)
        except FilesUnavailable as error:
            return describe_failure(error, None)
        try:
            if setup:
                hosted.begin()
            pull = decode(request.pull).moved(context.device.upload) if request.pull else None
            blocks = hosted.feed.fill(request.blocks)
            batches = (unpack_indices(indices) for indices, _ in request.batches)
            data = hosted.feed.load(batches, context.has_all_files)
        except Exception as error:
            return describe_failure(error, context.paths)
        finally:
            if self._hosted(job) is not hosted:  # The round before has failed meanwhile.
                hosted.feed.close()
        hosted.fetched[job.serial] = _PreparedRound(request, context, pickles, data, pull, blocks)
        return hosted.fetched[job.serial]

    def compute(self, job: RoundJob, prepared: _PreparedRound | CopyFailed) -> Output:
        """Trains the round's batches. An epoch's first round builds the replica first."""
        hosted = self._hosted(job)
        if isinstance(prepared, CopyFailed):
            return Output(self._worker.fail(job.replica, prepared))
        if not hosted or hosted.serial != job.serial:
            return Output(self._worker.fail(job.replica, CopyFailed("lost")))
        paths = prepared.context.paths
        try:
            with hosted.entered(prepared.context):
                report, change = self._train(hosted, prepared)
                pickled = Blob(pickling.dumps(report, is_reply=True, paths=paths).buffers).join()
        except Diverged:
            return Output(self._worker.fail(job.replica, CopyFailed("diverged")))
        except FreezingChanged:
            return Output(self._worker.fail(job.replica, CopyFailed("freezing")))
        except (Exception, SystemExit) as error:
            return Output(self._worker.fail(job.replica, describe_failure(error, paths)))
        prepared.data.batches.cancel()  # These are the ones that it did not get to.
        hosted.serial += 1
        del hosted.fetched[job.serial]
        payload = pickled, change, prepared.context.device
        return Output(RoundDone(hosted.feed.take_incidents()), payload)

    def encode(self, payload: tuple[memoryview, Selection | None, Device]) -> Blob:
        """Downloads and compresses a round's change, while the next round trains."""
        report, change, device = payload
        return dump_report(report, encode(change.moved(device.download)) if change else None)

    def _train(
        self, hosted: _HostedReplica, prepared: _PreparedRound
    ) -> tuple[RoundReport, Selection | None]:
        """Returns the report without its delta, and what that is made from."""
        request, context, pickles, data, pull, (blocks, cached) = prepared
        with context.device.computing():
            if setup := request.setup:
                self._worker.close_files()
                hosted.replica = Replica(
                    context.device, setup, pickles, context.paths, hosted.replica
                )
            assert hosted.replica
            with hosted.reading(data, context) as batches:
                report, change = hosted.replica.train(request, pull, data.batches, batches)
            wants_state = request.wants_optimizer_state
            final = hosted.replica.final_state(wants_state) if request.is_final else None
        held = context.held_files() if setup else None
        report = report._replace(blocks=blocks, cached_blocks=cached, held_files=held, final=final)
        return report, change
