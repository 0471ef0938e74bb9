"""Builds the jobs of one `predict`, and answers the questions that its workers ask."""

import math
from typing import Any

from add_package.broker.submission import Submission
from add_package.data.folders.messages import PIECE_BYTES, Question
from add_package.data.folders.sample_files import SampleTexts
from add_package.data.rng import derive_seed, peek_seed
from add_package.errors import Error
from add_package.planning.profiler import WorkerProfile
from add_package.prediction.local_function import BatchFunction
from add_package.prediction.messages import PredictJob, PredictRequest, WantBlocks
from add_package.prediction.sessions import Session
from add_package.prediction.worker_handle import PendingJob
from add_package.replication import pickle_pieces
from add_package.replication.data_payload import DataPayload
from add_package.replication.file_supply import FileSupply
from add_package.replication.function_payload import FunctionPayload
from add_package.replication.messages import CopySetup, pack_indices
from add_package.replication.missing_files import may_overlook_files
from add_package.replication.setup import copy_setup, file_supply
from add_package.wire.blob import Blob
from add_package.wire.packing import pack, unpack
from add_package.wire.signing import new_id


class JobBuilder:
    """Holds the function and the data set as they were when the call began."""

    def __init__(
        self, function: BatchFunction, data: DataPayload, modules: Blob, may_skip: bool
    ) -> None:
        """Pickles the function, or raises `CannotTravel`. The hashing waits for `prepare`."""
        self._reached, self.data = function.reached(), data
        self._modules, self._may_skip = modules, may_skip
        self.function = FunctionPayload(
            function, self._reached, data, function.device, "What the function uses"
        )
        self.has_bytecode = self.function.has_bytecode or data.has_bytecode
        is_suspect = may_overlook_files(self._reached, counts_except=False)
        self._may_overlook_files = is_suspect or data.may_overlook_files
        self._call, self._seed = new_id(), peek_seed()
        self.files: FileSupply | None = None
        # Whether the session's last call had the same weights, which are then worth having.
        self.is_repeat = False

    def prepare(self, session: Session) -> None:
        """Hashes what travels, and lists the shared folders."""
        self._session = session
        self.function.describe()
        self.data.describe(session.data)
        self.files = file_supply(self.data, self._reached, session.files)
        self.is_repeat = session.tensors == self.function.tensors
        session.data, session.files, session.tensors = self.data, self.files, self.function.tensors

    def files_for(self, worker: WorkerProfile) -> FileSupply | None:
        """Returns the files that a worker must pull. Beside the master, it has them all."""
        return self.files if worker.is_remote else None

    def setup_job(self, worker: WorkerProfile, max_bytes: float, channels_last: bool) -> PendingJob:
        """Returns the job that gives a worker its copy, unless that takes more than `max_bytes`."""
        seed = derive_seed(self._seed, int(worker.id, 16), int(self._call, 16))
        setup = copy_setup(self.function, self.data, self.files_for(worker), seed, channels_last)
        return self._job(worker, {}, setup, math.inf if self.is_repeat else max_bytes)

    def batch_job(self, worker: WorkerProfile, batches: dict[int, Any]) -> PendingJob:
        """Returns the job for these batches. With none, it only pulls the files that all need."""
        return self._job(worker, batches, None, 0)

    def _job(
        self, worker: WorkerProfile, batches: dict[int, Any], setup: CopySetup | None, most: float
    ) -> PendingJob:
        files = None
        if supply := self.files_for(worker):
            supply.note_sent(worker.host, files := supply.files_of(batches.values()))
        packed = list(map(pack_indices, batches.values()))
        request = PredictRequest(
            setup, most, packed, files, self._may_skip, self._unshared(worker, batches)
        )
        payload = pickle_pieces.pickled(request, "The sampler's indices").snapshot()
        keep_alive = self._session.keep_alive
        submission = Submission(
            PredictJob(worker.id, keep_alive.digest, self._call, payload.ref, self._modules.ref),
            inputs=[payload],
            shared=[self._modules],
            spare=[*self.function.blobs, *self.data.blobs] if setup else (),
            keep_alive=[keep_alive],
            answer=lambda name, question: self._answer(name, question, worker.is_remote),
            pin=worker.id,
            name="A batch of predict",
            advice="If memory ran out, use a smaller batch.",
        )
        return PendingJob(submission, list(batches), files)

    def _unshared(self, worker: WorkerProfile, batches: dict[int, Any]) -> list[str]:
        """Returns the files of these batches that do not travel, if a lack may go unseen."""
        if not (worker.is_remote and self._may_overlook_files):
            return []
        texts = SampleTexts(self.data.dataset)
        samples = (s for b in batches.values() for s in (b if type(b) is list else [b]))
        found = (text for sample in samples if type(sample) is int for text in texts.of(sample))
        return list(self.data.unshared_among(found))

    def _answer(self, worker: str, data: bytes, is_remote: bool) -> bytes:
        question = unpack(data, Question | WantBlocks)
        if not isinstance(question, WantBlocks):
            if not self.files:
                raise Error("nothing is shared with this job")
            return self.files.server.answer(worker, data)
        blocks, size = list[bytes](), 0
        for number in question.blocks:
            if size >= PIECE_BYTES:
                break
            blocks.append(self.data.block(number % self.data.block_count, compress=is_remote))
            size += len(blocks[-1])
        return pack(blocks)
