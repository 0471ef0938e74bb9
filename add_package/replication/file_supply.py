"""The shared files of one call: which each batch needs, and which host holds which."""

from collections.abc import Iterable
from os.path import normcase
from typing import Any

import numpy

from add_package.data.folders import shares
from add_package.data.folders.paths import PathFinder
from add_package.data.folders.sample_files import (
    NO_NUMBER,
    FileIndex,
    files_of_samples,
    texts_of_all_samples,
)
from add_package.data.folders.server import FileServer
from add_package.replication.data_payload import DataPayload
from add_package.replication.messages import unpack_mask

Numbers = numpy.ndarray[Any, Any]


class FileSupply:
    """Workers pull their files by themselves. What is known here only decides who gets a batch."""

    def __init__(
        self, paths: PathFinder, data: DataPayload, earlier: "FileSupply | None", *, is_safe: bool
    ) -> None:
        """`is_safe` says that the function would notice a file that has not arrived."""
        listings = [share.listing(paths.shares) for share in paths.used]
        self.shared, self.server = shares.describe(listings), FileServer(listings, data.status)
        self._dataset_pieces = data.description.pieces
        sizes = [max(entry.size, 0) for listing in listings for entry in listing.entries]
        # The last item of this, and of each mask, belongs to `NO_NUMBER`.
        self._sizes = numpy.array([*sizes, 0], numpy.int64)
        is_same = earlier and earlier.shared.folders == self.shared.folders
        self._held: dict[str, Numbers] = earlier._held if earlier and is_same else {}
        # Whether a host has missed a file that no sample was known to need.
        self.was_wrong: bool = bool(earlier and earlier.was_wrong)
        # For each sample its files, or None if a host needs all files before it starts.
        self._of_sample: Numbers | None = None
        # The files that are named elsewhere, such as a table of labels.
        self._common = numpy.empty(0, numpy.int32)
        if not is_safe or data.may_overlook_files or self.was_wrong:
            return
        numbers, start = dict[str, int](), 0
        for listing in listings:
            numbers |= {path: start + number for path, number in listing.numbers.items()}
            start += len(listing.entries)
        if earlier and is_same and earlier._dataset_pieces == self._dataset_pieces:
            self._of_sample = earlier._of_sample
        if self._of_sample is None:
            self._of_sample = files_of_samples(data.dataset, FileIndex(numbers))
        if self._of_sample is not None:
            # A `Subset` names the files of the whole data set, and needs only its own.
            listed = texts_of_all_samples(data.dataset)
            named = (path for text, path in paths.found.items() if text not in listed)
            found = [
                number for path in named if (number := numbers.get(normcase(path))) is not None
            ]
            self._common = numpy.unique(numpy.array(found, numpy.int32))

    @property
    def is_by_sample(self) -> bool:
        """Whether a host may start on a part of the files."""
        return self._of_sample is not None and not self.was_wrong

    @property
    def sample_bytes(self) -> float:
        """The mean size of a sample's files."""
        assert self._of_sample is not None
        return float(self._sizes[self._of_sample[:1000]].sum(1).mean())

    def files_of(self, batches: Iterable[Any]) -> Numbers | None:
        """Returns the files that these batches need, the common ones too. None stands for all."""
        if self._of_sample is None or self.was_wrong:
            return None
        try:
            rows = [self._of_sample[numpy.asarray(batch)].ravel() for batch in batches]
        except (IndexError, TypeError, ValueError):  # Its sampler gives keys of another kind.
            self.was_wrong = True
            return None
        found = numpy.unique(numpy.concatenate([self._common, *rows]))
        return found[found != NO_NUMBER]

    def lacking(self, host: str, files: Numbers | None) -> Numbers:
        """Returns those of the files that a host is not known to hold."""
        held = self._mask(host)
        return numpy.flatnonzero(~held) if files is None else files[~held[files]]

    def size_of(self, files: Numbers) -> int:
        return int(self._sizes[files].sum())

    def rank(self, host: str | None, samples: Numbers) -> Numbers:
        """Returns for each sample how unsuitable it is for a host, or with None for the master's.

        Another host has 0 for what it holds, 1 for what nobody holds, and 2 for the rest. So a file
        crosses the link once, and the master's own workers take first what never has.
        """
        assert self._of_sample is not None
        files = self._of_sample[samples]
        elsewhere = numpy.zeros(len(samples), numpy.int8)
        for other, held in self._held.items():
            if other != host:
                elsewhere |= held[files].all(1)
        return elsewhere if host is None else (1 + elsewhere) * ~self._mask(host)[files].all(1)

    def note_sent(self, host: str, files: Numbers | None) -> None:
        """Counts files as held, since a job that is under way pulls them."""
        self._mask(host)[slice(None) if files is None else files] = True

    def note_held(self, host: str, packed: bytes, pending: Iterable[Numbers | None]) -> None:
        """Takes a worker's report on its host's mirrors, which the `pending` files will add to."""
        self._mask(host)[:-1] = unpack_mask(packed, len(self._sizes) - 1)
        for files in pending:
            self.note_sent(host, files)

    def _mask(self, host: str) -> Numbers:
        if host not in self._held:
            self._held[host] = numpy.zeros(len(self._sizes), bool)
            self._held[host][NO_NUMBER] = True
        return self._held[host]
