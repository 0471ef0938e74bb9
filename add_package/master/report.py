"""`fast.last_run`."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from add_package.tiling.regions import Region


class TileDone(NamedTuple):
    worker: str
    # The part of an output, of this shape, that the worker delivered.
    region: Region
    shape: tuple[int, ...]


@dataclass
class LastRun:
    """What the latest forward pass did, and its backward pass once that has run."""

    # Jobs that ran again because a worker, or Redis, lost them; or that overtook a straggler.
    retries: int = 0
    jobs_by_worker: dict[str, int] = field(default_factory=dict)
    bytes_sent: int = 0
    bytes_received: int = 0
    # Each op that ran on the master, and why.
    on_master: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    # Forward convolution FLOPs, by whether workers did them.
    _flops: Counter[bool] = field(default_factory=Counter)
    # The workers' seconds, all added up: of computing, and of fetching.
    _computed: float = 0.0
    _transferred: float = 0.0
    _tiles: list[TileDone] = field(default_factory=list)

    @property
    def jobs(self) -> int:
        """One for each tile, in each stage, forward and backward."""
        return sum(self.jobs_by_worker.values())

    @property
    def remote_fraction(self) -> float:
        """The workers' share of the forward convolution FLOPs, halos not counted."""
        total = self._flops.total()
        return self._flops[True] / total if total else float(self.jobs > 0)

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - started

    def __repr__(self) -> str:
        shares = ", ".join(f"{name} {count}" for name, count in sorted(self.jobs_by_worker.items()))
        lines = [
            f"{self.jobs} jobs in {self.seconds:.3f} s, {self.retries} retried"
            + (f" ({shares})" if shares else ""),
            f"workers did {self.remote_fraction:.0%} of the convolutions",
            f"sent {readable_size(self.bytes_sent)}, received {readable_size(self.bytes_received)}",
            *(f"on the master: {op}, because {reason}" for op, reason in self.on_master.items()),
        ]
        return "\n".join(lines)


def readable_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    return f"{count / 1e6:.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"
