"""A TCP relay between a program and Redis, which a test can pause or break."""

import contextlib
import socket
import threading
from dataclasses import replace


class Relay:
    """Listens on loopback at its own `address`. Traffic pauses while `is_connected` is clear."""

    def __init__(self, address):
        self._target = address.host, address.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = replace(address, port=self._listener.getsockname()[1])
        # A write that holds one of these byte strings breaks its connection, once for each: half
        # way through the write, or after it and before its reply.
        self.break_within, self.break_after = [], []
        self.is_connected = threading.Event()
        self.is_connected.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.is_connected.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                try:
                    server = socket.create_connection(self._target)
                except OSError:  # Redis is away.
                    client.close()
                    continue
                for ends in ((client, server, True), (server, client, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink, is_write):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.is_connected.wait()
                if is_write and self._take_match(self.break_within, data):
                    sink.sendall(data[: len(data) // 2])
                    break
                if is_write and self._take_match(self.break_after, data):
                    source.shutdown(socket.SHUT_RDWR)
                    sink.sendall(data)
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR if is_write else socket.SHUT_RDWR)

    def _take_match(self, words, data):
        """Removes the first of the `words` that is in the data, and says whether one was."""
        with contextlib.suppress(StopIteration, ValueError):
            words.remove(next(word for word in words if word in data))
            return True
        return False
