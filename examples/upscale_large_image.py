"""Doubles the size of an image that plain PyTorch has no memory for, with no seams.

The image is a wall of Fashion-MNIST's clothes, 14,000 pixels square. One layer's output for it
would take 25 GB. It and the result are files, which are read and written tile by tile.
"""

import argparse
from pathlib import Path

import fashion_mnist
import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.format import open_memmap
from PIL import Image
from torch import nn

import add_package as ap

TILE = 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="560 pixels square, to see that it works")
parser.add_argument("--out", type=Path, default=Path("upscaled"), help="a folder, for 1 GB")
options = parser.parse_args()
across, steps = (20, 30) if options.small else (500, 1000)


class Upscaler(nn.Module):
    """From grey levels to grey levels. It learns what bilinear interpolation misses."""

    def __init__(self):
        super().__init__()
        self.detail = nn.Sequential(
            *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(32, 4, 3, padding=1), nn.PixelShuffle(2)),
        )

    def forward(self, x):
        y = F.interpolate(x, scale_factor=2, mode="bilinear") + 255 * self.detail(x / 255)
        return y if self.training else y.clamp(0, 255).round()


torch.manual_seed(0)
clothes, model = fashion_mnist.pixels(train=True), Upscaler()
optimizer = torch.optim.Adam(model.parameters(), 2e-3)
for _ in range(steps):
    sharp = clothes[torch.randint(len(clothes), (32,)), None].float()
    optimizer.zero_grad()
    F.mse_loss(model(F.avg_pool2d(sharp, 2)), sharp).backward()
    optimizer.step()

side = 28 * across
options.out.mkdir(parents=True, exist_ok=True)
wall = open_memmap(options.out / "wall.npy", "w+", np.uint8, (side, side))
doubled = open_memmap(options.out / "doubled.npy", "w+", np.uint8, (2 * side, 2 * side))
for top in range(0, side, 28):
    wall[top : top + 28] = np.hstack(clothes[torch.randint(len(clothes), (across,))].numpy())

fast = ap.distribute(model.eval(), split="space", tile=TILE)
ap.infer_into(fast, wall, doubled)
print(fast.last_run)

# Four tiles meet in this corner. Plain PyTorch gets a margin, since a crop has false borders.
size = 2 * TILE
with torch.no_grad():
    expected = model(torch.tensor(wall[: size + 8, : size + 8]).float()[None, None])[0, 0].numpy()
corner = np.s_[: 2 * size, : 2 * size]
difference = np.abs(doubled[corner] - expected[corner]).max()
Image.fromarray(doubled[corner]).save(options.out / "corner.png")
print(f"Where four tiles meet, it is within {difference:.0f} of 255 grey levels of plain PyTorch.")
print(f"Wrote {2 * side}x{2 * side} pixels, and a corner to look at, to {options.out}.")
