"""The caches that a host keeps from one run to the next, as `status` and `cache` see them."""

from pathlib import Path

from add_package.storage.disk_cache import DiskCache
from add_package.storage.folder_cache import FolderCache


class LastingCaches:
    """The data sets, weights and shared files under some folders."""

    def __init__(self, *parents: Path) -> None:
        self._caches = [kind(parent) for parent in set(parents) for kind in _KINDS]

    def size(self) -> int:
        return sum(cache.size() for cache in self._caches)

    def clear(self) -> None:
        for cache in self._caches:
            cache.clear()


_KINDS: tuple[type[DiskCache | FolderCache], ...] = DiskCache, FolderCache
