"""The networks that the benchmarks time."""

from itertools import pairwise

import torch
from torch import nn


def denoiser() -> nn.Sequential:
    """Builds eight 3x3 convolutions of 64 channels with ReLU between them, from RGB to RGB."""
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
    """ResNet's basic block: two 3x3 convolutions, and a shortcut around them."""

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
    """Builds ResNet-18 (He et al., 2015), so that the benchmarks need no torchvision."""
    layers = [*_conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    for before, after in pairwise([width, width, 2 * width, 4 * width, 8 * width]):
        layers += [_Residual(before, after, after // before), _Residual(after, after, 1)]
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, classes)
    )


def wide_layers(first: int = 500, second: int = 1500) -> nn.Sequential:
    """Builds the largest CIFAR-10 network of Marques, Falcão and Alexandre (2017)."""
    return nn.Sequential(*_conv_pool_features(3, first, second), nn.Linear(25 * second, 10))


def fashion_cnn() -> nn.Sequential:
    """Builds a small classifier for Fashion-MNIST, with 0.8 MB of weights."""
    layers: list[nn.Module] = []
    for before, after in pairwise([1, 16, 32]):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    dense = nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers, nn.Flatten(), *dense)


def narrow_resnet(width: int = 8) -> nn.Sequential:
    """Builds three residual blocks for Fashion-MNIST, each at half the size of the one before."""
    layers = [*_conv_norm(1, width, 3, 2), nn.ReLU(inplace=True), _Residual(width, width, 1)]
    layers += [_Residual(width, 2 * width, 2), _Residual(2 * width, 4 * width, 2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, 10))


def lenet() -> nn.Sequential:
    """Builds LeNet-5 (LeCun et al., 1998) with ReLU and max pooling, for 32x32 grey images."""
    dense = nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)
    return nn.Sequential(*_conv_pool_features(1, 6, 16), *dense)


def _conv_pool_features(*channels: int) -> list[nn.Module]:
    pairs = ([nn.Conv2d(a, b, 5), nn.ReLU(), nn.MaxPool2d(2)] for a, b in pairwise(channels))
    return [*(layer for layers in pairs for layer in layers), nn.Flatten()]


class UNet(nn.Module):
    """U-Net (Ronneberger et al., 2015) with padding and BatchNorm. 2**depth must divide sizes."""

    def __init__(self, width: int = 8, depth: int = 4, before: int = 1, after: int = 1) -> None:
        super().__init__()
        widths = [width << level for level in range(depth + 1)]
        self.down = nn.ModuleList(self._block(a, b) for a, b in pairwise([before, *widths]))
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[-2::-1])
        self.up = nn.ModuleList(self._block(2 * w, w) for w in widths[-2::-1])
        self.head = nn.Conv2d(width, after, 1)

    @staticmethod
    def _block(before: int, after: int) -> nn.Sequential:
        first, second = _conv_norm(before, after, 3, 1), _conv_norm(after, after, 3, 1)
        return nn.Sequential(*first, nn.ReLU(inplace=True), *second, nn.ReLU(inplace=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = nn.functional.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), upsample(x)], 1))
        return self.head(x)
