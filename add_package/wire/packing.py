"""msgpack, with one error for everything that can be wrong with bytes from outside."""

from collections.abc import Callable
from typing import Any

import msgpack

from add_package.errors import Malformed


def pack(value: object, default: Callable[[Any], object] | None = None) -> bytes:
    return msgpack.packb(value, default=default)


def unpack(
    data: bytes | memoryview, ext_hook: Callable[[int, bytes], object] = msgpack.ExtType
) -> Any:
    """Sequences arrive as tuples."""
    try:
        return msgpack.unpackb(data, use_list=False, strict_map_key=False, ext_hook=ext_hook)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise Malformed(f"not valid msgpack ({error!r})") from error
