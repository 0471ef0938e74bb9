"""Sends a model's weights over a slow link in the background, while the center's workers compute.

The weights may take as long as many calls. A worker gets tiles from the moment that it has them,
and their transfer goes on between calls, for as long as the distributed model lives.
"""

import queue
import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from add_package.broker.submission import Completions, Reply, Submission
from add_package.broker.transport import Transport
from add_package.execution.context import Context
from add_package.recording.snapshots import WeightSnapshots

# A model has a set of weights for each of its runs. Beyond this many, the oldest is forgotten.
_MOST_SETS = 32

# Each model's, with the function that ends it.
_warm_ups = weakref.WeakKeyDictionary[WeightSnapshots, tuple["WarmUp", Callable[[], object]]]()


class _Transfer(NamedTuple):
    program: bytes
    manifest: bytes
    worker: str


class WarmUp:
    """Knows which workers have which weights of one model. A set is named by its manifest."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self._completions = transport, Completions()
        self._warm: dict[bytes, set[str]] = {}
        self._under_way: dict[Submission, _Transfer] = {}
        # The sets whose transfer has been stopped.
        self._stopped = deque[bytes](maxlen=_MOST_SETS)
        # By program: since when its runs have lacked some worker.
        self._cold_since: dict[bytes, float] = {}

    def send(self, program: bytes, manifest: bytes, preloads: list[Submission]) -> None:
        """Submits the jobs that bring a run's weights to the workers that lack them."""
        # New weights for a program outdate the old, unless those have come back, as twins' do.
        alike = ((s, t) for s, t in list(self._under_way.items()) if t.program == program)
        others = {s: t.manifest for s, t in alike if t.manifest != manifest}
        outdated = {s: digest for s, digest in others.items() if digest not in self._stopped}
        self._stopped.extend(set(outdated.values()))
        self._stop(list(outdated))
        for preload in preloads:
            assert preload.pin
            if (
                transfer := _Transfer(program, manifest, preload.pin)
            ) not in self._under_way.values():
                self._under_way[preload] = transfer
                self.transport.submit(preload, self._completions)
        if preloads:
            self._cold_since.setdefault(program, time.monotonic())
        else:
            self._cold_since.pop(program, None)

    def has_waited_less(self, program: bytes, seconds: float) -> bool:
        """Says whether the program's runs lack some worker, but not yet for this long."""
        since = self._cold_since.get(program)
        return since is not None and time.monotonic() - since < seconds

    def warm(self, manifest: bytes) -> set[str]:
        """Returns the ids of the workers that have these weights by now."""
        while True:
            try:
                submission, outcome = self._completions.get_nowait()
            except queue.Empty:
                break
            if sent := self._under_way.pop(submission, None):
                # After an error, the worker's first tile will meet it again, and report it.
                worker = outcome.worker_id if isinstance(outcome, Reply) else sent.worker
                self._warm.setdefault(sent.manifest, set()).add(worker)
                if len(self._warm) > _MOST_SETS:
                    self._warm.pop(next(iter(self._warm)), None)
        return set(self._warm.get(manifest, ()))

    def cancel(self) -> None:
        """Stops all transfers."""
        self._stop(list(self._under_way))

    def _stop(self, transfers: list[Submission]) -> None:
        if transfers:
            self.transport.cancel(transfers)
        for submission in transfers:
            self._under_way.pop(submission, None)


def warm_up_of(context: Context) -> WarmUp:
    """Returns the one for this call's model and cluster."""
    warm_up, end = _warm_ups.get(context.weights, (None, None))
    if not warm_up or warm_up.transport is not context.transport:
        if end:
            end()
        warm_up = WarmUp(context.transport)
        end = weakref.finalize(context.weights, warm_up.cancel)
        end.atexit = False
        _warm_ups[context.weights] = warm_up, end
    return warm_up
