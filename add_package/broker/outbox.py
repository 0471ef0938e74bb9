"""Sends a master's writes to Redis in order, a few megabytes at a time between heartbeats."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from add_package.broker.connection import Command, RedisConnection, expiring

# A batch is one round trip, during which the master sends no heartbeat and handles no result. A
# larger one would delay those on a slow link, and a smaller one would cost more round trips.
_BATCH_BYTES, _BATCH_WRITES = 2 << 20, 256
_PUSHES = ("RPUSH", "LPUSH")


class _Write(NamedTuple):
    # It is called when its turn has come, so that a large blob is never copied whole. It returns
    # None if the write is not needed any more.
    make_command: Callable[[], Command | None]
    size: int
    repeatable: bool


class Outbox:
    """The writes that have not been sent yet."""

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._writes: deque[_Write] = deque()

    def __bool__(self) -> bool:
        return bool(self._writes)

    def add(
        self, make_command: Callable[[], Command | None], size: int = 0, *, repeatable: bool = True
    ) -> None:
        """Queues a write. A `repeatable` one is tried until it has arrived, and any other once."""
        self._writes.append(_Write(make_command, size, repeatable))

    def send_batch(self) -> None:
        """Sends the oldest writes in one round trip, and wakes the workers if it pushed any."""
        batch, size = list[_Write](), 0
        while self._writes and size < _BATCH_BYTES and len(batch) < _BATCH_WRITES:
            batch.append(self._writes.popleft())
            size += batch[-1].size
        # Consecutive pushes to one list become one command.
        merged: list[Command] = []
        for command in filter(None, (write.make_command() for write in batch)):
            if merged and command[0] in _PUSHES and command[:2] == merged[-1][:2]:
                merged[-1] += command[2:]
            else:
                merged.append(command)
        commands: list[Command] = []
        for command in merged:
            commands += expiring(command) if command[0] in (*_PUSHES, "HSET") else [command]
        # A pinned job wakes only its own worker. With many, each claim in vain would count.
        lists = {command[1].partition(":master:")[2] for command in merged if command[0] in _PUSHES}
        pins = {name.partition(":pinned:")[2] for name in lists if ":reply:" not in name}
        if pins:
            commands.append(self._connection.script("wake", *(() if "" in pins else pins)))
        try:
            self._connection.send(commands)
        except BaseException:
            self._writes.extendleft(write for write in reversed(batch) if write.repeatable)
            raise
