"""Loads a DataLoader's batches on the master, and names the file of a sample that is damaged."""

import contextlib
import os
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from add_package import torch_compat
from add_package.data.folders.sample_files import SampleTexts


def unwrapped(loader: Any) -> Any:
    """Returns the loader within a progress bar, since our own bar takes its place."""
    is_bar = any(base.__module__.startswith("tqdm.") for base in type(loader).__mro__)
    if not (is_bar and isinstance(inner := loader.iterable, DataLoader)):
        return loader
    loader.leave = False
    loader.close()
    return inner


def length_of(loader: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(loader)
    return None


def why_not_by_index(loader: Any) -> str | None:
    """Says why a loader's samples cannot be shared out among workers, if they cannot."""
    if not isinstance(loader, DataLoader):
        return f"the loader is a {type(loader).__name__}, and only a DataLoader can be shared out"
    if isinstance(loader.dataset, IterableDataset):
        name = type(loader.dataset).__name__
        return f"{name} is an iterable data set. Give it __getitem__ and __len__"
    if type(loader).__iter__ is not DataLoader.__iter__:
        return f"{type(loader).__name__} has an __iter__ of its own. Move that into a collate_fn"
    return torch_compat.lacking("train_epoch")


def _index_sampler(loader: DataLoader[Any]) -> Any:
    """Returns the sampler that yields one item for each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


class TappedLoader:
    """Iterates a DataLoader exactly as the plain loop would, and knows each batch's indices.

    So the rest of an epoch can go to the workers at any time, also what has been read ahead.
    """

    def __init__(
        self, loader: DataLoader[Any], divert: Callable[[Iterator[Any]], Iterator[Any]] = iter
    ) -> None:
        """`divert` gets the sampler's iterator, and returns the indices that are loaded here."""
        self._loader, self._tap = loader, _Tap(_index_sampler(loader), divert)
        # The indices that the loader has taken, and whose batches have not been returned.
        self.pending = self._tap.taken
        # Those of the batch that was returned last, or that failed.
        self.latest: Any = None
        self._batches: Iterator[Any] | None = torch_compat.iterate_with(loader, self._tap)

    def __iter__(self) -> "TappedLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(iter(()) if self._batches is None else self._batches)
        except StopIteration:
            raise
        except Exception as error:
            name_file(error, self._loader, self.pending[0] if self.pending else None)
            raise
        finally:
            self.latest = self.pending.popleft() if self.pending else None

    def stop(self) -> Iterator[Any]:
        """Ends the loader's processes, and returns the indices of all batches that are left."""
        self._batches = None
        return (indices for part in (self.pending, self._tap.rest) for indices in part)


class _Tap:
    """Stands for a sampler. It does not refer to its `TappedLoader`, as that cycle would keep the
    loader's processes until a collection."""

    def __init__(self, sampler: Any, divert: Callable[[Iterator[Any]], Iterator[Any]]) -> None:
        self._sampler, self._divert = sampler, divert
        self.rest: Iterator[Any] = iter(())
        self.taken: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        self.rest = self._divert(iter(self._sampler))
        return map(self._noted, self.rest)

    def _noted(self, indices: Any) -> Any:
        self.taken.append(indices)
        return indices


def indices_of(loader: DataLoader[Any]) -> Iterator[Any]:
    """Returns an epoch's indices, drawn as the plain loop draws them, and loads nothing."""
    indices = iter(_index_sampler(loader))
    if not torch_compat.has_persistent_iterator(loader):  # A new iterator draws its seed first.
        torch.empty((), dtype=torch.int64, device="cpu").random_(generator=loader.generator)
    return indices


def loader_over(
    dataset: Any, batches: list[Any], *, is_batched: bool, **options: Any
) -> DataLoader[Any]:
    """Returns a DataLoader that loads one batch for each item of `batches`.

    An item is a list of indices, or without `is_batched` the one index of a whole batch.
    """
    if is_batched:
        return DataLoader(dataset, batch_sampler=batches, **options)
    return DataLoader(dataset, batch_size=None, sampler=batches, **options)


class LocalLoader:
    """Loads any batches as the user's loader would. Its processes start on first use."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._is_batched = loader.batch_sampler is not None
        # How many batches keep the loader's processes busy.
        self.width = max(loader.num_workers, 1)
        self._indices: list[Any] = []
        # Drawing from the user's generator would change the order of later epochs.
        (generator := torch.Generator()).seed()
        # It has the user's options, because a data set may need its `worker_init_fn`.
        self._loader = loader_over(
            loader.dataset,
            self._indices,
            is_batched=self._is_batched,
            collate_fn=loader.collate_fn,
            num_workers=loader.num_workers,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            prefetch_factor=loader.prefetch_factor,
            persistent_workers=loader.num_workers > 0,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            generator=generator,
        )

    def load(self, batches: Iterable[Any]) -> TappedLoader:
        """Returns an iterator over the batches with these indices."""
        self._indices[:] = batches
        return TappedLoader(self._loader)

    def failures(self, samples: list[Any]) -> list[tuple[Any, Exception]]:
        """Loads each sample alone, and returns those that raise."""
        batches = self.load([sample] if self._is_batched else sample for sample in samples)
        found = []
        for sample in samples:
            try:
                next(batches)
            except Exception as error:
                found.append((sample, error.with_traceback(None)))
        return found

    def close(self) -> None:
        """Ends the loader's processes, which a traceback would otherwise keep."""
        del self._loader


def name_file(error: Exception, loader: DataLoader[Any], indices: Any) -> None:
    """Adds to an error of loading which file it was about. A decoder seldom says."""
    with contextlib.suppress(Exception):
        samples = [indices] if loader.batch_sampler is None else list(indices)
        # A loader process sends only text, so its error is repeated here. A crash is not.
        if loader.num_workers and not str(error).startswith("Caught "):
            return
        file = file_in(error) if not loader.num_workers else None
        for sample in () if file else samples:
            try:
                loader.dataset[sample]
            except type(error) as again:
                listed = SampleTexts(loader.dataset).of(sample) if type(sample) is int else []
                file = file_in(again) or next(filter(os.path.isfile, listed), None)
                break
        if file:
            error.file_at_fault = file  # type: ignore[attr-defined]
        if file and file not in str(error):
            if len(error.args) == 1 and isinstance(error.args[0], str):
                error.args = (f"{error.args[0].rstrip()} (while loading {file})",)
            if file not in str(error):
                error.add_note(f"It was raised while loading {file}")


def file_in(error: BaseException) -> str | None:
    """Returns the file that the innermost frame of a traceback has in a variable."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").startswith(("add_package.", "torch.utils.data")):
            break
        for value in reversed(list(frame.f_locals.values())):
            if isinstance(value, str | os.PathLike) and os.path.isfile(value):  # noqa: PTH113
                return os.fspath(value)
    return None
