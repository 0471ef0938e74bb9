"""Keeps a plan for each recorded graph, and makes it anew when what it rests on has changed."""

import threading
import time
from collections import OrderedDict

import torch

from add_package.interrupts import interruptible
from add_package.planning.plan import Plan
from add_package.planning.profiler import Profiler
from add_package.planning.search import Search
from add_package.tiling.partition import Request

_REPLAN_SECONDS = 60.0
_DRIFT = 1.15
_REMEMBERED = 64


class Planner:
    """Of one distributed model."""

    def __init__(self, profiler: Profiler, wire: torch.dtype | None) -> None:
        self.profiler, self._wire = profiler, wire
        self._plans: OrderedDict[Request, Plan] = OrderedDict()
        self._lock = threading.Lock()

    def choose(self, request: Request, device: torch.device, *, measure: bool = False) -> Plan:
        """`measure` wants true seconds, even where the choice does not depend on them."""
        with self._lock:
            plan = self._plans.get(request)
            if measure or not plan or self._is_stale(plan):
                facts = request, self.profiler, device, self._wire, plan, measure
                plan = interruptible(lambda: Search(*facts).run())
            self._plans[request] = plan
            self._plans.move_to_end(request)
            if len(self._plans) > _REMEMBERED:
                self._plans.popitem(last=False)
            return plan

    def _is_stale(self, plan: Plan) -> bool:
        before, now = plan.profiles, self.profiler.profiles()
        if [(m.id, m.memory) for m in before] != [(m.id, m.memory) for m in now]:
            return True
        pairs = [(a.flops, b.flops) for a, b in zip(before, now, strict=True)]
        pairs += zip(plan.basis, plan.calibration.basis, strict=True)
        is_old = time.monotonic() - plan.made > _REPLAN_SECONDS
        return is_old or any(not 1 / _DRIFT < then / since < _DRIFT for then, since in pairs)
