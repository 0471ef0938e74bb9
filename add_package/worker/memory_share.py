"""Tracks how much of its device's memory a worker may use, while other programs come and go."""

import time
from collections.abc import Callable

from add_package import system
from add_package.worker.devices import Device, memory

# A GPU's memory is measured this often, and a worker that has idled this long gives its cache back.
CHECK_SECONDS = 1.0
# The host's freed memory is given back after this many such rests, which outlast a validation.
# Getting it again can double a step's time. It goes at once if under that share is left.
_RESTS_BEFORE_RELEASE, _SCARCE_SHARE = 90, 0.25
# A smaller change is ignored, because each new figure makes the masters plan again.
_CHANGE_RATIO = 1.25


class MemoryShare:
    """One worker's share. On a CPU it is fixed. Only the computing thread calls the methods."""

    def __init__(
        self, device: Device, limit: int, publish: Callable[[int], None] = lambda size: None
    ) -> None:
        """The share is at most `limit` bytes. `publish` tells the masters of a new one."""
        self._device, self.limit, self._publish = device, limit, publish
        self.bytes, self._next_check, self._is_measured = limit, 0.0, False
        self._rests, self._holds_freed_memory = 0, False
        self._host_memory = system.available_memory()

    def check(self) -> None:
        """Ends the worker's rest, and updates the share. It is called before each job."""
        self._rests, self._holds_freed_memory = 0, True
        self._measure()

    def _measure(self) -> None:
        """Measures what other processes leave of a GPU, unless it has just done so."""
        if not self._device.is_gpu:
            return
        self._device.limit_memory()
        if time.monotonic() >= self._next_check:
            self._next_check = time.monotonic() + CHECK_SECONDS
            usage = memory.usage(self._device.torch)
            found = min(max(usage.free + usage.allocated + usage.cached, 1), self.limit)
            if not (self._is_measured and 1 / _CHANGE_RATIO < found / self.bytes < _CHANGE_RATIO):
                self.bytes, self._is_measured = found, True
                self._publish(found)

    def rest(self) -> None:
        """Lets other programs have what an idle worker has cached."""
        self._rests += 1
        if self._holds_freed_memory:
            is_scarce = system.available_memory() < _SCARCE_SHARE * self._host_memory
            if is_scarce or self._rests >= _RESTS_BEFORE_RELEASE:
                system.release_freed_memory()
                self._holds_freed_memory = False
        if self._device.is_gpu:
            memory.empty_cache(self._device.torch)
        self._measure()
