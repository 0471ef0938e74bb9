"""Hands the tiles of a segment's first step to its workers.

Workers that are about equal take tiles from one list, which balances itself. Otherwise each tile is
pinned, as late as possible, to a worker that will not make the others wait for it.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from add_package.planning.forecast import Forecast

# One is being fetched, one computed and one sent. Quick tiles need more, to cover a round trip.
_MIN_DEPTH, _DEPTH_SECONDS = 3, 0.05


@dataclass
class _Hand:
    # For one tile.
    seconds: float
    tiles: int = 0
    # When it last delivered, or got work after having none.
    since: float = 0.0

    def expected(self, now: float) -> float:
        return max(self.seconds, now - self.since) if self.tiles else self.seconds


class Scheduler:
    def __init__(
        self, forecast: Forecast, live: Callable[[], Collection[str]], is_even: bool
    ) -> None:
        """`live` gives the ids of the workers that there are now."""
        times = forecast.tile_seconds
        self._hands = {profile.id: _Hand(seconds) for profile, seconds in times.items()}
        self._live, self._left = live, sum(map(len, forecast.tiles.values()))
        self._known = set(live())
        self._is_common = is_even and self._known <= self._hands.keys()

    def deal(self) -> tuple[bool, str | None]:
        """Whether a tile should go now, and to which worker. None is any."""
        live = self._live()
        hands = {worker: hand for worker, hand in self._hands.items() if worker in live}
        if self._is_common or not hands:
            return True, None
        now = time.monotonic()
        for newcomer in set(live) - self._known:
            self._known.add(newcomer)
            self._hands[newcomer] = _Hand(max(hand.seconds for hand in hands.values()))
        each = {worker: hand.expected(now) for worker, hand in hands.items()}
        ends = {worker: (hand.tiles + 1) * each[worker] for worker, hand in hands.items()}
        # When all would be done, if the work could be divided at will.
        finish = (self._left + sum(h.tiles for h in hands.values())) / sum(
            1 / s for s in each.values()
        )
        for worker in sorted(hands, key=ends.__getitem__):
            hand = hands[worker]
            has_room = hand.tiles < max(_MIN_DEPTH, _DEPTH_SECONDS / each[worker])
            if has_room and ends[worker] <= max(finish, min(ends.values())):
                hand.since = hand.since if hand.tiles else now
                hand.tiles, self._left = hand.tiles + 1, self._left - 1
                return True, worker
        return False, None

    def note_done(self, worker: str | None) -> None:
        """The tile that was dealt to this worker is done, by whomever."""
        if worker in self._hands:
            hand, now = self._hands[worker], time.monotonic()
            hand.seconds = max(0.6 * hand.seconds + 0.4 * (now - hand.since), 1e-6)
            hand.tiles, hand.since = hand.tiles - 1, now
