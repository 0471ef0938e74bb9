"""Checks and times a device, at a worker's start and whenever a probe asks."""

import time

import torch
import torch.nn.functional as F

from add_package.errors import Error
from add_package.tiling import precision
from add_package.worker.devices import Device, parity
from add_package.worker.handler import Handler, JobInputs, Output
from add_package.worker.probe import ParityJob, ParityResult, ProbeJob, ProbeResult, padding

# Long enough for a CPU quota, or a second worker on the same core, to show.
_SECONDS = 0.2
# Libraries choose a kernel by size, so the images of the parity checks have up to so many pixels.
_LARGEST_SIDE = 96


def _operands(device: Device, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns an input and a filter of small integers, on which every device must be exact."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        torch.randint(-2, 3, shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((1, 64, size, size), (64, 64, 3, 3))
    )
    has_tf32 = precision.allows_tf32(precision.read())
    x, weight = (device.upload_weight(tensor, has_tf32).to(device.torch) for tensor in (x, weight))
    return x, weight


def check_convolution(device: Device) -> None:
    """Catches a GPU that this torch has no kernels for, and loads them before the first job."""
    x, weight = _operands(device, size=8)
    corner = (weight.cpu() * x.cpu()[..., :3, :3]).sum((1, 2, 3))
    if not (F.conv2d(x, weight)[0, :, 0, 0].cpu() - corner).abs().max() < 0.1:
        raise Error(f"a convolution on {device.torch} gives wrong numbers. Reinstall torch there.")


def measure_speed(device: Device) -> float:
    """Returns the device's speed at a convolution, in GFLOP/s."""
    x, weight = _operands(device, size=64 if device.torch.type == "cpu" else 256)
    flops = 2 * F.conv2d(x, weight).numel() * weight[0].numel()
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SECONDS:
        F.conv2d(x, weight)[0, 0, 0, 0].item()  # Waits for a GPU.
        count += 1
    return count * flops / seconds / 1e9


def _check_parity(device: Device, job: ParityJob) -> ParityResult:
    """Runs the checks at least once, and for as long as the job says."""
    deadline, runs, worst = time.monotonic() + job.seconds, 0, dict[str, float]()
    while not runs or time.monotonic() < deadline:
        errors = parity.errors(device, job.first_seed + runs, _LARGEST_SIDE)
        worst, runs = {name: max(e, worst.get(name, 0)) for name, e in errors.items()}, runs + 1
    return ParityResult(device.describe(), runs, worst, parity.failed(worst))


class ProbeHandler(Handler[ProbeJob | ParityJob, None]):
    """Answers the probes of `probe.py`."""

    job_types = ProbeJob, ParityJob

    def __init__(self, device: Device) -> None:
        self._device = device

    def prepare(self, job: ProbeJob | ParityJob, inputs: JobInputs) -> None:
        if isinstance(job, ProbeJob):
            inputs.fetch([job.padding])

    def compute(self, job: ProbeJob | ParityJob, prepared: None) -> Output:
        if isinstance(job, ParityJob):
            return Output(_check_parity(self._device, job))
        if job.computes:
            check_convolution(self._device)
        result = ProbeResult(measure_speed(self._device) if job.computes else 0.0)
        return Output(result, padding(job.answer_bytes) if job.answer_bytes else None)
