"""One row for each op that has a rule, and the model in which it is tried."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from support import Net, conv, randn, randomize

ACTIVATIONS = """ReLU ReLU6 LeakyReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid Hardtanh
    Sigmoid Tanh LogSigmoid Softplus Softsign Softshrink Hardshrink Tanhshrink PReLU Identity"""
IN_PLACE = "ReLU ReLU6 LeakyReLU ELU SELU CELU SiLU Mish Hardswish Hardsigmoid Hardtanh"


def iadd(x):
    y = x * 2
    y += x
    y /= 3
    return y


def unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


def shuffle(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


def last(layer):
    return Net(lambda self, x: self.layer(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), layer=layer)


def tokens(layer):
    """Applies a layer to the pixels as a sequence, of the shape (batch, pixels, channels)."""
    return Net(lambda self, x: self.layer(x.flatten(2).mT).mT.unflatten(2, (13, 10)), layer=layer)


def self_attention(attention, **options):
    return tokens(Net(lambda self, x: self.layer(x, x, x, **options)[0], layer=attention))


def over_channels(x):
    """As in Restormer, whose products sum over all pixels."""
    flat = x.flatten(2)
    weights = F.normalize(flat, dim=-1) @ F.normalize(flat.cos(), dim=-1).mT
    return (weights.softmax(-1) @ flat).view_as(x)


def with_vectors(x):
    return x * (x @ x[0, 0, 0])[..., None] + (x[0, 0, :, 0] @ x)[:, :, None]


def added_products(x):
    left, right, ignored = x[:, 0], x[:, 1, :10], torch.full((1,), torch.nan).to(x)
    scaled = torch.baddbmm(x[0, 0], left, right, beta=0.5, alpha=2)
    return torch.stack([scaled, torch.baddbmm(ignored, left, right, beta=0), left.bmm(right)], 1)


def lookups(x):
    index = ORDER.abs()
    gathered = x.gather(1, index.view(4, 1, 1).expand(3, 4, 13, 10))
    return gathered + x.index_select(1, index) + F.embedding(index, x[0, 0])[:, None]


def class_token(self, x):
    y = torch.cat([self.token.expand(len(x), -1, -1), x], 1).tanh()
    return y[:, 1:] + y[:, :1]


def levels(x):
    """As in YOLO's head."""
    return torch.cat([x.flatten(2), F.max_pool2d(x, 2).flatten(2), x[..., :1, :].flatten(2)], 2)


attend = F.scaled_dot_product_attention
ORDER = torch.tensor([2, 0, 0, -1])
# The first query sees no key.
VISIBLE = torch.ones(13, 13, dtype=torch.bool).tril(-1)

