"""Inference on local workers against plain PyTorch, on this machine.

    python benchmarks/one_machine.py                  two CPU workers against two threads
    python benchmarks/one_machine.py --device cuda    one worker per GPU against one GPU

"Tuned" is plain PyTorch in one process, given our own means: channels-last tiles in a loop.
"""

import argparse
import copy
import sys

import torch
from torch import nn

import add_package as ap
from add_package.bench.models import denoiser, resnet18
from add_package.bench.timing import median_seconds


def in_pixel_tiles(
    model: nn.Module, x: torch.Tensor, size: int = 128, halo: int = 8
) -> torch.Tensor:
    out = torch.empty_like(x)
    for top in range(0, x.shape[2], size):
        for left in range(0, x.shape[3], size):
            up, back = min(top, halo), min(left, halo)
            tile = model(x[..., top - up : top + size + halo, left - back : left + size + halo])
            out[..., top : top + size, left : left + size] = tile[
                ..., up : up + size, back : back + size
            ]
    return out


def in_sample_tiles(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(samples) for samples in x.split(2)])


WORK = {
    "Denoiser, 1x3x768x768": (denoiser, (1, 3, 768, 768), in_pixel_tiles),
    "ResNet-18, 48x3x224x224": (resnet18, (48, 3, 224, 224), in_sample_tiles),
}


@torch.no_grad()
def measure(name: str, cluster: ap.Cluster, device: str, rounds: int) -> None:
    build, shape, tiled = WORK[name]
    model, x = build().eval(), torch.randn(shape)
    plain = copy.deepcopy(model).to(device)
    tuned = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    fast = ap.distribute(model, cluster)
    contestants = {
        "plain": lambda: plain(x.to(device)).cpu(),
        "tuned": lambda: tiled(tuned, x.to(device)).cpu(),
        "workers": lambda: fast(x),
    }
    seconds, results = median_seconds(contestants, rounds)
    tolerance = 1e-5 if device == "cpu" else 1e-2  # cuDNN uses TF32
    for result in results.values():
        torch.testing.assert_close(result, results["plain"], rtol=tolerance, atol=tolerance)
    run = fast.last_run
    print(
        f"{name:<25}{seconds['plain']:8.3f}{seconds['tuned']:8.3f}{seconds['workers']:9.3f}"
        f"{seconds['plain'] / seconds['workers']:9.2f}x"
        f"{seconds['tuned'] / seconds['workers']:9.2f}x"
        f"{run.jobs:7}{run.bytes_sent / x.nbytes:12.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda", "mps", "gpu"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device = options.device
    if device == "gpu":
        device = "mps" if torch.mps.is_available() else "cuda"
    if device != "cpu" and not getattr(torch, device).is_available():
        print("Skipped: torch sees no such GPU.", file=sys.stderr)
        return
    torch.manual_seed(0)
    torch.set_num_threads(2)
    with ap.local(2 if device == "cpu" else None, device=device) as cluster:
        print(f"torch {torch.__version__}, {len(cluster.workers())} workers on {device}; seconds")
        print(f"{'':<25}   plain   tuned  workers  vs plain  vs tuned  tiles  sent/input")
        for name in WORK:
            measure(name, cluster, device, options.rounds)


if __name__ == "__main__":
    main()
