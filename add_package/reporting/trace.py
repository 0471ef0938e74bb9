"""Records what the master and each worker did when during one call, on the master's clock.

A worker's times are on a clock of its own. `clock_offset`, which the dashboard uses
too, finds the offset between the two from all of that worker's jobs, as NTP does. A job begins
after the master has sent it, and ends before the master has its result:

    master   sent ------------------------------------------ arrived
    worker         fetching ... computing ... sending ... sent

Clocks drift, so each job is then moved as far as it takes to keep it within its own bounds.
"""

import contextlib
import threading
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from add_package.broker.messages import Times
from add_package.broker.submission import Reply, Submission, clock_offset

MASTER = "master"
FETCH, COMPUTE, SEND = "fetch", "compute", "send"
# Saved traces carry this. Their format is released, so a change of it needs a new number.
_FORMAT_VERSION = 1


class Slice(NamedTuple):
    """A bar in the timeline. Two slices of one track are apart, or one is inside the other."""

    # It is `MASTER`, or a worker's name.
    process: str
    track: str
    name: str
    # Both are in seconds since the call began.
    start: float
    end: float
    details: dict[str, Any]


@dataclass
class _Span:
    """Something that the master did, timed by `perf_counter`."""

    name: str
    thread: int
    start: float
    # Until it ends, it has no length.
    end: float


class _Trip(NamedTuple):
    """One job's way to a worker and back. `sent` and `arrived` are on the master's clock."""

    worker: str
    sent: float
    arrived: float
    times: Times
    kind: str
    # What the trace says of a tile's job: which tile, and which stage of which pass.
    details: dict[str, Any]
    bytes_sent: int
    bytes_received: int


@dataclass
class Trace:
    """The master's spans and the workers' jobs in one call."""

    # They are in the order of their starts.
    spans: list[_Span] = field(default_factory=list)
    # They are kept by worker id, since a worker that starts again may have another clock.
    _trips: dict[str, list[_Trip]] = field(default_factory=dict)
    # When a span last began or ended.
    _last_edge: float = 0.0

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        """Records the time within the `with` block as a span of the calling thread."""
        now = self._last_edge = time.perf_counter()
        self.spans.append(span := _Span(name, threading.get_ident(), now, now))
        try:
            yield
        finally:
            span.end = self._last_edge = time.perf_counter()

    def span_since_last(self, name: str) -> None:
        """Records the time since a span last began or ended as a span of its own."""
        if self.spans:
            start, self._last_edge = self._last_edge, time.perf_counter()
            self.spans.append(_Span(name, threading.get_ident(), start, self._last_edge))

    def note(self, submission: Submission, reply: Reply) -> None:
        """Adds a job that has been answered."""
        job, tile_map = submission.job, submission.tile_map
        details = {"tile": getattr(job, "tile", None), "step": tile_map.title} if tile_map else {}
        moments = submission.sent_at, reply.arrived, reply.times
        sizes = submission.bytes_sent, reply.bytes_received
        trip = _Trip(reply.worker_name, *moments, job.kind, details, *sizes)
        self._trips.setdefault(reply.worker_id, []).append(trip)

    def slices(self) -> list[Slice]:
        """Returns the timeline: the master's slices first, and then each worker's."""
        zero = self.spans[0].start if self.spans else 0.0
        tracks: dict[int, str] = {}
        found = []
        for span in self.spans:
            # Autograd has threads of its own for the backward pass on a GPU.
            track = tracks.setdefault(span.thread, f"thread {len(tracks) + 1}")
            found.append(Slice(MASTER, track, span.name, span.start - zero, span.end - zero, {}))
        parts = (part for trips in self._trips.values() for part in _worker_slices(trips, zero))
        ends: dict[tuple[str, str], float] = defaultdict(float)
        for part in sorted(parts, key=lambda part: (part.process, part.start)):
            # A worker's track does one thing at a time, whatever its clock's drift suggests.
            start = max(part.start, ends[part.process, part.track])
            end = ends[part.process, part.track] = max(part.end, start)
            found.append(part._replace(start=start, end=end))
        return found

    def for_chrome(self, summary: str) -> dict[str, Any]:
        """Returns the timeline in the JSON form of Chrome's Trace Event Format."""
        events: list[dict[str, Any]] = []
        processes: dict[str, int] = {}
        tracks: dict[tuple[str, str], int] = {}

        def label(what: str, name: str, **place: int) -> None:
            events.append({"ph": "M", "name": f"{what}_name", **place, "args": {"name": name}})

        for process, track, name, start, end, details in self.slices():
            # Processes and threads share one sequence of numbers, as they do on Linux.
            if process not in processes:
                processes[process] = len(processes) + len(tracks) + 1
                label("process", process, pid=processes[process], tid=0)
            if (process, track) not in tracks:
                tracks[process, track] = len(processes) + len(tracks) + 1
                label("thread", track, pid=processes[process], tid=tracks[process, track])
            # Times are whole microseconds, so that no rounding of a sum can make two slices cross.
            first, last = round(start * 1e6), round(end * 1e6)
            what = {"ph": "X", "name": name, "cat": MASTER if process == MASTER else track}
            where = {"pid": processes[process], "tid": tracks[process, track]}
            events.append({**what, **where, "ts": first, "dur": last - first, "args": details})
        return {
            "traceEvents": events,
            "version": _FORMAT_VERSION,
            "otherData": {"summary": summary},
        }


def _commit_ends(trips: list[_Trip]) -> dict[float, float]:
    """Returns when each commit ended, by the `sent` time of the last result that it carried."""
    sendings = sorted(trip.times.sent for trip in trips)
    ends: dict[float, float] = {}
    for start, end in sorted(trip.times.last_commit for trip in trips if trip.times.last_commit):
        if index := bisect_right(sendings, start):
            ends.setdefault(sendings[index - 1], end)
    return ends


def _worker_slices(trips: list[_Trip], zero: float) -> Iterator[Slice]:
    """Yields a fetch, a compute and a send slice for each of one worker's jobs."""
    offset = clock_offset([(t.times, t.arrived) for t in trips], [t.sent for t in trips])
    commit_ends = _commit_ends(trips)
    for trip in trips:
        # Over hours, clocks drift apart, and no one offset fits all jobs.
        low, high = trip.sent - trip.times.fetching, trip.arrived - trip.times.sent
        shift = min(max(offset, low), high) - zero
        times = Times._make([*(moment + shift for moment in trip.times[:6]), None, None])
        claiming = trip.times.claiming or trip.times.fetching
        committed = commit_ends.get(trip.times.sent, trip.times.sent)
        # A claim may begin before the job is sent, and a commit end after the result has arrived.
        fetching = min(max(claiming + shift, trip.sent - zero), times.fetching)
        sent = max(min(committed + shift, trip.arrived - zero), times.sent)
        for track, start, end, details in (
            (FETCH, fetching, times.fetched, {"bytes": trip.bytes_sent}),
            (COMPUTE, times.computing, times.computed, {}),
            (SEND, times.sending, sent, {"bytes": trip.bytes_received}),
        ):
            name = f"{track} {trip.kind}"
            yield Slice(trip.worker, track, name, start, end, trip.details | details)
