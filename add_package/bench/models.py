"""The networks that the benchmarks time."""

from itertools import pairwise

import torch
from torch import nn


def denoiser() -> nn.Sequential:
    """Eight 3x3 convolutions of 64 channels with ReLU between them, from RGB to RGB."""
    layers: list[nn.Module] = []
    for before, after in pairwise([3, *[64] * 7, 3]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def _conv_norm(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(after),
    ]


class _Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *_conv_norm(before, after, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_norm(after, after, 3, 1),
        )
        self.shortcut = nn.Sequential(*(_conv_norm(before, after, 1, stride) if stride > 1 else []))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet18(classes: int = 10, width: int = 64) -> nn.Sequential:
    """ResNet-18 (He et al., 2015), written out so that the benchmarks need no torchvision."""
    layers = [*_conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for before, after in pairwise([width, width, 2 * width, 4 * width, 8 * width]):
        layers += [_Residual(before, after, after // before), _Residual(after, after, 1)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, classes)
    )
