"""Draws small pictures of digits, so that the training demo needs no data set."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch.utils.data import TensorDataset

SIDE = 28


def draw_digits(count: int, seed: int) -> TensorDataset:
    """Returns pictures and their labels. Each digit is turned, stretched, moved and made noisy."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(spread: float, *shape: int) -> torch.Tensor:
        return spread * (2 * torch.rand(count, *shape, generator=generator) - 1)

    labels = torch.randint(10, (count,), generator=generator)
    angle = uniform(math.radians(35))
    turn = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], 1).view(-1, 2, 2)
    moves = torch.cat([turn + uniform(0.2, 2, 2), uniform(0.25, 2, 1)], 2)
    grid = F.affine_grid(moves, [count, 1, SIDE, SIDE], align_corners=False)
    pictures = F.grid_sample(_upright_digits()[labels], grid, align_corners=False)
    return TensorDataset(pictures + uniform(0.7, 1, SIDE, SIDE), labels)


def _upright_digits() -> torch.Tensor:
    """Returns 0 to 9 in Pillow's own font, white on black."""
    font, pictures = ImageFont.load_default(SIDE), []
    for digit in "0123456789":
        picture = Image.new("L", (SIDE, SIDE))
        ImageDraw.Draw(picture).text((SIDE / 2, SIDE / 2), digit, 255, font, anchor="mm")
        pictures.append(np.asarray(picture))
    return torch.from_numpy(np.stack(pictures))[:, None] / 255
