"""Keeps a plan for each recorded graph, and makes it anew when what it rests on has changed."""

import threading
import time
from collections import OrderedDict

import torch

from add_package.master.choice import Choice as Choice
from add_package.master.interrupts import interruptible
from add_package.master.search import Search
from add_package.master.speeds import Speeds
from add_package.tiling.plan import Request

_REPLAN_SECONDS = 60.0
_DRIFT = 1.15
_REMEMBERED = 64


class Planner:
    """Of one distributed model."""

    def __init__(self, speeds: Speeds, wire: torch.dtype | None) -> None:
        self.speeds, self._wire = speeds, wire
        self._choices: OrderedDict[Request, Choice] = OrderedDict()
        self._lock = threading.Lock()

    def choose(self, request: Request, device: torch.device, *, measure: bool = False) -> Choice:
        """`measure` wants true seconds, even where the choice does not depend on them."""
        with self._lock:
            choice = self._choices.get(request)
            if measure or not choice or self._is_stale(choice):
                facts = request, self.speeds, device, self._wire, choice, measure
                choice = interruptible(lambda: Search(*facts).run())
            self._choices[request] = choice
            self._choices.move_to_end(request)
            if len(self._choices) > _REMEMBERED:
                self._choices.popitem(last=False)
            return choice

    def _is_stale(self, choice: Choice) -> bool:
        before, now = choice.members, self.speeds.members()
        if [(m.id, m.memory) for m in before] != [(m.id, m.memory) for m in now]:
            return True
        pairs = [(a.flops, b.flops) for a, b in zip(before, now, strict=True)]
        pairs += zip(choice.basis, choice.lessons.basis, strict=True)
        is_old = time.monotonic() - choice.made > _REPLAN_SECONDS
        return is_old or any(not 1 / _DRIFT < then / since < _DRIFT for then, since in pairs)
