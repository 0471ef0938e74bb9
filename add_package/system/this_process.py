"""Names this process, and sets up its signals, its output and its terminal."""

import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from add_package.system.network import host_name


def program_name() -> str:
    """Returns this script, its process and its computer, in words."""
    script = Path(sys.argv[0]) if sys.argv else Path()
    name = script.parent.name if script.name == "__main__.py" else script.name
    shown = "python" if name in ("", "-", "-c") else name.encode(errors="replace").decode()
    return f"{shown} ({os.getpid()} on {host_name()})"


def on_termination(action: Callable[[], None]) -> None:
    """Calls `action` when the system or the user asks this process to end."""
    for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: action())


def write_errors_in_utf8() -> None:
    """Makes `sys.stderr` UTF-8 for the process that reads it. Windows would use its code page."""
    if sys.platform == "win32" and isinstance(sys.stderr, io.TextIOWrapper):
        sys.stderr.reconfigure(encoding="utf-8", errors="backslashreplace")


def raise_oom_score() -> None:
    """Asks Linux to kill this process, rather than Redis or the master, when memory runs out."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


@contextlib.contextmanager
def restoring_terminal() -> Iterator[None]:
    """Switches the terminal's echo back on at the end.

    A password prompt on another thread cannot do that after Ctrl-C.
    """
    if sys.platform != "win32" and sys.stdin and sys.stdin.isatty():
        import termios

        settings = termios.tcgetattr(sys.stdin)
        try:
            yield
        finally:
            with contextlib.suppress(termios.error):
                # Only a prompt's change: in the background, setting anything would stop us.
                if settings[3] & ~termios.tcgetattr(sys.stdin)[3] == termios.ECHO:
                    termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)
    else:
        yield
