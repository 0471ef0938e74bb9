"""Inference on local workers against plain PyTorch, on this machine.

    python benchmarks/one_machine.py                  two CPU workers against two threads
    python benchmarks/one_machine.py --device cuda    one worker per GPU against one GPU

"Tuned" is plain PyTorch in one process, given our own means: channels-last tiles in a loop.
"""

import argparse
import copy
import sys

import torch

import add_package as ap
from add_package.bench import workloads
from add_package.bench.timing import median_seconds


@torch.no_grad()
def measure(name: str, cluster: ap.Cluster, device: str, rounds: int) -> None:
    work = workloads.WORKS[name]
    name, model, x = work.title, work.model(), work.input()
    plain = copy.deepcopy(model).to(device)
    tuned = workloads.tuned(copy.deepcopy(plain))
    fast = ap.distribute(model, cluster)
    contestants = {
        "plain": lambda: plain(x.to(device)).cpu(),
        "tuned": lambda: tuned(x.to(device)).cpu(),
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
        for name in ("denoiser", "resnet-inference"):
            measure(name, cluster, device, options.rounds)


if __name__ == "__main__":
    main()
