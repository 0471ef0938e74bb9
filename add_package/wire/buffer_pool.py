"""Keeps large buffers for the next call, whose payloads have the same sizes.

Fresh pages cost several times as much as copying into old ones, and a master, which is the user's
process, has an allocator that gives every large buffer back to the system at once.
"""

import time
import weakref
from collections import deque
from typing import Any

# The most bytes that are kept. They hold a training step of a ResNet-18 on three workers.
_MOST_BYTES = 384 << 20
_ALIGNMENT = 64
# A size that nobody has asked for during this long is not kept. A validation takes less.
_UNUSED_SECONDS = 90.0


class BufferPool:
    """Lends large buffers, and takes each back once nothing refers to it.

    Any thread may use it, and so may a finalizer: each change is one step of a deque.
    """

    def __init__(self) -> None:
        # Until when buffers are kept. Only a master's heartbeats, which also free them, set this.
        self._tended_until = 0.0
        self._free: dict[int, deque[Any]] = {}
        # When each size was last asked for.
        self._wanted: dict[int, float] = {}

    def take(self, size: int) -> memoryview:
        """Returns an aligned buffer. It comes back here once nothing refers to it any more."""
        import numpy  # Supervisors never get here, and start sooner without it.

        try:
            room = self._free[size].pop()
        except (KeyError, IndexError):
            room = numpy.empty(size + _ALIGNMENT - 1, numpy.uint8)
        # NumPy would base each view of a view on `room` itself, but it cannot see through this.
        view = numpy.frombuffer(room.data, numpy.uint8, size, -room.ctypes.data % _ALIGNMENT)
        if time.monotonic() < self._tended_until:
            self._wanted[size] = time.monotonic()
            weakref.finalize(view, self._give_back, size, room).atexit = False
        return view.data

    def trim(self, *, is_last: bool = False) -> None:
        """Frees the buffers of sizes that are out of use, or all if no further call may come."""
        now = time.monotonic()
        self._tended_until = 0 if is_last else now + _UNUSED_SECONDS
        for size, asked_at in list(self._wanted.items()):
            if is_last or now - asked_at > _UNUSED_SECONDS:
                self._wanted.pop(size, None)
                self._free.pop(size, None)

    def _give_back(self, size: int, room: Any) -> None:
        kept = sum(size * len(rooms) for size, rooms in list(self._free.items()))
        if size in self._wanted and kept + size <= _MOST_BYTES:
            self._free.setdefault(size, deque()).append(room)


POOL = BufferPool()
