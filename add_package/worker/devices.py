"""Wraps a worker's CPU or GPU, and copies tensors to it and back."""

import re

import torch

from add_package import system
from add_package.worker.device_assignment import Hardware, hardware_without_gpus

# Only CUDA has an exception type for running out of memory. These are the words of the CPU's
# allocator on each system, of MPS, of C++, of oneDNN, and of cuDNN and cuBLAS.
_OUT_OF_MEMORY = re.compile(
    "can't allocate memory|not enough memory|out of memory|bad_alloc"
    "|could not (create|execute) a primitive|ALLOC_FAILED"
)


def find_hardware() -> Hardware:
    """Returns this host's hardware, with the GPUs that torch can use."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not (gpus and torch.cuda.is_available()):
        gpus = ["mps"] if torch.backends.mps.is_available() else []
    return hardware_without_gpus()._replace(gpus=gpus)


class Device:
    """The CPU, and the base class of the GPUs.

    The fetching thread calls `upload`, and the sending thread `download`, while a job computes.
    """

    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)

    def memory(self) -> int:
        """Returns the bytes that are available on the device."""
        return system.available_memory()

    def supports(self, dtype: torch.dtype) -> bool:
        return True

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.torch)

    def upload_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        """Uploads a filter as channels-last, which makes the network run in that faster layout."""
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        if tensor.dim() in formats and tensor.dtype != torch.float64:
            tensor = torch.empty_like(tensor, memory_format=formats[tensor.dim()]).copy_(tensor)
        return self.upload(tensor)

    def prepare_download(self, tensor: torch.Tensor) -> torch.Tensor:
        """Readies a result, on the computing thread, for another thread to `download`."""
        return tensor

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()

    def synchronize(self) -> None:
        """Waits for what was computed, and raises its errors."""


class _Cuda(Device):
    """An NVIDIA GPU. Copies go through pinned memory, on streams of their own."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        torch.cuda.set_device(self.torch)
        self._compute = torch.cuda.current_stream(self.torch)
        self._uploads, self._downloads = (torch.cuda.Stream(self.torch) for _ in range(2))

    def memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch)[0]

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self.torch), torch.cuda.stream(self._uploads):
            uploaded = tensor.pin_memory().to(self.torch, non_blocking=True)
        uploaded.record_stream(self._compute)
        self._uploads.synchronize()
        return uploaded

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self.torch), torch.cuda.stream(self._downloads):
            pinned = tensor.to("cpu", non_blocking=True)
        self._downloads.synchronize()
        return pinned

    def synchronize(self) -> None:
        self._compute.synchronize()


class _Mps(Device):
    """An Apple GPU. Only one thread may use MPS, so the computing thread does the copies."""

    def memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float64

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    upload_weight = upload

    def prepare_download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()

    def synchronize(self) -> None:
        torch.mps.synchronize()


def open_device(name: str) -> Device:
    """Returns the `Device` for one of torch's names, such as "cuda:1"."""
    return {"cuda": _Cuda, "mps": _Mps}.get(name.split(":")[0], Device)(name)


def is_out_of_memory(error: Exception) -> bool:
    """Says whether an exception means that the host or the device ran out of memory."""
    says_so = isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)
