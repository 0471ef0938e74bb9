"""Measures how fast the master itself computes, on each device and with each number of threads."""

import time
from typing import NamedTuple

import torch

from add_package.interrupts import shielded
from add_package.worker.devices import Device
from add_package.worker.probe_handler import measure_speed

# The computer may have been busy, so a speed is checked after this long, and then ever more rarely.
_FIRST_PAUSE_SECONDS, _PAUSE_RATIO = 30.0, 4
# A check counts if it finds this many times the speed. Less is noise, and would unsettle the plans.
_REAL_GAIN = 1.4


class _Speed(NamedTuple):
    flops: float
    measured_at: float
    pause: float


_speeds: dict[tuple[torch.device, int], _Speed] = {}


def master_flops(device: torch.device, threads: int) -> float:
    """Returns the master's FLOP per second, which it measures the first time."""
    if (device, threads) not in _speeds:
        _speeds[device, threads] = _Speed(_measure(device), time.monotonic(), _FIRST_PAUSE_SECONDS)
    return _speeds[device, threads].flops


def recheck(device: torch.device, threads: int) -> None:
    """Measures a speed again if that is due, and keeps the better, since noise only ever slows."""
    known = _speeds.get((device, threads))
    if known and time.monotonic() - known.measured_at >= known.pause:
        flops = now if (now := _measure(device)) > _REAL_GAIN * known.flops else known.flops
        _speeds[device, threads] = _Speed(flops, time.monotonic(), known.pause * _PAUSE_RATIO)


@shielded
def _measure(device: torch.device) -> float:
    with torch.autocast(device.type, enabled=False):
        return measure_speed(Device(str(device))) * 1e9
