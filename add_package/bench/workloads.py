"""The work that is timed: a model, an input, and one call of it that gives a result to check."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from add_package.bench import models
from add_package.errors import Error

Forward = Callable[[torch.Tensor], torch.Tensor]
# Every weight changes in every step, but so little that one reference serves for all steps.
_LEARNING_RATE = 3e-7
PIXELS, HALO, SAMPLES = 128, 8, 2


class Work(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    is_training: bool

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().train(self.is_training)

    def input(self) -> torch.Tensor:
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(1))

    def call(
        self, model: nn.Module, forward: Forward | None = None, part: slice = slice(None)
    ) -> Callable[[], list[torch.Tensor]]:
        """Gives the output; or, after a step of SGD on `part` of the batch, the gradients."""
        x, run = self.input()[part], forward or model
        labels = (torch.arange(self.shape[0]) % 10)[part]
        optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE)

        def step() -> list[torch.Tensor]:
            optimizer.zero_grad()
            out = run(x)
            nn.functional.cross_entropy(out, labels.to(out.device)).backward()
            optimizer.step()
            out[0, 0].item()  # Waits for a GPU.
            return [weight.grad for weight in model.parameters() if weight.grad is not None]

        return step if self.is_training else torch.no_grad()(lambda: [run(x).cpu()])


WORKS = {
    "denoiser": Work("Denoiser, 1x3x768x768", models.denoiser, (1, 3, 768, 768), False),
    "resnet-inference": Work("ResNet-18, 48x3x224x224", models.resnet18, (48, 3, 224, 224), False),
    "resnet-training": Work(
        "ResNet-18 step, 96x3x128x128", models.resnet18, (96, 3, 128, 128), True
    ),
    "wide-layers": Work(
        "500 and 1,500 kernels step, 128x3x32x32", models.wide_layers, (128, 3, 32, 32), True
    ),
    "lenet": Work("LeNet step, 8x1x32x32", models.lenet, (8, 1, 32, 32), True),
}
SMALL_WORKS = {
    "denoiser": Work("Denoiser, 1x3x128x128", models.denoiser, (1, 3, 128, 128), False),
    "resnet-inference": Work(
        "Narrow ResNet-18, 8x3x64x64", partial(models.resnet18, width=8), (8, 3, 64, 64), False
    ),
    "resnet-training": Work(
        "Narrow ResNet-18 step, 8x3x64x64", partial(models.resnet18, width=8), (8, 3, 64, 64), True
    ),
    "wide-layers": Work(
        "50 and 150 kernels step, 16x3x32x32",
        partial(models.wide_layers, 50, 150),
        (16, 3, 32, 32),
        True,
    ),
    "lenet": WORKS["lenet"],
}


def tuned_tiles(
    x: torch.Tensor,
) -> list[tuple[tuple[slice, ...], tuple[slice, ...], tuple[slice, ...]]]:
    """Of one image or of a batch: what each reads, keeps of its result, and where that goes."""
    everything = slice(None)
    if len(x) > 1:
        starts = range(0, len(x), SAMPLES)
        return [((s,), (everything,), (s,)) for s in (slice(i, i + SAMPLES) for i in starts)]

    def spans(size: int) -> list[tuple[slice, slice, slice]]:
        halos = {start: min(start, HALO) for start in range(0, size, PIXELS)}
        return [
            (
                slice(at - halo, at + PIXELS + HALO),
                slice(halo, halo + PIXELS),
                slice(at, at + PIXELS),
            )
            for at, halo in halos.items()
        ]

    lead = everything, everything
    return [
        ((*lead, rows[0], cols[0]), (*lead, rows[1], cols[1]), (*lead, rows[2], cols[2]))
        for rows in spans(x.shape[2])
        for cols in spans(x.shape[3])
    ]


def in_tuned_tiles(
    compute: Callable[[list[torch.Tensor]], list[torch.Tensor]], x: torch.Tensor
) -> torch.Tensor:
    tiles = tuned_tiles(x)
    results = compute([x[reads] for reads, _, _ in tiles])
    out = results[0].new_empty(x.shape if len(x) == 1 else (len(x), *results[0].shape[1:]))
    for (_, keeps, place), result in zip(tiles, results, strict=True):
        out[place] = result[keeps]
    return out


def tuned(model: nn.Module) -> Forward:
    """Plain PyTorch with our own means: channels-last tiles, in a loop."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return partial(in_tuned_tiles, lambda tiles: [model(tile) for tile in tiles])


def difference(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest in any element, as a share of the largest element."""
    pairs = list(zip(actual, expected, strict=True))
    gaps = torch.stack([(a.cpu() - e.cpu()).abs().max() for a, e in pairs])
    return gaps.max().item() / max(e.abs().max().item() for _, e in pairs)


def check(name: str, work: Work, gap: float, *, on_gpu: bool = False) -> None:
    """In float32, rounding tips some ReLUs, which moves gradients. And cuDNN uses TF32."""
    limits = (0.2, 0.05) if work.is_training else (0.02, 1e-4)
    if not gap < limits[not on_gpu]:
        raise Error(
            f"{work.title}: {name} differs from plain PyTorch by {gap:.2g}. Please report this."
        )
