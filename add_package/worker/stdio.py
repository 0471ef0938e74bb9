"""Sets up a worker's standard output and error, whose lines its supervisor puts in the log."""

import sys
from typing import TextIO

_streams: dict[str, TextIO] = {}


def reset_output() -> None:
    """Points `sys.stdout` and `sys.stderr` at the log, line-buffered and in UTF-8.

    It runs at the start, and again after each task, which may have replaced or closed them.
    """
    for name, number in (("stdout", 1), ("stderr", 2)):
        if name not in _streams or _streams[name].closed:
            _streams[name] = open(number, "w", 1, "utf-8", "replace", closefd=False)  # noqa: SIM115
        _streams[name].flush()
        setattr(sys, name, _streams[name])
