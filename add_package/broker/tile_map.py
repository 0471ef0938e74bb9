"""Who did which tile of one step, for a dashboard's tile map."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

# A larger grid is shown by evenly spaced samples, so that a bulletin stays small.
_MAX_SIDE = 40


@dataclass(eq=False)
class TileMap:
    """The thread that takes the results fills it in, and the queue's thread reads it."""

    title: str
    # Row by row.
    tiles: Sequence[Hashable]
    # None if the tiles are no parts of a picture.
    columns: int | None
    # The name of the worker that did each.
    done: dict[Hashable, str] = field(default_factory=dict)

    def picture(self) -> dict[str, Any]:
        """Each of its `cells` is the name of a worker, or None for a tile that is not done."""
        count = len(self.tiles)
        width = self.columns or min(count, math.ceil(math.sqrt(2 * count)))
        rows, columns = _samples(math.ceil(count / width)), _samples(width)
        places = (row * width + column for row in rows for column in columns)
        return {
            "title": self.title,
            "tiles": count,
            "done": len(self.done),
            "columns": len(columns),
            "cells": [self.done.get(self.tiles[place]) for place in places if place < count],
        }


def _samples(length: int) -> list[int]:
    count = min(length, _MAX_SIDE)
    return [index * length // count for index in range(count)]
