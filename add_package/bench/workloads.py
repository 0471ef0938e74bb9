"""The workloads that are timed, their tuned baseline in plain PyTorch, and their check."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import nn

from add_package.bench import models
from add_package.errors import Error

Forward = Callable[[torch.Tensor], torch.Tensor]
# Every weight changes in every step, but so little that one reference serves for all steps.
_LEARNING_RATE = 3e-7
# The tuned baseline cuts one image into squares of this many pixels, and a batch into groups of
# this many samples. Smaller tiles fit a CPU's cache better, and repeat more of their halo.
PIXELS, _SAMPLES = 128, 2
# Each of the denoiser's eight 3x3 convolutions reads one pixel further.
_HALO = 8


class Workload(NamedTuple):
    """A model with the shape of its input. Both are seeded, so every process builds the same."""

    name: str
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]
    is_training: bool

    @property
    def title(self) -> str:
        return f"{self.name}{' step' * self.is_training}, {'x'.join(map(str, self.shape))}"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().train(self.is_training)

    def input(self) -> torch.Tensor:
        return torch.randn(self.shape, generator=torch.Generator().manual_seed(1))

    def call(
        self, model: nn.Module, forward: Forward | None = None, part: slice = slice(None)
    ) -> Callable[[], list[torch.Tensor]]:
        """Returns the function to time, which runs `forward` or `model` on `part` of the batch.

        For inference that function returns the output. For training it takes a step of SGD, and
        returns the gradients.
        """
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
    "denoiser": Workload("Denoiser", models.denoiser, (1, 3, 768, 768), False),
    "resnet-inference": Workload("ResNet-18", models.resnet18, (48, 3, 224, 224), False),
    "resnet-training": Workload("ResNet-18", models.resnet18, (96, 3, 128, 128), True),
    "wide-layers": Workload("500 and 1,500 kernels", models.wide_layers, (128, 3, 32, 32), True),
    "lenet": Workload("LeNet", models.lenet, (8, 1, 32, 32), True),
}
_narrow_resnet18 = partial(models.resnet18, width=8)
_narrow_layers = partial(models.wide_layers, 50, 150)
# `bench --quick` takes these instead.
SMALL_WORKS = WORKS | {
    "denoiser": Workload("Denoiser", models.denoiser, (1, 3, 128, 128), False),
    "resnet-inference": Workload("Narrow ResNet-18", _narrow_resnet18, (8, 3, 64, 64), False),
    "resnet-training": Workload("Narrow ResNet-18", _narrow_resnet18, (8, 3, 64, 64), True),
    "wide-layers": Workload("50 and 150 kernels", _narrow_layers, (16, 3, 32, 32), True),
}


def in_tuned_tiles(
    compute: Callable[[list[torch.Tensor]], list[torch.Tensor]], x: torch.Tensor
) -> torch.Tensor:
    """Cuts a batch or the denoiser's one image into tiles for `compute`, and joins the results."""
    if len(x) > 1:
        return torch.cat(compute(list(x.split(_SAMPLES))))

    def with_halo(start: int) -> slice:
        return slice(max(start - _HALO, 0), start + PIXELS + _HALO)

    corners = list(product(range(0, x.shape[2], PIXELS), range(0, x.shape[3], PIXELS)))
    results = compute([x[..., with_halo(top), with_halo(left)] for top, left in corners])
    out = results[0].new_empty(x.shape)
    for (top, left), result in zip(corners, results, strict=True):
        inner = result[..., min(top, _HALO) :, min(left, _HALO) :][..., :PIXELS, :PIXELS]
        out[..., top : top + PIXELS, left : left + PIXELS] = inner
    return out


def tuned(model: nn.Module) -> Forward:
    """Returns plain PyTorch tuned as our workers are: it runs channels-last tiles, in a loop."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return partial(in_tuned_tiles, lambda tiles: [model(tile) for tile in tiles])


def difference(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """Returns the largest difference in any element, as a share of the largest element."""
    pairs = list(zip(actual, expected, strict=True))
    gaps = torch.stack([(a.cpu() - e.cpu()).abs().max() for a, e in pairs])
    return gaps.max().item() / max(e.abs().max().item() for _, e in pairs)


def check(name: str, work: Workload, gap: float, *, on_gpu: bool = False) -> None:
    """Raises if `gap`, which comes from `difference`, is more than rounding explains.

    Training gets more room, because in float32 rounding tips some ReLUs, which moves gradients.
    So does a GPU, because cuDNN uses TF32.
    """
    gpu_limit, cpu_limit = (0.2, 0.05) if work.is_training else (0.02, 1e-4)
    if not gap < (gpu_limit if on_gpu else cpu_limit):
        raise Error(
            f"{work.title}: {name} differs from plain PyTorch by {gap:.2g}. Please report this."
        )
