"""Sets up the C allocator of a process that computes tiles.

By default glibc returns each freed activation to the kernel, and the next layer pays for the page
faults again. In a training step, that can take as long as the arithmetic.
"""

import ctypes
import os
import platform

# These are `mallopt`'s numbers for the two settings, from malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# A process starts with these. 32 MiB is the largest mmap threshold that glibc before 2.35 accepts.
# The trim threshold is the freed memory that the process, and any that it starts, may keep.
_AT_START = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


def compute_environment() -> dict[str, str]:
    """Returns the variables for such a process. The user's own settings win."""
    wanted = dict(_AT_START)
    wanted["MALLOC_ARENA_MAX"] = "1"  # A thread's own heap is unmapped whenever it empties.
    # Both ask Linux for huge pages. torch's way aligns each tensor to one, which splits the heap.
    library, version = platform.libc_ver()
    if library == "glibc" and tuple(map(int, version.split(".")[:2])) >= (2, 35):
        wanted["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    else:
        wanted["THP_MEM_ALLOC_ENABLE"] = "1"
    return {name: os.environ.get(name, value) for name, value in wanted.items()}


def keep_freed_memory() -> None:
    """Raises both thresholds, for a process that calls `release_freed_memory` when it idles."""
    if platform.libc_ver()[0] != "glibc":
        return
    for name, setting, size in (
        ("MALLOC_MMAP_THRESHOLD_", _M_MMAP_THRESHOLD, 128 << 20),
        ("MALLOC_TRIM_THRESHOLD_", _M_TRIM_THRESHOLD, 1 << 30),
    ):
        if os.environ.get(name) == _AT_START[name]:  # Any other value is the user's own.
            ctypes.CDLL(None).mallopt(setting, size)


def release_freed_memory() -> None:
    """Gives the freed pages of the heap back to the system."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
