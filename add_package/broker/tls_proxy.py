"""Puts TLS and a password in front of a Redis that lacks them, so that it can stay on loopback."""

import asyncio
import contextlib
import hmac
import socket
import ssl
import threading
from pathlib import Path

from add_package.broker.address import Address
from add_package.broker.connection import connect_raw

# The time that a client has to send its password: ample on a slow link, yet idle ones go soon.
_AUTH_SECONDS = 10


class TlsProxy:
    """A proxy that serves on a thread of its own until the process ends."""

    def __init__(
        self, listener: socket.socket, certificate: Path, password: str, server: Address
    ) -> None:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        self._password, self._server = password.encode(), server

        async def serve() -> None:
            proxy = await asyncio.start_server(self._serve_client, sock=listener, ssl=context)
            await proxy.serve_forever()

        threading.Thread(target=lambda: asyncio.run(serve()), daemon=True).start()

    async def _serve_client(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            # Nothing that a stranger sends reaches the server.
            if not await asyncio.wait_for(self._has_password(reader), _AUTH_SECONDS):
                writer.write(b"-NOAUTH Authentication required.\r\n")
                return
            raw = await asyncio.to_thread(connect_raw, self._server)
            from_server, to_server = await asyncio.open_connection(sock=raw)
            writer.write(b"+OK\r\n")
            await asyncio.gather(_copy(reader, to_server), _copy(from_server, writer))

    async def _has_password(self, reader: asyncio.StreamReader) -> bool:
        """Says whether the client's first command is `AUTH` with the right password."""
        for expected in (b"*2", b"$4", b"AUTH"):
            if await reader.readline() != expected + b"\r\n":
                return False
        await reader.readline()
        return hmac.compare_digest(await reader.readline(), self._password + b"\r\n")


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 20):
            writer.write(data)
            await writer.drain()
