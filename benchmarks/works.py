"""The work of three_hosts.py: that of `add-package bench`, and real photographs."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import Image

from add_package.bench import models, workloads
from add_package.bench.workloads import Workload, in_tuned_tiles, tuned

_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Photographs(Workload):
    """Its input is crops of scikit-image's photographs, normalised as for ImageNet."""

    def input(self) -> torch.Tensor:
        from skimage import data

        sources = data.astronaut(), data.coffee(), data.chelsea(), data.rocket()
        generator, pictures = np.random.default_rng(0), []
        for number in range(self.shape[0]):
            source = sources[number % len(sources)]
            top, left = (generator.integers(side - 280) for side in source.shape[:2])
            crop = Image.fromarray(source[top : top + 280, left : left + 280])
            pictures.append(np.asarray(crop.resize(self.shape[2:])))
        pixels = torch.tensor(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()
        return (pixels / 255 - _MEAN) / _DEVIATION


WORKS = workloads.WORKS | {
    "photographs": Photographs(
        "ResNet-18 on photographs", models.resnet18, (48, 3, 224, 224), False
    ),
    "large-denoiser": Workload("Denoiser", models.denoiser, (1, 3, 1536, 1536), False),
}


def share(name: str, index: int, of: int) -> Callable[[], object]:
    """Returns one host's part of the limit: its share of the batch, or of the tuned tiles."""
    work = WORKS[name]
    model, count = work.model(), work.shape[0]
    forward = tuned(model)
    if count > 1:
        part = slice(count * index // of, count * (index + 1) // of)
        return work.call(model, None if work.is_training else forward, part)
    own: list[torch.Tensor] = []

    def keep_own(tiles: list[torch.Tensor]) -> list[torch.Tensor]:
        own.extend(tiles[index::of])
        return tiles

    in_tuned_tiles(keep_own, work.input())
    return torch.no_grad()(lambda: [model(tile) for tile in own])
