"""msgpack, with one error for everything that can be wrong with bytes from outside."""

import threading
from collections.abc import Callable
from typing import Any

import msgpack

from add_package.errors import Malformed


class _Reused(threading.local):
    """A new packer allocates more memory than most of our records take time to pack."""

    def __init__(self) -> None:
        self.packer = msgpack.Packer()


_reused = _Reused()


def pack(value: object, default: Callable[[Any], object] | None = None) -> bytes:
    return msgpack.packb(value, default=default) if default else _reused.packer.pack(value)


def unpack(data: bytes | memoryview, **options: Any) -> Any:
    """Sequences arrive as tuples. msgpack refuses nesting beyond 1,024 levels."""
    try:
        return msgpack.unpackb(data, use_list=False, strict_map_key=False, **options)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise Malformed(f"not valid msgpack ({error!r:.200})") from error
