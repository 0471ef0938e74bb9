"""Shows a live line of progress for each host, and asks the user questions."""

import getpass
import sys
import threading
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from add_package.cluster.ssh.prompts import ProgressListener

_COLOURS = {"ready": "green", "failed": "red"}


class Terminal(ProgressListener):
    """Progress and questions on standard error. In a pipe, each change is a line of its own."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}
        self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
        self._is_live = sys.stderr.isatty()
        self._asking, self._drawing = threading.Lock(), threading.Lock()
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._drawing:
            self._is_closed = True
            self._live.stop()

    def progress(self, host: str, text: str) -> None:
        with self._drawing:
            changed, self._lines[host] = self._lines.get(host) != text, text
            if changed and not self._is_live and not self._is_closed:
                print(f"{host}: {text}", file=sys.stderr, flush=True)
            elif not self._asking.locked():
                self._draw()

    def secret(self, question: str) -> str | None:
        return self._ask(lambda: getpass.getpass(question))

    def confirm(self, question: str) -> bool:
        def ask() -> str:
            print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
            return sys.stdin.readline()

        return (self._ask(ask) or "").strip().lower() in ("y", "yes")

    def _ask(self, ask: Callable[[], str]) -> str | None:
        """Pauses the display for one question at a time. Returns None without a terminal."""
        if not (sys.stdin and sys.stdin.isatty()):
            return None
        with self._asking:
            with self._drawing:
                self._live.stop()
            try:
                return ask()
            except EOFError:
                return None

    def _draw(self) -> None:
        if self._is_live and not self._is_closed:
            table = Table.grid(padding=(0, 2))
            for host, text in self._lines.items():
                table.add_row(Text(host, "bold"), Text(text, _COLOURS.get(text, "")))
            self._live.start()
            self._live.update(table, refresh=True)
