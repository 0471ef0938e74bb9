"""Signs records with the cluster key (HMAC-SHA256). Nothing from Redis is believed without that.

A record is the MessagePack array `[1, subject, signature, body]`. The subject (a job's or a
worker's id) has a fixed place and length, so that Redis scripts can read it without parsing.
Bodies name their payloads by hash, so the signature covers those too. A payload with a random name
is signed chunk by chunk instead.
"""

import hmac
import secrets
from functools import lru_cache
from typing import Any, Literal

import msgspec

from add_package.errors import Malformed
from add_package.wire.blob import Blob, Ref
from add_package.wire.limits import RECORD_BYTES
from add_package.wire.packing import pack, unpack

_ENVELOPE_VERSION = 1


class _Envelope(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    version: Literal[1]
    subject: str
    signature: bytes
    body: bytes


def new_id() -> str:
    """Returns sixteen random hexadecimal digits, which is the form of every subject and token."""
    return secrets.token_hex(8)


def seal(key: bytes, context: str, subject: str, body: object) -> bytes:
    """Returns a signed record. `context` says where it may be read, against replays elsewhere."""
    data = pack(body)
    return pack([_ENVELOPE_VERSION, subject, _signature(key, context, subject, data), data])


def unseal(key: bytes, context: str, record: bytes, kind: Any = Any) -> tuple[str, Any]:
    """Returns a record's subject, and its body as a `kind`. It checks the signature first."""
    if len(record) > RECORD_BYTES:
        raise Malformed(f"a record of {len(record):,} bytes is beyond the limit of 16 MiB")
    _, subject, signature, data = msgspec.structs.astuple(unpack(record, _Envelope))
    if not hmac.compare_digest(signature, _signature(key, context, subject, data)):
        raise Malformed("the signature was not made with this cluster's key")
    return subject, unpack(data, kind)


def sign_chunk(key: bytes, blob: Blob, index: int, prefix: bytes = b"") -> bytes:
    """Returns a chunk in the form that it has in Redis."""
    pieces = blob.pieces(index)
    tag = b"" if blob.ref.is_hash else _chunk_signature(key, blob.ref, index, pieces)
    return b"".join([prefix, *pieces, tag])


def check_chunk(key: bytes, ref: Ref, index: int, data: bytes | memoryview) -> memoryview:
    """Undoes `sign_chunk`. A forged chunk comes back empty, and so leaves its blob incomplete."""
    if ref.is_hash:
        return memoryview(data)
    chunk, tag = memoryview(data)[:-32], data[-32:]
    return (
        chunk if hmac.compare_digest(tag, _chunk_signature(key, ref, index, [chunk])) else chunk[:0]
    )


def _chunk_signature(key: bytes, ref: Ref, index: int, pieces: list[memoryview]) -> bytes:
    signer = hmac.new(key, pack(["chunk", ref, index]), "sha256")
    for piece in pieces:
        signer.update(piece)
    return signer.digest()


def _signature(key: bytes, context: str, subject: str, data: bytes) -> bytes:
    signer = _signer(key).copy()
    signer.update(pack([context, subject]) + data)
    return signer.digest()


@lru_cache(maxsize=8)
def _signer(key: bytes) -> hmac.HMAC:
    """Returns one that has taken in the key. A copy of it is twice as quick as a new one."""
    return hmac.new(key, digestmod="sha256")
