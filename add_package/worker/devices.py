"""A worker's device, and the way tensors get to it and back."""

import torch

from add_package import system
from add_package.worker.device_assignment import Hardware, hardware_without_gpus


def find_hardware() -> Hardware:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not (gpus and torch.cuda.is_available()):
        gpus = ["mps"] if torch.backends.mps.is_available() else []
    return hardware_without_gpus()._replace(gpus=gpus)


class Device:
    """`upload` and `download` are called by the transfer threads, while another job computes."""

    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)

    def memory(self) -> int:
        return system.available_memory()

    def supports(self, dtype: torch.dtype) -> bool:
        return True

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.torch)

    def upload_weight(self, tensor: torch.Tensor) -> torch.Tensor:
        """A channels-last filter makes the whole network run channels-last, the faster way."""
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        if tensor.dim() in formats and tensor.dtype != torch.float64:
            tensor = torch.empty_like(tensor, memory_format=formats[tensor.dim()]).copy_(tensor)
        return self.upload(tensor)

    def hand_over(self, tensor: torch.Tensor) -> torch.Tensor:
        """Called by the computing thread, on a result that another thread will download."""
        return tensor

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()

    def synchronize(self) -> None:
        """Waits for what was computed, and raises its errors."""


class _Cuda(Device):
    """Copies go through pinned memory, on streams of their own."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        torch.cuda.set_device(self.torch)
        self._compute = torch.cuda.current_stream(self.torch)
        self._inward, self._outward = torch.cuda.Stream(self.torch), torch.cuda.Stream(self.torch)

    def memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch)[0]

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self.torch), torch.cuda.stream(self._inward):
            uploaded = tensor.pin_memory().to(self.torch, non_blocking=True)
        uploaded.record_stream(self._compute)
        self._inward.synchronize()
        return uploaded

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        with torch.cuda.device(self.torch), torch.cuda.stream(self._outward):
            pinned = tensor.to("cpu", non_blocking=True)
        self._outward.synchronize()
        return pinned

    def synchronize(self) -> None:
        self._compute.synchronize()


class _Mps(Device):
    """Only one thread may talk to MPS, so the computing thread does the copies."""

    def memory(self) -> int:
        return torch.mps.recommended_max_memory()

    def supports(self, dtype: torch.dtype) -> bool:
        return dtype != torch.float64

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    upload_weight = upload

    def hand_over(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()

    def synchronize(self) -> None:
        torch.mps.synchronize()


def open_device(name: str) -> Device:
    return {"cuda": _Cuda, "mps": _Mps}.get(name.split(":")[0], Device)(name)


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's has a type of its own."""
    signs: tuple[str, ...] = (
        "can't allocate memory",
        "not enough memory",
        "out of memory",
        "bad_alloc",
    )
    signs += ("could not create a primitive", "could not execute a primitive", "ALLOC_FAILED")
    is_named = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)
