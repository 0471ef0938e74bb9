"""Sends a model's weights over a slow link in the background, while the center's workers compute.

The weights may take as long as many calls. A worker gets tiles from the moment that it has them,
and their transfer goes on between calls, for as long as the distributed model lives.
"""

import queue
import weakref

from add_package.broker.submission import Completions, Reply, Submission
from add_package.broker.transport import Transport
from add_package.execution.context import Context
from add_package.recording.snapshots import WeightSnapshots

# A model has a set of weights for each of its runs. Beyond this many, the oldest is forgotten.
_MOST_SETS = 32

_warm_ups = weakref.WeakKeyDictionary[WeightSnapshots, dict[Transport, "WarmUp"]]()


class WarmUp:
    """Knows which workers have which weights of one model. A set is named by its manifest."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._completions = transport, Completions()
        self._warm: dict[bytes, set[str]] = {}
        # Each transfer, with its set and its worker.
        self._under_way: dict[Submission, tuple[bytes, str]] = {}

    def send(self, manifest: bytes, preload: Submission) -> None:
        """Submits a job that brings a worker these weights, unless it has or awaits them."""
        assert preload.pin
        is_known = preload.pin in self.warm(manifest)
        if not (is_known or (manifest, preload.pin) in list(self._under_way.values())):
            # Trained weights are outdated by the next ones for the same program.
            alike = (s for s in list(self._under_way) if s.pin == preload.pin)
            self.cancel([s for s in alike if s.job.program == preload.job.program])  # type: ignore[attr-defined]
            self._under_way[preload] = manifest, preload.pin
            self._transport.submit(preload, self._completions)

    def warm(self, manifest: bytes) -> set[str]:
        """Returns the ids of the workers that have these weights by now."""
        while True:
            try:
                submission, outcome = self._completions.get_nowait()
            except queue.Empty:
                break
            if sent := self._under_way.pop(submission, None):
                # After an error, the worker's first tile will meet it again, and report it.
                worker = outcome.worker_id if isinstance(outcome, Reply) else sent[1]
                self._warm.setdefault(sent[0], set()).add(worker)
                if len(self._warm) > _MOST_SETS:
                    self._warm.pop(next(iter(self._warm)), None)
        return set(self._warm.get(manifest, ()))

    def cancel(self, which: list[Submission] | None = None) -> None:
        """Stops these transfers, or else all."""
        if chosen := list(self._under_way) if which is None else which:
            self._transport.cancel(chosen)
            for submission in chosen:
                self._under_way.pop(submission, None)


def warm_up_of(context: Context) -> WarmUp:
    """Returns the one for this call's model and cluster."""
    by_cluster = _warm_ups.setdefault(context.weights, {})
    if context.transport not in by_cluster:
        by_cluster.clear()
        by_cluster[context.transport] = warm_up = WarmUp(context.transport)
        weakref.finalize(context.weights, warm_up.cancel).atexit = False
    return by_cluster[context.transport]
