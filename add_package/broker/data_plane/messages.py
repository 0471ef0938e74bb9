"""The messages of the data plane."""

from typing import NamedTuple

from msgspec import Raw

from add_package.wire.blob import Ref
from add_package.wire.packing import Message


class Endpoint(NamedTuple):
    """A master's port on the center. It travels in each job's record, and so under TLS."""

    port: int
    # It is new for each master, so a cluster key that leaks later opens no recorded traffic.
    secret: bytes


class Hello(Message, frozen=True):
    """Opens a connection. That it decrypts proves the worker's keys."""

    worker_id: str


class Get(Message, frozen=True):
    """Asks for some of the blobs that a job names."""

    job_id: str
    refs: list[Ref]


class Put(Message, frozen=True):
    """Announces the payload of a job's result, which follows at once."""

    job_id: str
    token: str
    ref: Ref


class Follow(Message, frozen=True):
    """From now on, the master sends `FollowUp`s on this connection, and the worker answers them."""


class FollowUp(Message, frozen=True):
    """The next phase of a tile that this worker holds."""

    job_id: str
    # A `JobRecord`.
    record: Raw


class Accepted(Message, frozen=True):
    """The answer to a `Get`, which its blobs follow, or to a `Put`. A refusal is a hang-up."""
