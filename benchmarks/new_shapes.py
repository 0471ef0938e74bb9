"""Photographs that all differ in size, through a deep network, with default settings.

    python benchmarks/new_shapes.py --side 224 --side 640
    sudo python benchmarks/emulated_hosts.py -- python benchmarks/new_shapes.py --connect

Plain and distributed calls take turns, and the first call counts. No size comes twice, not even
once for each, because the second would find the kernels that oneDNN built for the first. So the two
get the same sizes with height and width swapped.
"""

import argparse
import itertools
import random
import time
from collections import Counter

import torch
from torch import nn

import add_package as ap

# The sides of a photograph are within this share of the usual one.
_SPREAD = 0.25


class DenseBlock(nn.Module):
    def __init__(self, width: int, layers: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*_unit(width + i * growth, 4 * growth, 1), *_unit(4 * growth, growth, 3))
            for i in range(layers)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def _unit(before: int, after: int, kernel: int) -> list[nn.Module]:
    conv = nn.Conv2d(before, after, kernel, padding=kernel // 2, bias=False)
    return [nn.BatchNorm2d(before), nn.ReLU(inplace=True), conv]


def densenet201() -> nn.Module:
    """Returns DenseNet-201 (Huang et al., 2017) with random weights."""
    width, growth = 64, 32
    layers = [nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)]
    layers += [nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for index, depth in enumerate((6, 12, 48, 32)):
        if index:
            layers += [*_unit(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        layers.append(DenseBlock(width, depth, growth))
        width += depth * growth
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(inplace=True), *head).eval()


def measure(cluster: ap.Cluster, side: int, count: int) -> None:
    torch.manual_seed(0)
    model = densenet201()
    fast = ap.distribute(model, cluster)
    sides = range(round(side * (1 - _SPREAD)), round(side * (1 + _SPREAD)))
    sizes = random.Random(side).sample(list(itertools.combinations(sides, 2)), count)
    wall, cpu, spread, first = Counter[str](), Counter[str](), 0, 0.0
    for index, size in enumerate(sizes):
        shapes = (size, size[::-1]) if index % 2 else (size[::-1], size)
        for name, function, shape in zip(("plain", "fast"), (model, fast), shapes, strict=True):
            x = torch.randn(1, 3, *shape)
            started, cpu_started = time.perf_counter(), time.process_time()
            output = function(x)
            wall[name] += time.perf_counter() - started
            cpu[name] += time.process_time() - cpu_started
        if not index or (fast.last_run.jobs and not spread):
            torch.testing.assert_close(output, model(x), rtol=1e-3, atol=1e-4)
        spread, first = spread + (fast.last_run.jobs > 0), first or wall["fast"]
    print(
        f"{count} photographs of about {side} px: plain {wall['plain']:.1f} s, "
        f"distributed {wall['fast']:.1f} s ({wall['fast'] / wall['plain']:.2f}x the time, "
        f"{cpu['fast'] / cpu['plain']:.2f}x the master's CPU time); "
        f"the first call took {first:.1f} s, and {spread} calls were spread",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--connect", action="store_true", help="use the running cluster")
    parser.add_argument("--side", type=int, action="append", help="default: 224, 400 and 640")
    parser.add_argument("--count", type=int, default=50)
    options = parser.parse_args()
    with ap.connect() if options.connect else ap.local() as cluster, torch.no_grad():
        for side in options.side or (224, 400, 640):
            measure(cluster, side, options.count)


if __name__ == "__main__":
    main()
