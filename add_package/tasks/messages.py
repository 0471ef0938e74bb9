"""The job that carries a task to a worker, and its result."""

from add_package.broker.messages import Job, Policy, Result
from add_package.data.folders.messages import SharedFolders
from add_package.wire.blob import Ref


class TaskResult(Result, frozen=True):
    """Says how a task ended. Its payload is the pickle of what it returned, or what it raised."""

    # It is None if the task returned.
    traceback: str | None
    # The worker's version of Python, if the pickle holds bytecode.
    python: str | None

    @property
    def has_failed(self) -> bool:
        return self.traceback is not None


class LacksFiles(Result, frozen=True):
    """The worker's host cannot have the task's shared folders."""

    cause: str

    @property
    def has_failed(self) -> bool:
        return True


class TaskJob(Job, frozen=True, gc=False):
    """Asks a worker to call a pickled function with pickled arguments."""

    kind, result_type = "task", TaskResult | LacksFiles

    function: Ref
    # The pickle of `(args, kwargs)`, or the path of a file in the host cache that holds it.
    arguments: Ref | str
    # The blobs that are for this task alone, and those that other tasks use too.
    own: list[Ref]
    stored: list[Ref]
    # The sources of the user's own modules, and torch's default dtype.
    modules: Ref
    dtype: str
    retries: int
    time_limit: float
    shared: SharedFolders | None = None
    # Whether it waits for the worker that it is pinned to, which has the master's own files.
    must_stay: bool = False

    @property
    def policy(self) -> Policy:
        """A task is never raced, because it may have side effects."""
        return Policy(not self.must_stay, False, self.retries, self.time_limit)
