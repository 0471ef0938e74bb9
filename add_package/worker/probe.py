"""One real convolution, at a worker's start and whenever `doctor` asks."""

import time
from typing import Any

import torch
import torch.nn.functional as F

from add_package.broker.worker_queue import Claim
from add_package.errors import Error
from add_package.wire.blob import Ref
from add_package.worker.devices import Device
from add_package.worker.handling import Compute, Fetch, Finish


def check_convolution(device: Device) -> None:
    """Catches a GPU that this torch has no kernels for, and loads them before the first job."""
    _convolve(device, size=8)


def _convolve(device: Device, size: int) -> float:
    """Returns GFLOP/s. The operands are small integers, so every device must be exact."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randint(-2, 3, shape, generator=generator).float()
        for shape in ((1, 64, size, size), (64, 64, 3, 3))
    )
    there = device.upload(x).to(device.torch), device.upload_weight(weight).to(device.torch)
    started = time.perf_counter()
    result = F.conv2d(*there)
    device.finish()
    seconds = time.perf_counter() - started
    corner = (weight * x[..., :3, :3]).sum((1, 2, 3))
    if not (result[0, :, 0, 0].cpu() - corner).abs().max() < 0.1:
        raise Error(f"a convolution on {device.torch} gives wrong numbers. Reinstall torch there.")
    return 2 * result.numel() * weight[0].numel() / seconds / 1e9


def prepare_probe(device: Device, claim: Claim, fetch: Fetch) -> Compute:
    started = time.perf_counter()
    fetch([Ref(*claim.body["ballast"])])
    body: dict[str, Any] = {"download_seconds": time.perf_counter() - started}

    def compute() -> Finish:
        body["gflops"] = max(_convolve(device, size=96) for _ in range(3))
        return lambda: (body, None)

    return compute
