"""A cable between a program and Redis, which a test can cut."""

import contextlib
import socket
import threading
from dataclasses import replace


class Relay:
    def __init__(self, address):
        self._target = address.host, address.port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = replace(address, port=self._listener.getsockname()[1])
        # Writes with one of these words break their connection: before the end, or unanswered.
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
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(self._target)
                except OSError:  # Redis is away.
                    near.close()
                    continue
                for ends in ((near, far, True), (far, near, False)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, is_write):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.is_connected.wait()
                if is_write and self._breaks(self.break_within, data):
                    sink.sendall(data[: len(data) // 2])
                    break
                if is_write and self._breaks(self.break_after, data):
                    source.shutdown(socket.SHUT_RDWR)
                    sink.sendall(data)
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR if is_write else socket.SHUT_RDWR)

    def _breaks(self, words, data):
        with contextlib.suppress(StopIteration, ValueError):
            words.remove(next(word for word in words if word in data))
            return True
        return False
