"""The networks that the benchmarks time."""

import importlib
import sys
from functools import cache
from itertools import pairwise
from types import ModuleType

import torch
from torch import nn


@cache
def vision() -> ModuleType:
    """Imports and returns `torchvision.models`, even where its compiled ops do not load."""
    try:
        return importlib.import_module("torchvision.models")
    except RuntimeError:
        # Its compiled detection ops do not load beside every build of torch. No model here
        # calls them, but the import wants them declared.
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]
        for op in ("nms", "qnms"):
            torch.library.define(f"torchvision::{op}", "(Tensor a, Tensor b, float c) -> Tensor")
        return importlib.import_module("torchvision.models")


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


# ESRGAN scales each residual branch by this, and it is also the slope of its leaky ReLU.
_RESIDUAL_SCALE = _SLOPE = 0.2


def _conv_3x3(before: int, after: int, gain: float = 1.0) -> nn.Conv2d:
    """Builds a convolution with the initial weights of He et al. (2015), times `gain`."""
    conv = nn.Conv2d(before, after, 3, padding=1)
    nn.init.normal_(conv.weight, std=gain * (2 / (9 * before)) ** 0.5)
    return conv


class _DenseBlock(nn.Module):
    """Five 3x3 convolutions, each of which reads the input and all earlier outputs."""

    def __init__(self, features: int, growth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_conv_3x3(features + i * growth, growth) for i in range(4))
        self.fuse = _conv_3x3(features + 4 * growth, features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        maps = [x]
        for layer in self.layers:
            known = torch.cat(maps, 1) if len(maps) > 1 else x
            maps.append(nn.functional.leaky_relu(layer(known), _SLOPE, inplace=True))
        return self.fuse(torch.cat(maps, 1))


class _Shortcut(nn.Module):
    """Adds the output of some layers, times `scale`, to their input."""

    def __init__(self, *layers: nn.Module, scale: float = _RESIDUAL_SCALE) -> None:
        super().__init__()
        self.branch, self.scale = nn.Sequential(*layers), scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x) * self.scale


def upscaler(blocks: int = 23, features: int = 32, growth: int = 16) -> nn.Sequential:
    """Builds the x4 RRDBNet of ESRGAN (Wang et al., 2018), which Real-ESRGAN also uses.

    It has 15 convolutions for each block, and 6 more. The default is half the published width.
    """
    trunk = [
        _Shortcut(*(_Shortcut(_DenseBlock(features, growth)) for _ in range(3)))
        for _ in range(blocks)
    ]
    # A block passes its input on both of its paths, and so enlarges it. The last convolution of
    # the trunk undoes that, so that the output is of the input's magnitude at any depth.
    closing = _conv_3x3(features, features, gain=(1 + _RESIDUAL_SCALE) ** -blocks)
    layers: list[nn.Module] = [_conv_3x3(3, features), _Shortcut(*trunk, closing, scale=1)]
    for enlarges in (True, True, False):
        layers += [nn.Upsample(scale_factor=2)] * enlarges
        layers += [_conv_3x3(features, features), nn.LeakyReLU(_SLOPE, inplace=True)]
    return nn.Sequential(*layers, _conv_3x3(features, 3))
