"""A TCP connection that is encrypted and authenticated with AES-GCM, in large frames.

    each side   | 32 random bytes | size, frame, tag | size, frame, tag | ...

Each direction's key comes from the cluster key, the master's secret and both sides' random bytes,
by HKDF. A frame's nonce is its number, so none can be replayed, dropped or moved. Python's `ssl`
would do the same, but takes a call and a system call for every 16 KiB.
"""

import contextlib
import secrets
import socket
import struct
import threading
from collections.abc import Iterable
from itertools import count
from typing import Any

from add_package.errors import Malformed
from add_package.wire.blob import allocate
from add_package.wire.packing import pack, unpack

# A frame should stay in a core's own cache between its copy and its cipher.
_FRAME_BYTES = 256 << 10
_SIZE, _NONCE = struct.Struct("<I"), struct.Struct("<4xQ")
_TAG_BYTES, _RANDOM_BYTES, _KEY_BYTES = 16, 32, 16


def is_available() -> bool:
    """Says whether this Python has the cipher. A host needs none for Redis."""
    try:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    except ImportError:
        return False
    return hasattr(AESGCM, "decrypt_into")


class SecureStream:
    """Sends and reads encrypted messages and bytes on one socket.

    One thread may read, and any may send. Each failure, a forged frame too, is an `OSError`.
    """

    def __init__(self, connection: socket.socket, key: bytes, *, is_server: bool) -> None:
        """Exchanges the random bytes. The socket's timeout limits each pause, and no transfer."""
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        self.socket = connection
        ours, theirs = secrets.token_bytes(_RANDOM_BYTES), bytearray(_RANDOM_BYTES)
        connection.sendall(ours)
        self._receive(memoryview(theirs))
        salt = ours + theirs if is_server else bytes(theirs) + ours
        keys = HKDF(SHA256(), 2 * _KEY_BYTES, salt, b"add-package data plane 1").derive(key)
        ciphers = AESGCM(keys[:_KEY_BYTES]), AESGCM(keys[_KEY_BYTES:])
        self._sealer, self._opener = ciphers if is_server else ciphers[::-1]
        self._sent, self._received = map(_NONCE.pack, count()), map(_NONCE.pack, count())
        longest = _SIZE.size + _FRAME_BYTES + _TAG_BYTES
        self._room, self._incoming = allocate(2 * longest), allocate(longest)
        self._sending = threading.Lock()

    def send(self, message: object, buffers: Iterable[memoryview] = ()) -> int:
        """Sends a message and then these bytes, and returns the size of the message."""
        data = pack(message)
        try:
            with self._sending:
                filled = self._seal(memoryview(data), 0)
                for buffer in buffers:
                    for start in range(0, len(buffer), _FRAME_BYTES):
                        if filled >= _FRAME_BYTES:  # Small frames leave together.
                            self._flush(filled)
                            filled = 0
                        filled = self._seal(buffer[start : start + _FRAME_BYTES], filled)
                self._flush(filled)
        except BaseException:
            self.close()  # Nothing can follow half a frame, as Ctrl-C may leave.
            raise
        return len(data)

    def read(self, kind: Any) -> Any:
        """Returns the next message, which must be a `kind`."""
        frame = self._next_frame(_FRAME_BYTES)
        self._open(frame, data := memoryview(bytearray(len(frame) - _TAG_BYTES)))
        try:
            return unpack(data, kind)
        except Malformed as error:
            raise ConnectionError(str(error)) from error

    def read_into(self, target: memoryview) -> None:
        """Fills `target` with the next bytes."""
        while target:
            frame = self._next_frame(min(len(target), _FRAME_BYTES))
            self._open(frame, target[: (size := len(frame) - _TAG_BYTES)])
            target = target[size:]

    def close(self) -> None:
        hang_up(self.socket)

    def _seal(self, data: memoryview, at: int) -> int:
        """Encrypts a frame into the stream's room, and returns where it ends."""
        if len(data) > _FRAME_BYTES:
            raise ConnectionError("a request is too long")
        start = at + _SIZE.size
        end = start + len(data) + _TAG_BYTES
        _SIZE.pack_into(self._room, at, len(data))
        self._sealer.encrypt_into(next(self._sent), data, None, self._room[start:end])
        return end

    def _flush(self, size: int) -> None:
        unsent = self._room[:size]
        while unsent:  # The timeout of `sendall` would be for the whole.
            unsent = unsent[self.socket.send(unsent) :]

    def _next_frame(self, most: int) -> memoryview:
        self._receive(self._incoming[: _SIZE.size])
        if not 0 < (size := _SIZE.unpack_from(self._incoming)[0]) <= most:
            raise ConnectionError("a frame has a wrong size")
        self._receive(frame := self._incoming[: size + _TAG_BYTES])
        return frame

    def _open(self, frame: memoryview, target: memoryview) -> None:
        from cryptography.exceptions import InvalidTag

        try:
            self._opener.decrypt_into(next(self._received), frame, None, target)
        except InvalidTag:
            raise ConnectionError("a frame was not made with this cluster's key") from None

    def _receive(self, target: memoryview) -> None:
        while target:
            if not (size := self.socket.recv_into(target)):
                raise ConnectionError("the other end has hung up")
            target = target[size:]


def hang_up(connection: socket.socket) -> None:
    """Closes a socket, also for a thread that waits on it and for a process that has forked."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
