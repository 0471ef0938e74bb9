"""Times a denoiser, plainly and on the workers. `scripts/make_demo_assets.py` trains it."""

import sys
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
import torch

from add_package.api.wrapper import distribute
from add_package.bench.models import denoiser
from add_package.bench.timing import median_seconds
from add_package.cluster.connect import running_or_local
from add_package.reporting.last_run import TileDone
from add_package.tiling.precision import without_tf32
from add_package.worker.devices import first_device

# This leaves room for TF32, which cuDNN uses by default, and is under one step of an 8-bit pixel.
TOLERANCE = 3e-3
# The standard deviation of the noise that the network was trained to remove.
_NOISE = 0.1


class DemoResult(NamedTuple):
    """The images before and after, who computed which tile, and the figures to print."""

    noisy: torch.Tensor
    denoised: torch.Tensor
    tiles: list[TileDone]
    figures: dict[str, Any]


def _trained_denoiser() -> torch.nn.Module:
    """Loads the network, which predicts the noise in an image whose pixels run from -0.5 to 0.5."""
    model = denoiser()
    with (files(__package__) / "denoiser.npz").open("rb") as file, np.load(file) as weights:
        model.load_state_dict({name: torch.from_numpy(weights[name]) for name in weights})
    return model


@torch.no_grad()
def denoise(photo: torch.Tensor) -> DemoResult:
    """Adds noise and removes it, on the running cluster or else on workers of its own."""
    noise = torch.randn(photo.shape, generator=torch.Generator().manual_seed(0))
    noisy = (photo + _NOISE * noise).clamp(0, 1)
    x, model = noisy[None] - 0.5, _trained_denoiser()
    print("Finding or starting workers...", file=sys.stderr)
    with running_or_local() as cluster:
        size = f"{photo.shape[2]}x{photo.shape[1]}"
        print(f"Adding noise to {size} pixels, and removing it...", file=sys.stderr)
        fast = distribute(model, cluster, split="space")
        hosts = len({worker.host for worker in cluster.workers()})
        here = first_device()
        plain = _trained_denoiser().to(here)
        calls = {"plain": lambda: plain(x.to(here)).cpu(), "fast": lambda: fast(x)}
        with without_tf32():  # The workers do not use it for a model that is on the CPU.
            seconds, results = median_seconds(calls, rounds=3)
    denoised = (noisy - results["fast"][0]).clamp(0, 1)
    figures = {
        "plain_seconds": seconds["plain"],
        "seconds": seconds["fast"],
        "speedup": seconds["plain"] / seconds["fast"],
        "largest_difference": (results["fast"] - results["plain"]).abs().max().item(),
        "tiles_by_worker": dict(sorted(fast.last_run.jobs_by_worker.items())),
        "hosts": hosts,
        "noisy_db": _psnr(noisy, photo),
        "denoised_db": _psnr(denoised, photo),
    }
    return DemoResult(noisy, denoised, fast.last_run._tiles, figures)


def _psnr(image: torch.Tensor, truth: torch.Tensor) -> float:
    """Returns the peak signal-to-noise ratio, in decibels."""
    return -10 * (image - truth).square().mean().clamp(min=1e-10).log10().item()