torch.manual_seed(0)  # These layers draw their weights before any fixture runs.
# Each takes a 3x4x13x10 tensor.
OPS = {
    **{name: getattr(nn, name)() for name in ACTIVATIONS.split()},
    **{f"{name} in place": getattr(nn, name)(inplace=True) for name in IN_PLACE.split()},
    "PReLU per channel": nn.PReLU(4),
    "Threshold": nn.Threshold(0.1, -2),
    "GELU tanh": nn.GELU("tanh"),
    "GLU": nn.GLU(1),
    "arithmetic": lambda x: (1 - x) * 2 / (x**2 + 1) - (-x) + 2 / (3 + x.abs()) + 2**x,
    "alpha": lambda x: torch.add(x, x.sin(), alpha=0.3).sub(x, alpha=2),
    "in-place arithmetic": iadd,
    "clamp": lambda x: x.clamp(min=-0.1).clamp_(max=0.3),
    "where": lambda x: torch.where((x > 0) & ~(x > 0.5), x, x.exp()).masked_fill(x < -0.4, 2),
    "maximum": lambda x: torch.max(x, x.flip(1)),
    "broadcast": lambda x: x * torch.arange(10.0).double() + torch.arange(39.0).view(3, 1, 13, 1),
    "own channel broadcast": lambda x: x * x[:, :1].sigmoid(),
    "cast": lambda x: (x * 8).round().float().to(torch.int32).type_as(x) + x.clone(),
    "detach": lambda x: x * x.detach(),
    "conv same": nn.Conv2d(4, 2, (2, 4), padding="same", dilation=(3, 1)),
    "conv valid": nn.Conv2d(4, 2, 3, padding="valid", bias=False),
    "conv grouped": nn.Conv2d(4, 6, 3, stride=2, groups=2),
    "conv depthwise": nn.Conv2d(4, 4, 5, padding=2, groups=4),
    "conv wide padding": nn.Conv2d(4, 2, 1, padding=7),
    **{
        f"conv {mode}": conv(4, 2, 5, padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "transposed": nn.ConvTranspose2d(4, 2, 3, stride=2),
    "transposed sparse": nn.ConvTranspose2d(4, 6, 2, (3, 4), 1, (2, 1), groups=2, dilation=(1, 2)),
    "max pool": nn.MaxPool2d(3, 2, 1),
    "max pool ceil": nn.MaxPool2d(2, ceil_mode=True),
    "max pool dilated": nn.MaxPool2d(3, 1, 1, 2),
    "max pool indices": lambda x: (
        F.max_pool2d(x, 3, 2, 1, return_indices=True)[1] * x[..., ::2, ::2]
    ),
    "fractional max pool": nn.FractionalMaxPool2d(2, output_ratio=0.6),
    "max unpool": unpool,
    "avg pool": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    "avg pool without padding": nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "avg pool divisor": nn.AvgPool2d(2, divisor_override=3),
    "lp pool": nn.LPPool2d(2, 3, 2),
    "adaptive avg": nn.AdaptiveAvgPool2d((5, 4)),
    "adaptive avg up": nn.AdaptiveAvgPool2d((None, 15)),
    "adaptive max": nn.AdaptiveMaxPool2d((3, 6)),
    "global avg": lambda x: x * F.adaptive_avg_pool2d(x, 1),
    "global max": lambda x: x * F.adaptive_max_pool2d(x, 1),
    "mean": lambda x: x - x.mean((2, 3), keepdim=True) + x.mean(3, True) * x.sum(1, keepdim=True),
    "mean of all": lambda x: x - x.mean(),
    "pad": lambda x: F.pad(x, (1, 5, 6, 0), value=0.5),
    "pad crops": lambda x: F.pad(x, (-2, 1, 3, -4, 1, 1)),
    "reflect": nn.ReflectionPad2d((6, 2, 0, 9)),
    "nearest": nn.Upsample(scale_factor=2),
    "nearest odd": nn.Upsample((17, 7)),
    "nearest-exact": nn.Upsample((9, 23), mode="nearest-exact"),
    "bilinear": nn.Upsample(scale_factor=2, mode="bilinear"),
    "bilinear corners": nn.UpsamplingBilinear2d((20, 7)),
    "bilinear fraction": nn.Upsample(scale_factor=(1.7, 0.6), mode="bilinear"),
    "bicubic": nn.Upsample(scale_factor=1.5, mode="bicubic", recompute_scale_factor=True),
    "antialias": lambda x: F.interpolate(x, (5, 4), mode="bilinear", antialias=True),
    "area": lambda x: F.interpolate(x, (4, 5), mode="area"),
    "pixel shuffle": nn.PixelShuffle(2),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x[:, :, 1:], 2),
    "crop": lambda x: x[:, :, 2:-3, 1::3].narrow(1, -3, 2),
    "index": lambda x: x[:, 1, None] + x.select(1, -1).unsqueeze(1) + x[..., -1:, :],
    "cat": lambda x: torch.cat([x, x.tanh(), x], 1),
    "cat in space": lambda x: torch.cat((x, x.tanh()), dim=-1),
    "cat samples": lambda x: torch.cat([x, x.tanh()]),
    "stack": lambda x: torch.stack([x, x.cos()], 2).flatten(1, 2),
    "chunk": lambda x: torch.mul(*x.chunk(2, 1)) + x.split([1, 3], dim=1)[0],
    "unbind": lambda x: torch.stack(x.unbind(1)[::-1], 1),
    "channel shuffle": nn.ChannelShuffle(2),
    "shuffle by views": shuffle,
    "transpose": lambda x: x.mT.movedim(0, 1).transpose(0, 1),
    "reshape mixes axes": lambda x: x.reshape(3, 2, 26, 10).reshape(2, 3, 10, 26),
    "expand": lambda x: x[:, :1].expand(-1, 3, -1, -1) + x.mean(2, True)[:, 1:].expand_as(x[:, 1:]),
    "flip and roll": lambda x: x.flip(2, 3).roll(2, 1),
    "softmax": lambda x: x.softmax(1) + F.log_softmax(x, dim=1) + x.softmax(-1),
    "argmax": lambda x: x * x.argmax(1, keepdim=True) + x.max(1, keepdim=True).values,
    "normalize": lambda x: F.normalize(x, dim=1) / x.norm(2, (2, 3), True) + x.std(1, keepdim=True),
    "local response norm": nn.LocalResponseNorm(3),
    "linear per pixel": last(nn.Linear(4, 5)),
    "matmul per pixel": last(Net(lambda self, x: x @ self.w, w=nn.Parameter(torch.randn(4, 3)))),
    "batched matmul": lambda x: x @ x[:1, :, :10].sin() + x[0, 0, :, :1] * (x[0, :, :1] @ x.mT @ x),
    "matmul with vectors": with_vectors,
    "bmm": added_products,
    "Gram matrix": lambda x: x * (f := x.reshape(12, -1)).mm(f.t()).mean(1).view(3, 4, 1, 1),
    "attention over channels": over_channels,
    "einsum": lambda x: torch.einsum("bchw,bdhw,d...->bc...", x, x.cos(), x[0, :, :2]),
    "einsum implicit": lambda x: torch.einsum("...Ba, ...Bb", [x, x[:1].sin()]),
    "einsum diagonal": lambda x: torch.einsum("bcii,bcij->bcij", x[:, :, 3:], x[:, :, :10]),
    "attention": lambda x: attend(x, x.sin(), x.cos(), VISIBLE, scale=0.3),
    "attention causal": lambda x: attend(x, x[:, :, 2:].sin(), x[:, :, 2:, 1:], is_causal=True),
    "attention biased": lambda x: attend(x, x[:1].sin(), x[:1], x[:, :1] @ x[:, 1:2].mT),
    "attention grouped": lambda x: attend(x, x[:, :2].sin(), x[:, 2:], enable_gqa=True),
    "multi-head attention": self_attention(nn.MultiheadAttention(4, 2, batch_first=True)),
    "transformer layer": tokens(nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)),
    "variance": lambda x: x / x.std((2, 3), keepdim=True) + x.var() + x.var(0, unbiased=False),
    "variance and mean": lambda x: torch.addcmul(x, *torch.var_mean(x, (0, 2, 3), keepdim=True)),
    "norms": lambda x: x / x.norm() + torch.linalg.vector_norm(x, 3, (2, 3), True) + x.norm(1, 0),
    "largest norm": lambda x: F.normalize(x, torch.inf, 2) + x.norm(torch.inf, 3, True),
    "index by positions": lambda x: x[:, ORDER] + x[:, [3, 1, 1, -4]] + x[1, None, :, ORDER[:1]],
    "index apart": lambda x: x[:, ORDER[:, None], :, [0, 9, 3]].permute(2, 0, 3, 1),
    "index side by side": lambda x: x[:, ORDER, [1, 2, 3, 12], None, :3],
    "lookups": lookups,
    "repeat": lambda x: x.repeat(1, 2, 1, 2) + x.tile(2).repeat_interleave(2, dim=1),
    "class token": tokens(Net(class_token, token=nn.Parameter(torch.randn(1, 1, 4)))),
    "cat levels": lambda x: levels(x).tanh().unflatten(2, (17, 10)),
    "layer norm per pixel": last(nn.LayerNorm(4)),
    "layer norm": nn.LayerNorm([4, 13, 10]),
    "batch norm eval": nn.BatchNorm2d(4).eval(),
    "batch norm": nn.BatchNorm2d(4),
    "batch norm cumulative": nn.BatchNorm2d(4, momentum=None, affine=False),
    "batch norm untracked": nn.BatchNorm2d(4, track_running_stats=False).eval(),
    "group norm": nn.GroupNorm(2, 4),
    "group norm of one": nn.GroupNorm(1, 4),
    "instance norm": nn.InstanceNorm2d(4),
    "instance norm tracked": nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    "instance norm eval": nn.InstanceNorm2d(4, track_running_stats=True).eval(),
    "dropout eval": nn.Dropout().eval(),
}


def between_convolutions(op):
    middle = copy.deepcopy(op) if isinstance(op, nn.Module) else Net(lambda self, x: op(x))
    model = randomize(nn.Sequential(conv(3, 4), middle).double())
    with torch.no_grad():
        return model.append(conv(model(randn(3, 3, 13, 10)).shape[1], 2))
