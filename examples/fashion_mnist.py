"""Reads Fashion-MNIST: 70,000 grey pictures of clothes, 28x28 pixels each, in ten classes.

Han Xiao, Kashif Rasul and Roland Vollgraf made it at Zalando Research (2017), under the MIT
licence: https://github.com/zalandoresearch/fashion-mnist
"""

import gzip
import os
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

# Of the training pixels, scaled to run from 0 to 1.
_MEAN, _DEVIATION = 0.2860, 0.3530
_HOW_TO_GET_IT = """\
On Debian or Ubuntu: sudo apt-get install dataset-fashion-mnist
Anywhere else, download the four .gz files (30 MB) from
    https://github.com/zalandoresearch/fashion-mnist/tree/master/data/fashion
and put them, still packed, into ./data or into the folder that FASHION_MNIST names."""


def load(train: bool, limit: int | None = None) -> TensorDataset:
    """Normalised float32 images of the shape Nx1x28x28, and int64 labels."""
    part = "train" if train else "t10k"
    labels = _read(f"{part}-labels-idx1-ubyte.gz")[:limit]
    images = pixels(train)[:limit, None].float().div_(255).sub_(_MEAN).div_(_DEVIATION)
    return TensorDataset(images, labels.long())


def pixels(train: bool) -> torch.Tensor:
    """The images as they are stored: uint8, Nx28x28."""
    return _read(f"{'train' if train else 't10k'}-images-idx3-ubyte.gz")


def find(name: str = "train-images-idx3-ubyte.gz") -> Path | None:
    return next((folder / name for folder in _folders() if (folder / name).is_file()), None)


def _folders() -> list[Path]:
    if chosen := os.environ.get("FASHION_MNIST"):
        return [Path(chosen)]
    return [Path("data"), Path("/usr/share/datasets/fashion-mnist")]


def _read(name: str) -> torch.Tensor:
    """An idx file is three bytes of type, the rank, each size as four bytes, and the values."""
    if not (file := find(name)):
        folders = " or ".join(map(str, _folders()))
        sys.exit(f"Fashion-MNIST's {name} is not in {folders}.\n{_HOW_TO_GET_IT}")
    try:
        data = gzip.decompress(file.read_bytes())
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return torch.tensor(np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape))
    except (OSError, EOFError, IndexError, ValueError, zlib.error) as error:
        sys.exit(f"Cannot read {file} ({error}). Get it again.\n{_HOW_TO_GET_IT}")
