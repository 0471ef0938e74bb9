"""Measures a device's free memory, and gives back what this process has only cached.

PyTorch keeps the GPU memory that a process has once used. Until `empty_cache`, no other process can
have it. On the center, the master and a worker share one GPU, and take turns with it.
"""

import contextlib
import re
from typing import NamedTuple

import torch

from add_package import system

# Not every backend has an exception type for running out of memory. These are the words of the
# CPU's allocator on each system, of MPS, of C++, of oneDNN, and of cuDNN and cuBLAS.
_OUT_OF_MEMORY = re.compile(
    "can't allocate memory|not enough memory|out of memory|bad_alloc"
    "|could not (create|execute) a primitive|ALLOC_FAILED"
)
# Memory is scarce once a process has cached more than this share of what is free. Below that,
# another process would gain little, and emptying the cache would cost time.
_SCARCE_SHARE = 0.125


class Usage(NamedTuple):
    """A device's bytes, as one process sees them."""

    total: int
    # What no process holds.
    free: int
    # What this process holds: in tensors, and in PyTorch's cache.
    allocated: int = 0
    cached: int = 0


def usage(device: torch.device) -> Usage:
    """Measures a device. One that does not tell its memory is taken to use the host's."""
    module = torch.get_device_module(device)
    if device.type == "mps":
        held, allocated = module.driver_allocated_memory(), module.current_allocated_memory()
        total = module.recommended_max_memory()
        free = min(total - held, system.available_memory())
        return Usage(total, max(free, 0), allocated, held - allocated)
    if not hasattr(module, "mem_get_info"):
        return Usage(free := system.available_memory(), free)
    held, allocated = module.memory_reserved(device), module.memory_allocated(device)
    try:
        free, total = module.mem_get_info(device)
    except RuntimeError:
        if device.type != "xpu":
            raise
        total = module.get_device_properties(device).total_memory  # Some tell only that.
        free = total - held
    else:
        if device.type == "cuda" and system.spills_gpu_memory():
            # CUDA's figure may leave out other processes there. The driver's own does not.
            # A host need not have nvidia-ml-py, whose errors have no base but `Exception`.
            with contextlib.suppress(Exception):
                free = min(free, total - torch.cuda.device_memory_used(device))
    return Usage(total, max(free, 0), allocated, held - allocated)


def free_memory(device: torch.device) -> int:
    """Returns the bytes that this process could still get on a device."""
    found = usage(device)
    return found.free + found.cached


def has_used(device: torch.device) -> bool:
    """Says whether this process holds memory on a GPU. Asking does not make it take any."""
    accelerator, module = torch.accelerator.current_accelerator(), None
    if accelerator and accelerator.type == device.type:
        module = torch.get_device_module(device)
    if device.type == "mps":
        return bool(module and module.is_available() and module.current_allocated_memory())
    if not (module and hasattr(module, "memory_reserved") and module.is_initialized()):
        return False
    return (device.index or 0) < module.device_count() and module.memory_reserved(device) > 0


def empty_cache(device: torch.device, *, if_scarce: bool = False) -> None:
    """Lets other processes have the memory that this one has cached."""
    if has_used(device):
        found = usage(device)
        if found.cached > _SCARCE_SHARE * found.free * if_scarce:
            torch.get_device_module(device).empty_cache()


def empty_caches() -> None:
    """Gives back the cached memory of every GPU, if this process has used the first."""
    if (found := torch.accelerator.current_accelerator()) and has_used(torch.device(found.type, 0)):
        torch.get_device_module(found).empty_cache()


def is_out_of_memory(error: Exception) -> bool:
    """Says whether an exception means that the host or the device ran out of memory."""
    says_so = isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)
