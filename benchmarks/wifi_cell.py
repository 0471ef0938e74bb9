"""A Wi-Fi cell: one medium that all stations share, which each frame crosses twice.

    python wifi_cell.py TAP [TAP ...]

opens a tap device for each station, and carries frames between them. Each line of its input is a
JSON object with new `Medium` settings, and is answered by an empty line. It ends when its input
does. The kernel's `tbf` can neither share a budget between links nor delay a frame.
"""

import fcntl
import json
import os
import random
import select
import struct
import sys
import time
from collections import deque

# Each frame goes to the access point, and from there to its station.
_CROSSINGS = 2
# The delay of a quiet home network, one way: a round trip takes 6 to 14 ms.
_DELAY_SECONDS, _JITTER_SECONDS = 0.003, 0.004
# A frame that would wait longer for the air is dropped. Each of the two crossings gets the 50 ms
# that the emulated cables queue.
_QUEUE_SECONDS = 0.1

# From linux/if_tun.h. With these offloads, TCP hands over many segments as one frame, much as
# Wi-Fi aggregates them, and nobody computes a checksum. That is what makes Python quick enough.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_IFF_TAP, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x1000, 0x4000
_TUN_F_CSUM, _TUN_F_TSO4, _TUN_F_TSO6 = 0x1, 0x2, 0x4
# A frame is read with a virtio header. The Ethernet addresses follow that.
_HEADER, _DESTINATION, _SOURCE = 10, slice(10, 16), slice(16, 22)
_LARGEST_READ = 1 << 17


class Medium:
    """The arithmetic of the shared air. It has no clock of its own, and does no I/O."""

    def __init__(self, bits_per_second: float, seed: int = 0) -> None:
        self.bits_per_second = bits_per_second
        self.delay, self.jitter = _DELAY_SECONDS, _JITTER_SECONDS
        # The share of frames that are lost, as behind a wall.
        self.loss = 0.0
        self._random = random.Random(seed)
        self._free_at = self._last_arrival = 0.0

    def transmit(self, size: int, now: float) -> float | None:
        """Books the air for `size` bytes, and returns when they arrive, or None if they are lost.

        No frame arrives before an earlier one.
        """
        if self._free_at - now > _QUEUE_SECONDS:
            return None
        self._free_at = max(self._free_at, now) + _CROSSINGS * 8 * size / self.bits_per_second
        if self.loss and self._random.random() < self.loss:
            return None
        arrival = self._free_at + self.delay + self.jitter * self._random.random()
        self._last_arrival = max(self._last_arrival, arrival)
        return self._last_arrival


class Cell:
    """Forwards frames between tap devices as a switch does, when the medium says they arrive."""

    def __init__(self, taps: list[int], medium: Medium) -> None:
        self._taps, self._medium = taps, medium
        self._tap_by_address: dict[bytes, int] = {}
        self._in_the_air: deque[tuple[float, int, bytes]] = deque()

    def run_until_readable(self, descriptor: int) -> None:
        """Carries frames until there is something to read from `descriptor`."""
        watched, readable = [descriptor, *self._taps], []
        while descriptor not in readable:
            for tap in readable:
                self._take_from(tap)
            readable = select.select(watched, [], [], self._deliver())[0]

    def _take_from(self, tap: int) -> None:
        frame = os.read(tap, _LARGEST_READ)
        self._tap_by_address[frame[_SOURCE]] = tap
        if arrival := self._medium.transmit(len(frame) - _HEADER, time.monotonic()):
            self._in_the_air.append((arrival, tap, frame))

    def _deliver(self) -> float | None:
        """Delivers the frames that have arrived, and returns the seconds until the next, if any."""
        while self._in_the_air:
            if (wait := self._in_the_air[0][0] - time.monotonic()) > 0:
                return wait
            _, sender, frame = self._in_the_air.popleft()
            known = self._tap_by_address.get(frame[_DESTINATION])
            for tap in self._taps if known is None else [known]:
                if tap != sender:
                    os.write(tap, frame)
        return None


def open_tap(name: str) -> int:
    """Opens the tap device of this name in the current network namespace, with offloads."""
    tap = os.open("/dev/net/tun", os.O_RDWR)
    flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _TUN_F_CSUM | _TUN_F_TSO4 | _TUN_F_TSO6)
    return tap


def main(names: list[str]) -> None:
    medium = Medium(**json.loads(sys.stdin.readline()))
    cell = Cell([open_tap(name) for name in names], medium)
    while True:
        print(flush=True)
        cell.run_until_readable(sys.stdin.fileno())
        if not (line := sys.stdin.readline()):
            return
        vars(medium).update(json.loads(line))


if __name__ == "__main__":
    main(sys.argv[1:])
