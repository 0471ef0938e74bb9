"""Lines of JSON between our own processes, among whatever else a shell may print."""

import json
from typing import IO, Any

MARKER = b"add-package>"


def send(stream: IO[bytes], **message: Any) -> None:
    stream.write(MARKER + json.dumps(message).encode() + b"\n")
    stream.flush()


def receive(stream: IO[bytes], other_lines: list[str] | None = None) -> dict[str, Any] | None:
    """None at the end of the stream."""
    while line := stream.readline(1 << 20):
        _, marked, message = line.partition(MARKER)
        if marked and line.endswith(b"\n"):
            return json.loads(message)
        if other_lines is not None and line.strip():
            other_lines.append(line.decode(errors="replace").strip())
    return None
