"""Records which worker did which tile of one phase, for a dashboard's tile map."""

import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

# A larger grid is shown by evenly spaced samples, so that a report has 1,600 cells at most.
_MAX_SIDE = 40


@dataclass(eq=False)
class TileMap:
    """A grid of tiles. The thread that takes results fills it in, and the queue's reads it."""

    title: str
    # The tiles are listed row by row.
    tiles: Sequence[Hashable]
    # It is None if the tiles are not parts of an image. They are then shown in a wide block.
    columns: int | None
    # The name of the worker that did each tile.
    done: dict[Hashable, str] = field(default_factory=dict)
    # When the phase began or its latest tile was done, by `perf_counter`.
    changed_at: float = field(default_factory=time.perf_counter)

    def note_done(self, tile: Hashable, worker_name: str) -> None:
        self.changed_at, self.done[tile] = time.perf_counter(), worker_name

    def as_report(self) -> dict[str, Any]:
        """Returns the grid as a report carries it. A cell has a worker's name once it is done."""
        count = len(self.tiles)
        width = self.columns or min(count, math.ceil(math.sqrt(2 * count)))
        rows, columns = _samples(math.ceil(count / width)), _samples(width)
        indices = (row * width + column for row in rows for column in columns)
        return {
            "title": self.title,
            "tiles": count,
            "done": len(self.done),
            "columns": len(columns),
            "cells": [self.done.get(self.tiles[index]) for index in indices if index < count],
        }


def _samples(length: int) -> list[int]:
    """Returns the rows or the columns to show, of this many."""
    count = min(length, _MAX_SIDE)
    return [index * length // count for index in range(count)]
