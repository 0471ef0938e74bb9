"""A worker's memory cache keeps to its budget, and to what masters still want."""

import pytest

from add_package.storage.memory_cache import MemoryCache

A, B, C = ((digest, None) for digest in (b"a", b"b", b"c"))


def test_what_was_used_longest_ago_is_evicted_first():
    cache = MemoryCache(20, outlives_masters=False)
    cache.put(A, "master", "a", 10)
    cache.put(B, "master", "b", 10)
    cache.get(A, "master")
    cache.put(C, "master", "c", 10)
    assert [cache.get(key, "master") for key in (A, B, C)] == ["a", None, "c"]
    cache.resize(10)
    assert (cache.pop(A), cache.pop(C), cache.size) == (None, "c", 0)


@pytest.mark.parametrize("outlives_masters", [False, True])
def test_a_sweep_drops_what_its_master_does_not_want(outlives_masters):
    cache = MemoryCache(100, outlives_masters=outlives_masters)
    for key, master in ((A, "live"), (B, "live"), (C, "gone")):
        cache.put(key, master, "value", 1)
    cache.sweep({"live": {b"a"}}.get)
    assert [cache.pop(key) is not None for key in (A, B, C)] == [True, False, outlives_masters]
