"""Gives a handler the blobs of a job that the worker has claimed."""

from collections.abc import Iterable

from add_package.broker.worker_queue import Claim, Refused, WorkerQueue
from add_package.data.folders.messages import FilesUnavailable
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import Ref
from add_package.worker.handler import JobInputs


class ClaimInputs(JobInputs):
    """Fetches the blobs of a claimed job, through the worker's queue and the host's cache."""

    def __init__(self, claim: Claim, queue: WorkerQueue, host_cache: HostCache) -> None:
        self.master, self._claim = claim.master, claim
        self._queue, self._host_cache = queue, host_cache
        self.is_beside_master = claim.record.host_cache == str(host_cache.folder)

    def fetch(self, refs: Iterable[Ref]) -> dict[Ref, memoryview]:
        return self._queue.fetch(self._claim, refs)

    def fetch_shared(self, refs: Iterable[Ref], *, mapped: bool = False) -> dict[Ref, memoryview]:
        return self._host_cache.fetch(self.master, self.fetch, refs, mapped=mapped)

    def ask(self, question: bytes) -> bytes:
        try:
            return self._queue.ask(self._claim, question)
        except Refused as error:
            raise FilesUnavailable(str(error)) from None
