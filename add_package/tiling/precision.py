"""PyTorch's global switches that change a result. Workers follow the master's."""

import contextlib
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import torch


class _Switches(NamedTuple):
    """The default dtype, and then the switches at `_PATHS`, in that order.

    The general switches come first, because the others inherit from them unless they are set.
    """

    dtype: str
    fp32: str
    cudnn: str
    cudnn_conv: str
    cudnn_rnn: str
    cuda_matmul: str
    mkldnn_conv: str
    mkldnn_matmul: str
    cudnn_enabled: bool
    cudnn_deterministic: bool
    cudnn_benchmark: bool
    mkldnn_enabled: bool
    fp16_reduction: bool
    bf16_reduction: bool


# Where each switch is, under `torch.backends`.
_PATHS = (
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "cudnn.enabled",
    "cudnn.deterministic",
    "cudnn.benchmark",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
)
_read_switches = attrgetter(*_PATHS)


def read() -> _Switches:
    """Returns the default dtype and the switches, as values that can travel."""
    dtype = str(torch.get_default_dtype()).removeprefix("torch.")
    return _Switches(dtype, *_read_switches(torch.backends))


def has_tf32(device: torch.device) -> bool:
    """Says whether a device would round float32 to TF32: an RTX 30 does, and all since."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_properties(device).major >= 8


def for_workers(device: torch.device) -> tuple[Any, ...]:
    """Returns the switches with which workers give what plain PyTorch gives on this device.

    cuDNN uses TF32 by default. A master without TF32 has not asked for that, unless it has set
    one of the general switches.
    """
    switches = read()
    if has_tf32(device) or switches.cudnn == "tf32":
        return tuple(switches)
    return tuple(switches._replace(cudnn_conv="ieee", cudnn_rnn="ieee"))


def allows_tf32(values: tuple[Any, ...]) -> bool:
    """Says whether these switches let convolutions use TF32."""
    return _Switches(*values).cudnn_conv == "tf32"


def apply(values: tuple[Any, ...], *, is_gpu: bool = True) -> None:
    """Sets what `read` or `for_workers` returned. On a CPU, it leaves cuDNN's TF32 as it is."""
    if (now := read()) == values:
        return
    wanted = _Switches(*values)
    if not is_gpu:
        wanted = wanted._replace(cudnn_conv=now.cudnn_conv, cudnn_rnn=now.cudnn_rnn)
    if wanted == now:
        return
    torch.set_default_dtype(getattr(torch, wanted.dtype))
    # The older switches must agree with the newer ones, or reading them raises.
    torch.backends.cudnn.allow_tf32 = wanted.cudnn_conv == "tf32"
    high = "medium" if wanted.mkldnn_matmul == "bf16" else "high"
    torch.set_float32_matmul_precision(high if wanted.cuda_matmul == "tf32" else "highest")
    for path, value in zip(_PATHS, wanted[1:], strict=True):
        owner, _, name = f"backends.{path}".rpartition(".")
        setattr(attrgetter(owner)(torch), name, value)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Makes float32 mean float32 on every device, and restores the switches afterwards."""
    before = read()
    try:
        apply(tuple("ieee" if value == "tf32" else value for value in before))
        yield
    finally:
        apply(before)
