"""Random generators do not travel: each copy would then draw the very same numbers."""

import random
from typing import Any

import numpy
import torch


def reduce(item: Any) -> Any:
    """As `__reduce__` would, or NotImplemented."""
    if type(item) in (random.Random, numpy.random.RandomState):
        return _seeded, (type(item),)
    if type(item) is numpy.random.Generator:
        return _seeded, (numpy.random.default_rng,)
    if type(item) is torch.Generator:
        return _seeded_torch, (item.device.type,)
    return NotImplemented


def _seeded(kind: Any) -> Any:
    return kind(random.getrandbits(32))


def _seeded_torch(device: str) -> torch.Generator:
    return torch.Generator(device).manual_seed(random.getrandbits(63))
