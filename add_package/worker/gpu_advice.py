"""Warnings for a host that has GPUs which its workers do not use."""

import os
import subprocess
from collections.abc import Sequence
from typing import Any

from add_package import system


def count_nvidia_gpus() -> int:
    """Counts GPUs by asking the driver, which ignores CUDA_VISIBLE_DEVICES and torch's build."""
    try:
        listing = system.run_program(["nvidia-smi", "-L"], 20)
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith("GPU ") for line in listing.stdout.splitlines())


def gpu_warnings(installed: int, facts: dict[str, Any], devices: Sequence[str]) -> list[str]:
    """Returns a warning, with its remedy, for each reason why GPUs are idle.

    `facts` is what one worker reported at its start. `devices` are those of all the host's workers.
    """
    seen, visible = facts["gpus"], os.environ.get("CUDA_VISIBLE_DEVICES")
    has = f"It has {installed} NVIDIA GPU{'s' * (installed != 1)}"
    warnings = []
    if installed and not facts["built_for_cuda"]:
        warnings.append(
            f"{has}, but its torch {facts['torch']} is a CPU-only build. "
            "Run down, then up with --install, to get the build that fits."
        )
    elif installed > len(seen) and visible is not None:
        warnings.append(
            f"{has}, but CUDA_VISIBLE_DEVICES={visible!r} leaves {installed - len(seen)} idle."
        )
    elif installed > len(seen):
        warnings.append(
            f"{has}, but torch {facts['torch']} can use {len(seen)}. Update the NVIDIA driver."
        )
    if idle := set(seen) - set(devices):
        warnings.append(
            f"{len(idle)} of {len(seen)} GPUs are idle ({', '.join(sorted(idle))}). "
            "Leave out the number of workers and the devices to get one worker per GPU."
        )
    return warnings
