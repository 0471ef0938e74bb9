"""Arrays and calls that the tests of `infer_into` share."""

import numpy as np
import torch

import add_package as ap
from support import EXACT


class Watched:
    """An array that counts its reads, and notes the largest piece that was read or written."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.reads = self.largest = 0

    def __getitem__(self, region):
        piece = self.array[region]
        self.reads, self.largest = self.reads + 1, max(self.largest, piece.size)
        return piece

    def __setitem__(self, region, piece):
        self.largest = max(self.largest, piece.size)
        self.array[region] = piece


def infer(cluster, model, source, out, axes=None, tile=8):
    """Runs `infer_into` in small tiles, asserts that workers did it, and returns `last_run`."""
    fast = ap.distribute(model, cluster, split="space", tile=tile)
    ap.infer_into(fast, source, out, axes=axes)
    assert fast.last_run.jobs > 1 and fast.last_run.remote_fraction == 1
    return fast.last_run


def blank(*shape):
    """An `out` in which an element that was never written shows."""
    return np.full(shape, np.nan)


def assert_holds(out, expected):
    torch.testing.assert_close(torch.tensor(np.array(out[...])), expected.detach(), **EXACT)
