"""An epoch's batches that no replica has yet."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy
from torch.utils import data

from add_package.training.coordinator.schedule import Schedule
from add_package.training.messages import Moment

Indices = numpy.ndarray[Any, Any]

# A replica's samples are first looked for among this many times as many, and then ever more.
_SEARCH_FACTOR = 4
# Where batches stay as they are, a replica's are chosen among so many of the next ones.
_WHOLE_BATCH_WINDOW = 256
_SHUFFLING = data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler


class Batch(NamedTuple):
    """A batch that has been handed out."""

    # Its place in the list of results.
    position: int
    indices: Any
    moment: Moment


class Preference(NamedTuple):
    """Which samples suit a replica."""

    # For an array of indices, this returns 0 where a sample suits best, and more where it is worse.
    rank: Callable[[Indices], Indices]
    # How many samples that rank above 0 it may be given. It is never given one that is `UNUSABLE`.
    allowance: float


UNUSABLE = 100


def may_regroup(loader: data.DataLoader[Any]) -> bool:
    """Says whether it is mere chance which samples of a loader share a batch."""
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return type(loader.batch_sampler) is data.BatchSampler and type(sampler) in _SHUFFLING


class BatchQueue:
    """Hands out batches in the sampler's order, as far as replicas have no preference."""

    def __init__(self, indices: Iterable[Any], first: int, schedule: Schedule, regroups: bool):
        """`first` is the position of the first batch. `regroups` is what `may_regroup` says."""
        self.schedule, self._waiting = schedule, deque(enumerate(indices, first))
        self._returned_moments: deque[Moment] = deque()
        # If batches are regrouped, these are the samples, and `_waiting` only gives their sizes.
        self._samples: Indices | None = None
        flat = list(chain.from_iterable(batch for _, batch in self._waiting)) if regroups else []
        if set(map(type, flat)) == {int}:
            self._samples = numpy.array(flat)

    def __len__(self) -> int:
        return len(self._waiting)

    def take(self, count: int, preference: Preference | None = None) -> list[Batch]:
        """Removes and returns up to `count` batches."""
        count = min(count, len(self))
        if count and preference:
            choose = self._bring_batches_forward if self._samples is None else self._bring_forward
            count = choose(count, preference)
        batches = []
        for position, indices in [self._waiting.popleft() for _ in range(count)]:
            if self._samples is not None:
                own, self._samples = numpy.split(self._samples, [len(indices)])
                indices = own.tolist()
            moments = self._returned_moments
            moment = moments.popleft() if moments else self.schedule.next_moment()
            batches.append(Batch(position, indices, moment))
        return batches

    def give_back(self, batches: list[Batch]) -> None:
        """Puts batches that were not trained back at the front."""
        self._waiting.extendleft(batch[:2] for batch in reversed(batches))
        self._returned_moments.extendleft(batch.moment for batch in reversed(batches))
        if self._samples is not None and batches:
            self._samples = numpy.concatenate([*(b.indices for b in batches), self._samples])

    def _bring_forward(self, count: int, preference: Preference) -> int:
        """Fills up to `count` batches at the front with the best samples, and returns how many."""
        assert self._samples is not None
        ends = numpy.cumsum([len(batch) for _, batch in islice(self._waiting, count)])
        ranks = numpy.empty(0, int)
        while len(ranks) < len(self._samples) and numpy.count_nonzero(ranks == 0) < ends[-1]:
            ranks = preference.rank(self._samples[: _SEARCH_FACTOR * max(len(ranks), ends[-1])])
        best = numpy.count_nonzero(ranks == 0)
        usable = min(best + preference.allowance, numpy.count_nonzero(ranks < UNUSABLE))
        if count := int(numpy.searchsorted(ends, usable, "right")):
            chosen = numpy.argsort(ranks, kind="stable")[: ends[count - 1]]
            window = self._samples[: len(ranks)]
            window[:] = numpy.concatenate([window[chosen], numpy.delete(window, chosen)])
        return count

    def _bring_batches_forward(self, count: int, preference: Preference) -> int:
        """Moves up to `count` whole batches to the front, and returns how many."""
        window = [self._waiting.popleft() for _ in range(min(len(self), _WHOLE_BATCH_WINDOW))]
        ranks = [_ranks_of(batch, preference) for _, batch in window]
        chosen, allowance = list[int](), preference.allowance
        for number in sorted(range(len(window)), key=lambda number: ranks[number].mean()):
            allowance -= numpy.count_nonzero(ranks[number])
            if len(chosen) == count or allowance < 0 or ranks[number].max() >= UNUSABLE:
                break
            chosen.append(number)
        others = (number for number in range(len(window)) if number not in chosen)
        self._waiting.extendleft(window[number] for number in reversed([*chosen, *others]))
        return len(chosen)


def _ranks_of(batch: Any, preference: Preference) -> Indices:
    indices = numpy.atleast_1d(batch) if isinstance(batch, int | list) else numpy.empty(0)
    is_plain = indices.dtype.kind in "iu" and indices.ndim == 1 and len(indices)
    return preference.rank(indices) if is_plain else numpy.array([UNUSABLE])
