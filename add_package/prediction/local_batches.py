"""The batches of a `predict` that the master loads and computes itself."""

import sys
from collections import deque
from typing import Any

import torch
from torch.utils.data import DataLoader

from add_package import torch_compat
from add_package.prediction.batch_board import BatchBoard, Done
from add_package.prediction.local_function import BatchFunction
from add_package.prediction.messages import Computed
from add_package.replication.local_loading import LocalLoader, TappedLoader
from add_package.replication.warning_log import WarningLog, listed

# Once the user's own iterator has ended, each loader process gets so many batches at a time.
_BATCHES_PER_PROCESS = 4
# So many skipped samples are kept for the warning. The others are only counted.
_NAMED_SAMPLES = 8


class LocalBatches:
    """Takes batches from the board by the user's own loader, and later by a copy of it."""

    def __init__(
        self, function: BatchFunction, loader: DataLoader[Any], board: BatchBoard, may_skip: bool
    ) -> None:
        self._function, self._loader, self._board = function, loader, board
        self._may_skip, self._is_batched = may_skip, loader.batch_sampler is not None
        # The first loads several batches ahead, and the second single ones in between.
        self._ahead, self._single = LocalLoader(loader), LocalLoader(loader)
        self._batches: TappedLoader | None = None
        self.skipped, self._names = 0, deque[str]()

    def begin(self) -> None:
        """Starts the user's own iterator, as the plain loop does."""
        self._batches = TappedLoader(self._loader, self._board.begin)

    def stop(self) -> None:
        """Lets the workers have the batches that are being loaded."""
        if self._batches:
            self._batches = None
            self._board.give_back(self._board.loading)
            self._board.loading.clear()

    def compute_next(self) -> bool:
        """Puts one more outcome on the board, or returns False if no batch is free."""
        board = self._board
        for position in board.take([board.head]) if board.loading or board.is_full else ():
            board.finish(position, self._outcome(self._single.load([board.indices[position]])))
            return True
        if board.is_full and board.head not in board.loading:
            return False
        if self._batches and (done := self._outcome(self._batches)):
            board.finish(board.loading.popleft(), done)
            return True
        count = _BATCHES_PER_PROCESS * self._loader.num_workers or 1
        board.loading += (positions := board.take(board.offer(count, 0)[:count]))
        self._batches = None
        if positions:
            self._batches = self._ahead.load(board.indices[position] for position in positions)
        return bool(positions) and self.compute_next()

    def compute(self, indices: Any) -> Computed:
        """Returns the result of one batch, or raises what the plain loop would."""
        outcome = self._outcome(self._single.load([indices])).outcome
        if isinstance(outcome, Exception):
            raise outcome
        assert isinstance(outcome, Computed)
        return outcome

    def _outcome(self, batches: TappedLoader) -> Any:
        """Returns the `Done` for an iterator's next batch, or None at its end."""
        try:
            loaded = (next(batches),)
        except StopIteration:
            return None
        except Exception as error:
            if not self._may_skip or (thinned := self._without_failures(batches.latest)) is None:
                return Done(error)
            # Its frames refer to it, and would keep the loader's processes until a collection.
            loaded, error.__traceback__ = thinned, None
        try:
            result = tuple(self._function(batch) for batch in loaded)
            leaves = torch_compat.tree_leaves(result)
            return Done(Computed(result, []), sum(map(_size, leaves)))
        except Exception as error:  # The reader gets it after the results before.
            return Done(error)

    def _without_failures(self, indices: Any) -> Any:
        """Loads a batch without the samples that raise. Returns None if none does."""
        samples = list(indices) if self._is_batched else [indices]
        if not (failures := self._single.failures(samples)):
            return None
        self._note(failures)
        rest = [sample for sample in samples if all(sample is not bad for bad, _ in failures)]
        return tuple(self._single.load([rest])) if rest else ()

    def confirms(self, samples: list[Any]) -> bool:
        """Says whether the samples that a worker has skipped cannot be loaded here either."""
        failures = self._single.failures(samples)
        if is_confirmed := len(failures) == len(samples):
            self._note(failures)
        return is_confirmed

    def _note(self, failures: list[tuple[Any, Exception]]) -> None:
        self.skipped += len(failures)
        for sample, error in failures[: _NAMED_SAMPLES - len(self._names)]:
            file = getattr(error, "file_at_fault", None)
            self._names.append(f"{file or f'sample {sample!r}'} ({type(error).__name__})")

    def close(self, warnings: WarningLog) -> None:
        """Ends the loaders' processes, and gives the one warning about skipped samples."""
        self._batches = None
        self._ahead.close()
        self._single.close()
        if count := self.skipped:
            samples = "1 sample" if count == 1 else f"{count:,} samples"
            names = listed(list(self._names), count)
            warnings.warn(f"left out {samples} that could not be loaded: {names}.")


def _size(leaf: Any) -> int:
    """Returns about how many bytes a part of a result takes."""
    return leaf.numel() * leaf.element_size() if torch.is_tensor(leaf) else sys.getsizeof(leaf)
