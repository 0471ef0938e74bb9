"""Encodes values as MessagePack, and checks them against a declared type when it decodes them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
from msgspec import msgpack

from add_package.errors import Malformed


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True, forbid_unknown_fields=True):
    """The base of every typed message. It travels as its class's name and its fields in order."""


def pack(value: object, extend: Callable[[Any], object] | None = None) -> bytes:
    """Encodes a value. `extend` converts the objects that MessagePack has no form for."""
    return msgpack.encode(value, enc_hook=extend)


def unpack(
    data: bytes | memoryview | msgspec.Raw,
    kind: Any = Any,
    extend: Callable[[int, memoryview], object] | None = None,
) -> Any:
    """Decodes a value of the type `kind`, or raises `Malformed`. `extend` undoes `pack`'s."""
    decoder = msgpack.Decoder(kind, ext_hook=extend) if extend else _decoder(kind)
    try:
        return decoder.decode(data)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError) as error:
        raise Malformed(f"not a valid message ({error!s:.200})") from error


_decoder = cache(msgpack.Decoder)
