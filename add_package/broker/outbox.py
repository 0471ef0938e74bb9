"""A master's writes to Redis, in order, sent a few megabytes at a time between heartbeats."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from add_package.broker.connection import Command, RedisConnection, expiring

_BATCH_BYTES = 2 << 20
_PUSHES = ("RPUSH", "LPUSH")


class _Write(NamedTuple):
    # Called when its turn has come, so that a large blob is never copied whole.
    command: Callable[[], Command | None]
    size: int
    repeatable: bool


class Outbox:
    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._writes: deque[_Write] = deque()

    def __bool__(self) -> bool:
        return bool(self._writes)

    def add(
        self, command: Callable[[], Command | None], size: int = 0, *, repeatable: bool = True
    ) -> None:
        """A `repeatable` write is tried until it is known to have arrived; any other, once."""
        self._writes.append(_Write(command, size, repeatable))

    def send_some(self) -> None:
        batch: list[_Write] = []
        size = 0
        while self._writes and size < _BATCH_BYTES and len(batch) < 256:
            batch.append(self._writes.popleft())
            size += batch[-1].size
        merged: list[list[object]] = []
        for command in filter(None, (write.command() for write in batch)):
            if merged and command[0] in _PUSHES and list(command[:2]) == merged[-1][:2]:
                merged[-1] += command[2:]
            else:
                merged.append(list(command))
        commands: list[Command] = []
        for command in map(tuple, merged):
            commands += expiring(command) if command[0] in (*_PUSHES, "HSET") else [command]
        if any(command[0] in _PUSHES for command in merged):
            commands.append(self._connection.script("ring"))
        try:
            self._connection.send(commands)
        except BaseException:
            self._writes.extendleft(write for write in reversed(batch) if write.repeatable)
            raise
