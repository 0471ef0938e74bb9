"""The workers of one host fetch a large blob once, and none waits for one that has stalled."""

import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import pytest

from add_package.storage import fetch_lock, files
from add_package.storage.host_cache import HostCache
from add_package.wire.blob import Blob
from support import wait_until

MASTER = "a" * 16
SMALL, LARGE = Blob([b"s"]), Blob([b"L" * files.MIN_BYTES])


@pytest.fixture
def cache(tmp_path):
    tmp_path.chmod(0o700)
    return HostCache(tmp_path)


def read(cache, blob, on_fetch, mapped=False):
    """Returns the blob from the cache, and calls `on_fetch` if it has to be fetched."""

    def fetch(refs):
        return {ref: on_fetch() or blob.join() for ref in refs}

    return cache.fetch(MASTER, fetch, [blob.ref], mapped=mapped)[blob.ref]


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("blob", "fetches"), [(SMALL, 3), (LARGE, 1)])
def test_each_reader_gets_a_copy_of_its_own(cache, blob, fetches, mapped):
    fetched = []
    for _ in range(3):
        data = read(cache, blob, lambda: fetched.append(1), mapped)
        assert blob.ref.matches(data)
        data[0] = 0
    assert len(fetched) == fetches


def test_a_worker_waits_for_another_that_fetches_slowly(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(fetch_lock, "_HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(fetch_lock, "_STALLED_SECONDS", 1.0)
    fetched, beats, may_finish = [], set(), threading.Event()

    def has_outlasted_a_stall():
        beats.update(path.stat().st_mtime_ns for path in tmp_path.glob("*.alive"))
        return len(beats) > 30

    def fetch_slowly():
        fetched.append(1)
        assert may_finish.wait(60)

    with ThreadPoolExecutor(2) as threads:
        readers = [threads.submit(read, cache, LARGE, fetch_slowly) for _ in range(2)]
        wait_until(has_outlasted_a_stall)
        may_finish.set()
        assert all(LARGE.ref.matches(reader.result()) for reader in readers)
    assert len(fetched) == 1


def test_a_worker_fetches_for_itself_when_another_has_stalled(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(fetch_lock, "_STALLED_SECONDS", 0.1)
    with filelock.FileLock(cache._path(MASTER, LARGE.ref).with_suffix(".lock")):
        assert LARGE.ref.matches(read(cache, LARGE, lambda: None))


def test_a_folder_that_was_cleaned_away_only_costs_fetches(tmp_path):
    cache = HostCache(tmp_path / "gone")
    assert LARGE.ref.matches(read(cache, LARGE, lambda: None))
    assert cache.save("result", LARGE) is None
    assert not cache.folder.exists()


def test_only_a_large_payload_is_saved_and_its_reader_removes_it(cache, tmp_path):
    assert cache.save("small", SMALL) is None
    assert LARGE.ref.matches(files.take(cache.save("large", LARGE)))
    assert not list(tmp_path.iterdir())
