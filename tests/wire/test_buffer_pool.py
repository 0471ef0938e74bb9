"""A buffer is used again only once nothing refers to it."""

import gc

import numpy as np
import torch

from add_package.wire.buffer_pool import BufferPool

SIZE = 1 << 20


def address(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


def test_a_buffer_comes_back_only_after_its_last_view_is_gone():
    pool = BufferPool()
    pool.trim()
    first = pool.take(SIZE)
    place = address(first)
    assert place % 64 == 0
    views = [
        first[8:],
        np.frombuffer(first, "u4")[3:],
        torch.frombuffer(first, dtype=torch.int8)[5:],
    ]
    del first
    while views:
        gc.collect()
        assert not pool._free.get(SIZE)
        views.pop(0)
    assert address(pool.take(SIZE)) == place


def test_nothing_is_kept_without_a_master_to_free_it():
    pool = BufferPool()
    pool.take(SIZE)
    assert not pool._free
    pool.trim()
    held = pool.take(SIZE)
    pool.take(SIZE)
    assert pool._free
    pool.trim(is_last=True)
    del held
    assert not pool._free
