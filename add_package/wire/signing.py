"""Signed records: nothing read from Redis is believed without the cluster key's signature.

A record is the msgpack array `[1, subject, signature, body]`. The subject (a job's or a worker's
id) has a fixed place and length, so that Redis scripts can read it without parsing. Bodies name
their payloads by hash, so the signature covers those too.
"""

import hmac
import secrets
from typing import Any

from add_package.errors import Malformed
from add_package.wire.limits import RECORD_BYTES
from add_package.wire.packing import pack, unpack

_ENVELOPE_VERSION = 1


def new_id() -> str:
    """Sixteen hexadecimal digits: the form of every subject and token."""
    return secrets.token_hex(8)


def seal(key: bytes, context: str, subject: str, body: dict[str, Any]) -> bytes:
    """`context` says where the record may be read, so that it cannot be replayed elsewhere."""
    data = pack(body)
    return pack([_ENVELOPE_VERSION, subject, _signature(key, context, subject, data), data])


def unseal(key: bytes, context: str, record: bytes) -> tuple[str, dict[str, Any]]:
    """The subject and the body. The body is not parsed before its signature is checked."""
    if len(record) > RECORD_BYTES:
        raise Malformed(f"a record of {len(record):,} bytes is beyond the limit of 16 MiB")
    # Without these limits, a few forged bytes could claim arrays of millions of elements.
    match unpack(record, max_array_len=4, max_map_len=0, max_str_len=64, max_ext_len=0):
        case (1, str(subject), bytes(signature), bytes(data)):
            if not hmac.compare_digest(signature, _signature(key, context, subject, data)):
                raise Malformed("the signature was not made with this cluster's key")
            return subject, unpack(data)
    raise Malformed("not one of our records")


def _signature(key: bytes, context: str, subject: str, data: bytes) -> bytes:
    return hmac.digest(key, pack([context, subject]) + data, "sha256")
