"""A host's disk cache replaces what is damaged, and evicts only what is not in use."""

import os
import time
import zlib
from types import SimpleNamespace

import pytest

from add_package.storage import disk_cache
from add_package.storage.disk_cache import DiskCache
from add_package.wire.blob import Blob

LARGE = Blob([b"large" * 20_000])
PIECES = [zlib.compress(b"small"), LARGE.ref]
WHOLE = b"small" + b"large" * 20_000


class CountingFetch(list):
    """Has an item for each blob that was fetched."""

    def __call__(self, refs):
        self.extend(refs)
        return {LARGE.ref: LARGE.join()}


def test_a_piece_is_fetched_once_and_again_when_it_is_damaged(tmp_path):
    fetch = CountingFetch()
    for _ in range(2):
        assert DiskCache(tmp_path).assemble(PIECES, fetch) == WHOLE
    assert len(fetch) == 1
    (tmp_path / "data-1" / LARGE.ref.digest.hex()).write_bytes(b"?" * LARGE.size)
    assert DiskCache(tmp_path).assemble(PIECES, fetch) == WHOLE
    assert len(fetch) == 2


def test_pieces_are_fetched_in_groups_and_each_once(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_GROUP_BYTES", 30)
    blobs = {(blob := Blob([bytes([n]) * 10])).ref: blob for n in range(4)}
    (a, b, c, d), fetches = blobs, []

    def fetch(refs):
        fetches.append(refs)
        return {ref: blobs[ref].join() for ref in refs}

    whole = DiskCache(tmp_path).assemble([a, b, a, zlib.compress(b"-"), c, b, d], fetch)
    assert whole == b"%s-%s" % tuple(
        b"".join(bytes([n]) * 10 for n in part) for part in ((0, 1, 0), (2, 1, 3))
    )
    assert fetches == [[a, b], [c, d]]


def test_a_damaged_block_is_removed(tmp_path):
    cache = DiskCache(tmp_path)
    cache.put("whole", zlib.compress(b"rows"))
    cache.put("cut", zlib.compress(b"rows")[:-1])
    assert [cache.get(name, zlib.decompress) for name in ("whole", "cut")] == [b"rows", None]
    assert cache.names() == {"whole"}


@pytest.mark.parametrize("obstacle", ["a full disk", "a file in the folder's place"])
def test_a_cache_that_cannot_be_written_only_costs_fetches(tmp_path, monkeypatch, obstacle):
    if obstacle == "a full disk":
        monkeypatch.setattr(disk_cache.shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))
    else:
        (tmp_path / "data-1").touch()
    cache, fetch = DiskCache(tmp_path), CountingFetch()
    assert [cache.assemble(PIECES, fetch) for _ in range(2)] == [WHOLE] * 2
    assert len(fetch) == 2


@pytest.mark.parametrize(
    ("is_temporary", "kept"), [(False, {"in use", "new", "old"}), (True, {"in use", "new"})]
)
def test_eviction_takes_the_oldest_and_spares_what_is_in_use(tmp_path, is_temporary, kept):
    cache = DiskCache(tmp_path, is_temporary=is_temporary)
    for name, days in {"new": 1, "old": 2, "expired": 31, "in use": 40}.items():
        cache.put(name, bytes(100))
        os.utime(tmp_path / "data-1" / name, (0, time.time() - days * 24 * 3600))
    cache.tidy([], {"in use"}, 100)
    assert cache.names() == kept
