"""PyTorch's global switches that change a result. Workers follow the master's."""

from operator import attrgetter
from typing import Any

import torch

# The general ones first: setting them resets those below.
_SWITCHES = (
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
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
_read_switches = attrgetter(*_SWITCHES)


def read() -> tuple[Any, ...]:
    """Returns the default dtype and the switches, as values that can travel."""
    return str(torch.get_default_dtype()).removeprefix("torch."), *_read_switches(torch.backends)


def apply(values: tuple[Any, ...]) -> None:
    """Sets what `read` returned on the master."""
    if values != read():
        torch.set_default_dtype(getattr(torch, values[0]))
        for path, value in zip(_SWITCHES, values[1:], strict=True):
            owner, _, name = f"backends.{path}".rpartition(".")
            setattr(attrgetter(owner)(torch), name, value)
