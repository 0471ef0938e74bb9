"""Every error that the package raises. Each says what happened, where, and what to do next."""

import pickle


class Error(Exception):
    """The root of the package's errors."""


class BadOption(Error, ValueError):
    """An argument of ours has a value that cannot work."""


class BadType(Error, TypeError):
    """An argument of ours has the wrong type."""


class MissingPath(Error, FileNotFoundError):
    """A path that was given to `share` does not exist."""


class Malformed(Error):
    """Bytes from outside are not what they claim to be: damaged, forged, or of another version."""


class RedisUnavailable(Error):
    """Redis cannot be started or reached, or it refuses our commands."""


class NotRunning(Error):
    """No cluster was named, and none is running on this computer."""


class HostError(Error):
    """A host cannot join. Whoever reports it puts the host's name in front."""


class NoWorkers(Error):
    """There is work to do, and no live worker to do it."""


class WorkerLost(Error):
    """A job took down every worker that tried it."""


class WorkerError(Error):
    """A job raised on a worker. The message holds the worker's name and its traceback."""


class TimeLimit(Error, TimeoutError):
    """A task ran for longer than its `time_limit`, and was stopped."""


class CannotTravel(Error, pickle.PicklingError, TypeError):
    """A task's function, argument or result cannot be pickled, or unpickled at the other end."""


class ShutDown(Error, RuntimeError):
    """An executor takes no more work. The standard library raises RuntimeError for that."""


class OutOfMemory(Error, MemoryError):
    """Even the smallest tile does not fit in a worker's memory."""


def kind_of(value: object) -> str:
    """Names the type of a value for a `BadType`'s message, as in "a list"."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    name = type(value).__name__
    return f"{'an' if name[:1] in 'AEIOaeio' else 'a'} {name}"
