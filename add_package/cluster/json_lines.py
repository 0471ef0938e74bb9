"""Messages between our own processes: marked lines of JSON, among whatever else a shell prints."""

import json
from typing import IO, Any

from add_package import errors

MARKER = b"add-package>"


def send(stream: IO[bytes], **message: Any) -> None:
    stream.write(MARKER + json.dumps(message).encode() + b"\n")
    stream.flush()


def receive(stream: IO[bytes], other_lines: list[str] | None = None) -> dict[str, Any] | None:
    """Returns the next message, or None at the end. Unmarked lines are added to `other_lines`."""
    while line := stream.readline(1 << 20):
        _, marked, message = line.partition(MARKER)
        if marked and line.endswith(b"\n"):
            return json.loads(message)
        if other_lines is not None and line.strip():
            other_lines.append(line.decode(errors="replace").strip())
    return None


def send_error(stream: IO[bytes], error: errors.Error) -> None:
    """Sends an error as a reply, for `raise_if_error` at the other end."""
    send(stream, error=str(error), kind=type(error).__name__)


def raise_if_error(reply: dict[str, Any]) -> dict[str, Any]:
    """Raises the error that a reply from `send_error` holds, and returns any other reply."""
    if "error" in reply:
        raise getattr(errors, reply["kind"], errors.Error)(reply["error"])
    return reply
