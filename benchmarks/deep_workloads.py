"""The work of deep_networks.py: one image through each of four real architectures."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from add_package.bench.models import upscaler, vision
from add_package.bench.workloads import Forward, Workload

# Every weight changes in every step, but so little that one reference serves for all steps.
_LEARNING_RATE = 3e-7
UPSCALING = 4


class ImageWork(Workload):
    """A workload of one image. Its parts are rows, and it trains as an upscaler does."""

    def call(
        self, model: nn.Module, forward: Forward | None = None, part: slice = slice(None)
    ) -> Callable[[], list[torch.Tensor]]:
        """Returns the function to time, which runs `forward` or `model` on `part` of the rows.

        For inference that function returns the output. For training it takes a step of SGD on the
        L1 loss, with which ESRGAN's training begins, and returns the gradients.
        """
        x, run = self.input()[:, :, part].contiguous(), forward or model
        if not self.is_training:
            return torch.no_grad()(lambda: [run(x)])
        target = nn.functional.interpolate(x, scale_factor=UPSCALING)
        optimizer = torch.optim.SGD(model.parameters(), _LEARNING_RATE)

        def step() -> list[torch.Tensor]:
            optimizer.zero_grad()
            nn.functional.l1_loss(run(x), target).backward()
            optimizer.step()
            return [weight.grad for weight in model.parameters()]

        return step


def channels_last(model: nn.Module) -> Forward:
    """Converts the model to channels-last, and returns a function that so converts its input."""
    model.to(memory_format=torch.channels_last)
    return lambda x: model(x.contiguous(memory_format=torch.channels_last))


def resnet50() -> nn.Module:
    return vision().resnet50()


class DeepLab(nn.Module):
    """torchvision's DeepLabV3 on ResNet-50, which here returns its scores without a dict."""

    def __init__(self) -> None:
        super().__init__()
        self.network = vision().segmentation.deeplabv3_resnet50(weights_backbone=None)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.network(x)["out"]


class VaeDecoder(nn.Module):
    """Decodes latents with diffusers' AutoencoderKL, by default as Stable Diffusion shapes it."""

    def __init__(self, widths: tuple[int, ...] = (128, 256, 512, 512)) -> None:
        super().__init__()
        if importlib.util.find_spec("torchvision"):
            vision()  # diffusers may import it.
        from diffusers import AutoencoderKL

        self.enlargement = 2 ** (len(widths) - 1)
        self.vae = AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * len(widths),
            up_block_types=["UpDecoderBlock2D"] * len(widths),
            block_out_channels=widths,
            layers_per_block=2,
            sample_size=512,
        )

    def enable_tiling(self, latents: int) -> None:
        """Turns on diffusers' own tiles, of this many latents each way. They overlap by 25%."""
        self.vae.enable_tiling()
        self.vae.tile_latent_min_size = latents
        self.vae.tile_sample_min_size = latents * self.enlargement

    def forward(self, latents: torch.Tensor) -> torch.Tensor:
        return self.vae.decode(latents).sample


WORKS = {
    "upscaler": ImageWork("Upscaler", upscaler, (1, 3, 288, 288), False),
    "upscaler-training": ImageWork("Upscaler", upscaler, (1, 3, 192, 192), True),
    "resnet": ImageWork("ResNet-50", resnet50, (1, 3, 1024, 1024), False),
    "deeplab": ImageWork("DeepLabV3", DeepLab, (1, 3, 512, 512), False),
    "vae": ImageWork("VAE decoder", VaeDecoder, (1, 4, 32, 32), False),
}
_short_upscaler, _narrow_vae = partial(upscaler, blocks=1), partial(VaeDecoder, (32,) * 4)
# `--small` takes these instead.
SMALL_WORKS = {
    "upscaler": ImageWork("Upscaler of one block", _short_upscaler, (1, 3, 96, 96), False),
    "upscaler-training": ImageWork("Upscaler of one block", _short_upscaler, (1, 3, 48, 48), True),
    "resnet": ImageWork("ResNet-50", resnet50, (1, 3, 96, 96), False),
    "deeplab": ImageWork("DeepLabV3", DeepLab, (1, 3, 48, 48), False),
    "vae": ImageWork("Narrow VAE decoder", _narrow_vae, (1, 4, 16, 16), False),
}
# The library that a work needs, if any.
NEEDS = {"resnet": "torchvision", "deeplab": "torchvision", "vae": "diffusers"}


def work_named(name: str, is_small: bool) -> ImageWork:
    return (SMALL_WORKS if is_small else WORKS)[name]


def share(name: str, is_small: bool, index: int, of: int) -> Callable[[], object]:
    """Returns one host's part of the limit: its rows, channels-last."""
    work = work_named(name, is_small)
    model, rows = work.model(), work.shape[2]
    part = slice(rows * index // of, rows * (index + 1) // of)
    return work.call(model, channels_last(model), part)
