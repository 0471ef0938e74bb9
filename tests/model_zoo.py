"""Real architectures, as their libraries build them, with a small input each."""

import contextlib
import functools
import importlib.util
import os
import tempfile
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from add_package.bench.models import vision

os.environ["KERAS_BACKEND"] = "torch"


def library(name):
    """Imports it, or skips the test if it is not installed or does not support this torch."""
    if not importlib.util.find_spec(top := name.partition(".")[0]):
        pytest.skip(f"{top} is not installed")
    if importlib.util.find_spec("torchvision"):  # Most of them import it.
        vision()
    try:
        return importlib.import_module(name)
    except AttributeError as error:
        if error.obj is not torch.jit:
            raise
        pytest.skip(f"{top} needs TorchScript, which torch {torch.__version__} lacks")


def block(before, after):
    return nn.Sequential(
        *(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
        *(nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(inplace=True)),
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 16)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (8, 4)])
        self.merge = nn.ModuleList([block(2 * n, n) for n in (8, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        skips = [x := self.down[0](x)]
        skips += [x := down(F.max_pool2d(x, 2)) for down in self.down[1:]]
        for up, merge, skip in zip(self.up, self.merge, skips[-2::-1], strict=True):
            x = up(x)
            x = F.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
            x = merge(torch.cat([skip, x], 1))
        return self.head(x)


class Upscaler(nn.Module):
    """In ESRGAN's style: residual dense blocks, then nearest and sub-pixel upsampling."""

    def __init__(self):
        super().__init__()
        conv = functools.partial(nn.Conv2d, kernel_size=3, padding=1)
        self.first, self.up, self.last = conv(12, 8), conv(8, 8), conv(8, 12)
        self.blocks = nn.ModuleList(
            nn.ModuleList([conv(8, 4), conv(12, 4), conv(16, 8)]) for _ in range(2)
        )

    def forward(self, x):
        x = trunk = self.first(F.pixel_unshuffle(x, 2))
        for *dense, out in self.blocks:
            features = [x]
            for layer in dense:
                features.append(F.leaky_relu(layer(torch.cat(features, 1)), 0.2, inplace=True))
            x = out(torch.cat(features, 1)) * 0.2 + x
        x = F.leaky_relu(self.up(F.interpolate(x + trunk, scale_factor=2)), 0.2)
        return F.pixel_shuffle(self.last(x), 2)


class AudioNet(nn.Module):
    """A strided encoder, gated causal convolutions with weight norm, and a decoder."""

    def __init__(self):
        super().__init__()
        norm = nn.utils.parametrizations.weight_norm
        self.encode = nn.Sequential(nn.Conv1d(1, 8, 16, 4), nn.BatchNorm1d(8), nn.PReLU())
        self.gates = nn.ModuleList(norm(nn.Conv1d(8, 16, 3, dilation=2**i)) for i in range(4))
        self.decode = nn.Sequential(nn.GroupNorm(1, 8), nn.ConvTranspose1d(8, 1, 16, 4))

    def forward(self, x):
        x = self.encode(x)
        for gate in self.gates:
            signal, opening = gate(F.pad(x, (2 * gate.dilation[0], 0))).chunk(2, 1)
            x = x + signal.tanh() * opening.sigmoid()
        return self.decode(x)


def keras_cnn():
    import keras

    # Otherwise Keras computes many ops of a float64 model in float32.
    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((20, 20, 3)),
            layers.Conv2D(6, 3, padding="same", activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.SeparableConv2D(8, 3, strides=2, padding="same", activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(4),
        ]
    )


def monai_unet():
    return library("monai.networks.nets").UNet(
        3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2
    )


def narrow_vgg():
    model = vision().VGG(vision().vgg.make_layers([8, "M", 16, "M", 16, 16, "M"], True), 10)
    model.classifier = nn.Sequential(nn.Linear(16 * 49, 32), nn.ReLU(True), nn.Linear(32, 10))
    return model


def narrow_efficientnet():
    stage = vision().efficientnet.MBConvConfig
    stages = [stage(1, 3, 1, 8, 8, 1), stage(4, 3, 2, 8, 16, 2), stage(4, 5, 2, 16, 24, 2)]
    return vision().EfficientNet(stages, dropout=0, num_classes=10)


def narrow_convnext():
    stage = vision().convnext.CNBlockConfig
    stages = [stage(8, 16, 1), stage(16, 24, 2), stage(24, None, 1)]
    return vision().ConvNeXt(stages, 0.2, layer_scale=0.5, num_classes=10)


def narrow_deeplab():
    deeplab = vision().segmentation.deeplabv3
    trunk = vision().mobilenet_v3_small(width_mult=0.25, dilated=True).features
    backbone = vision()._utils.IntermediateLayerGetter(trunk, {"11": "out"})
    head = nn.Sequential(deeplab.ASPP(trunk[11].out_channels, [2, 4, 6], 8), nn.Conv2d(8, 5, 1))
    return deeplab.DeepLabV3(backbone, head)


def swinir(**options):
    architecture = library("spandrel.architectures.SwinIR").SwinIR
    return architecture(mlp_ratio=2, upscale=2, upsampler="pixelshuffledirect", **options)


def nafnet(**options):
    return library("spandrel.architectures.NAFNet").NAFNet(**options)


def restormer(**options):
    return library("spandrel_extra_arches.architectures.Restormer").Restormer(**options)


def vit(patch, layers, heads, width):
    model = vision().VisionTransformer(64, patch, layers, heads, width, 4 * width, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.1)  # Its zeros would hide every other layer.
    return model


def timm_vit(**options):
    return library("timm").create_model("vit_tiny_patch16_224", img_size=64, **options)


def yolo(scale=None):
    with contained_ultralytics():
        tasks = library("ultralytics.nn.tasks")
        config = tasks.yaml_model_load("yolo11n.yaml")
        if scale:
            config["scales"]["n"] = scale
        return tasks.DetectionModel(config, nc=4, verbose=False)


@contextlib.contextmanager
def contained_ultralytics():
    """Keeps it off the network and out of the home folder, and undoes what its import patches."""
    printing = dict(vars(torch._tensor_str.PRINT_OPTS))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "0", "YOLO_VERBOSE": "0"}
        for context in (
            mock.patch.dict(os.environ, settings, YOLO_CONFIG_DIR=folder),
            mock.patch.object(torch, "save", torch.save),
            mock.patch.object(Image, "open", Image.open),
            np.printoptions(),
            warnings.catch_warnings(),
        ):
            stack.enter_context(context)
        stack.callback(torch.set_printoptions, **printing)
        yield


def vae_decoder(widths, layers, groups):
    """The decoder of Stable Diffusion's autoencoder."""
    decoder = library("diffusers.models.autoencoders.vae").Decoder
    return decoder(4, 3, ["UpDecoderBlock2D"] * len(widths), widths, layers, groups)


IMAGES = (4, 3, 64, 56)
# Name: a narrow model for the tests, the full one if it differs, and the input's shape.
ZOO = {
    "ResNet": (
        lambda: vision().ResNet(vision().resnet.Bottleneck, [1] * 4, 10, width_per_group=4),
        lambda: vision().resnet50(),
        IMAGES,
    ),
    "VGG": (narrow_vgg, lambda: vision().vgg11_bn(), IMAGES),
    "DenseNet": (
        lambda: vision().DenseNet(4, (2, 2, 2), 8, num_classes=10),
        lambda: vision().densenet121(),
        IMAGES,
    ),
    "MobileNetV3": (
        lambda: vision().mobilenet_v3_small(width_mult=0.25, num_classes=10),
        lambda: vision().mobilenet_v3_large(),
        IMAGES,
    ),
    "EfficientNet": (narrow_efficientnet, lambda: vision().efficientnet_b0(), IMAGES),
    "ConvNeXt": (narrow_convnext, lambda: vision().convnext_tiny(layer_scale=0.5), IMAGES),
    "DeepLabV3": (
        narrow_deeplab,
        lambda: vision().segmentation.deeplabv3_resnet50(weights_backbone=None, aux_loss=True),
        IMAGES,
    ),
    "U-Net": (UNet, None, (4, 3, 45, 38)),
    "MONAI 3-D UNet": (monai_unet, None, (2, 1, 16, 16, 16)),
    "ESRGAN-style upscaler": (Upscaler, None, (2, 3, 40, 36)),
    "1-D audio net": (AudioNet, None, (4, 1, 1000)),
    "Keras CNN": (keras_cnn, None, (4, 20, 20, 3)),
    "SwinIR": (
        lambda: swinir(img_size=16, embed_dim=8, depths=[2], num_heads=[2], window_size=4),
        lambda: swinir(embed_dim=60, depths=[6] * 4, num_heads=[6] * 4, window_size=8),
        (2, 3, 16, 24),
    ),
    "NAFNet": (
        lambda: nafnet(width=4, middle_blk_num=1, enc_blk_nums=[1], dec_blk_nums=[1]),
        lambda: nafnet(width=32, middle_blk_num=1, enc_blk_nums=[1] * 4, dec_blk_nums=[1] * 4),
        (2, 3, 32, 32),
    ),
    "Restormer": (
        lambda: restormer(dim=4, num_blocks=[1, 1, 0, 0], num_refinement_blocks=0),
        restormer,
        (2, 3, 32, 32),
    ),
    "ViT": (lambda: vit(16, 2, 2, 8), lambda: vit(8, 12, 3, 192), (2, 3, 64, 64)),
    "timm's ViT": (lambda: timm_vit(depth=2, embed_dim=12), timm_vit, (2, 3, 64, 64)),
    "YOLO": (lambda: yolo(scale=[0.5, 0.125, 1024]), yolo, (2, 3, 64, 64)),
    "VAE decoder": (
        lambda: vae_decoder([4, 8], 0, 2),
        lambda: vae_decoder([128, 256, 512, 512], 2, 32),
        (2, 4, 6, 4),
    ),
}
