"""Which workers may take a job. A master has one list in Redis for each lane that it uses."""

import sys
from typing import NamedTuple

# Tiles are data, so every worker can run them.
TILES = "queue"
PYTHON = "{}.{}".format(*sys.version_info)


class Needs(NamedTuple):
    """Of a task."""

    # The version that made its bytecode, if it has any.
    python: str
    gpu: bool

    @property
    def lane(self) -> str:
        return f"tasks:{self.python}:{'gpu' * self.gpu}"

    @classmethod
    def of(cls, lane: str) -> "Needs":
        _, python, gpu = lane.split(":")
        return cls(python, bool(gpu))


def served(python: str, device: str, is_relief: bool) -> list[str]:
    """The lanes of a worker."""
    if is_relief:
        return [TILES]
    gpus = [False, True] if device.startswith(("cuda", "mps")) else [False]
    return [TILES, *(Needs(version, gpu).lane for version in ("", python) for gpu in gpus)]
