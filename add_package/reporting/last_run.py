"""Defines `fast.last_run`, the report of a distributed model's latest call."""

import contextlib
import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from add_package.errors import BadType, Error
from add_package.reporting import notebook
from add_package.reporting.sizes import readable_size
from add_package.reporting.trace import Trace
from add_package.tiling.regions import Region


class TileDone(NamedTuple):
    """A tile of the forward pass and its worker, for the demo's picture."""

    worker: str
    # The part of an output, of this shape, that the worker delivered.
    region: Region
    shape: tuple[int, ...]


@dataclass
class LastRun:
    """What the latest forward pass did, and its backward pass once that has run."""

    # How many jobs ran again because a worker or Redis lost them, or overtook a straggler.
    retries: int = 0
    jobs_by_worker: dict[str, int] = field(default_factory=dict)
    bytes_sent: int = 0
    bytes_received: int = 0
    # The borders and statistics that workers sent each other, past the master.
    bytes_between_workers: int = 0
    # Each op that ran on the master, and why.
    on_master: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    # The forward convolution FLOPs, by whether workers did them.
    _flops: Counter[bool] = field(default_factory=Counter)
    # The seconds that all workers together spent on computing, and on fetching.
    _computed: float = 0.0
    _transferred: float = 0.0
    _tiles: list[TileDone] = field(default_factory=list)
    _trace: Trace = field(default_factory=Trace)

    @property
    def jobs(self) -> int:
        """Returns the number of jobs: one for each tile in each stage, forward and backward."""
        return sum(self.jobs_by_worker.values())

    @property
    def remote_fraction(self) -> float:
        """Returns the workers' share of the forward convolution FLOPs, halos not counted."""
        total = self._flops.total()
        return self._flops[True] / total if total else float(self.jobs > 0)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes what the master and each worker did when, as a Chrome trace.

        All times are on the master's clock. The file opens at ui.perfetto.dev.
        """
        if not isinstance(path, str | os.PathLike):
            raise BadType(f"path is {path!r}. Give a file's name, such as 'trace.json'.")
        text = json.dumps(self._trace.for_chrome(summary=repr(self)))
        try:
            Path(path).write_text(text, "utf-8")
        except OSError as error:
            raise Error(
                f"Cannot save the trace to {path}: {error.strerror or error}. "
                "Name a file in a folder that exists and that you may write to."
            ) from error

    @contextlib.contextmanager
    def _timing(self) -> Iterator[None]:
        """Times the forward pass on its first use, and a part of a backward pass on later ones."""
        name, started = "backward" if self._trace.spans else "forward", time.perf_counter()
        try:
            with self._trace.span(name):
                yield
        finally:
            self.seconds += time.perf_counter() - started

    def __repr__(self) -> str:
        shares = ", ".join(f"{name} {count}" for name, count in sorted(self.jobs_by_worker.items()))
        headline, *rest = self._lines()
        return "\n".join([f"{headline} ({shares})" if shares else headline, *rest])

    def _repr_html_(self) -> str:
        return notebook.as_html(self._lines(), self.jobs_by_worker, self._trace.slices())

    def _lines(self) -> list[str]:
        """Returns the summary that both the text and the notebook's form show."""
        ops_by_reason = defaultdict(list)
        for op, reason in self.on_master.items():
            ops_by_reason[reason].append(op)
        traffic = f"sent {readable_size(self.bytes_sent)}"
        traffic += f", received {readable_size(self.bytes_received)}"
        if self.bytes_between_workers:
            traffic += f", {readable_size(self.bytes_between_workers)} between workers"
        return [
            f"{self.jobs} jobs in {self.seconds:.3f} s, {self.retries} retried",
            f"workers did {self.remote_fraction:.0%} of the convolutions",
            traffic,
            *(
                f"on the master: {', '.join(ops)}, because {reason}"
                for reason, ops in ops_by_reason.items()
            ),
        ]
