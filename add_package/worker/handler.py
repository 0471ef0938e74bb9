"""What the job loop expects of the code that runs one kind of job, and what it gives that code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from add_package.broker.messages import Job, Result
from add_package.errors import Error
from add_package.wire.blob import Blob, Ref

_J = TypeVar("_J", bound=Job)
_P = TypeVar("_P")

# Returns the digests that a master wants kept in caches, or None if that master is gone.
LiveDigests = Callable[[str], set[bytes] | None]


class JobInputs(ABC):
    """Gives a handler the blobs that one job names. Each is a private, writable copy."""

    # The id of the job's master.
    master = ""
    # Whether the master runs on this host, and so has the same files.
    is_beside_master = False

    @abstractmethod
    def fetch(self, refs: Iterable[Ref]) -> dict[Ref, memoryview]:
        """Returns blobs that are for this job alone."""

    def fetch_shared(self, refs: Iterable[Ref], *, mapped: bool = False) -> dict[Ref, memoryview]:
        """Returns blobs that other jobs use too, and that should reach each host only once.

        A `mapped` one shares its pages until they are written to, and holds a file descriptor.
        """
        return self.fetch(refs)

    def ask(self, question: bytes) -> bytes:
        """Returns the master's answer to a question. See `Submission.answer`."""
        raise Error("this kind of cluster cannot send shared files")


class Output(NamedTuple):
    """What a job has computed."""

    result: Result
    # A `Blob`; a `Pickled` that still shares memory with the user's objects; or whatever the
    # handler's `encode` takes.
    payload: Any = None


class Handler(ABC, Generic[_J, _P]):
    """Runs jobs in three parts, each on its own thread, so that three jobs overlap."""

    job_types: ClassVar[tuple[type[Job], ...]]

    @abstractmethod
    def prepare(self, job: _J, inputs: JobInputs) -> _P:
        """Fetches what the job needs, and returns it. It runs on the fetching thread."""

    @abstractmethod
    def compute(self, job: _J, prepared: _P) -> Output:
        """Does the job's work. It runs on the main thread."""

    def encode(self, payload: Any) -> Blob:
        """Turns an output's payload into bytes. It runs on the sending thread."""
        return payload

    def sweep(self, live_digests: LiveDigests) -> None:
        """Drops what it has cached and no master wants any more. It runs on the fetching thread."""
