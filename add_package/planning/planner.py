"""Keeps a plan for each recorded graph, and plans again when the conditions have changed."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch

from add_package.interrupts import interruptible
from add_package.planning.plan import Plan
from add_package.planning.profiler import Profiler
from add_package.planning.similar import (
    Choice,
    ShortSearch,
    UnsearchedPlan,
    identities,
    is_deep,
    plan_without_search,
    structure,
)
from add_package.planning.track_record import have_other_links
from add_package.tiling.partition import Request, partition

# A plan is made again at this age, so that changes below `_DRIFT` count in the end. A search each
# minute costs little.
_REPLAN_SECONDS = 60.0
# It is made again at once when a speed or a calibrated figure has changed by this ratio. Less would
# search after every noisy timing.
_DRIFT = 1.15
# The plans that are kept. A model with ever new shapes must not fill the memory.
_MOST_PLANS = 64


class Planner:
    """Caches the plan for each graph that one distributed model has recorded."""

    def __init__(self, profiler: Profiler, wire: torch.dtype | None) -> None:
        self.profiler, self._wire = profiler, wire
        self._plans: OrderedDict[Request, Plan] = OrderedDict()
        # The winners of the latest whole searches, each with its graph's `structure`.
        self._choices = deque[tuple[Hashable, Choice]](maxlen=_MOST_PLANS)
        self._lock = threading.Lock()

    def choose(
        self,
        request: Request,
        device: torch.device,
        inputs: Sequence[torch.Tensor] = (),
        *,
        measure: bool = False,
    ) -> Plan:
        """Returns the cached plan for a request, or searches for one.

        `measure` asks for a forecast in true seconds, even where the choice does not depend on it.
        `inputs` are the graph's.
        """
        with self._lock:
            plan = self._plans.get(request)
            if measure or not plan or self._is_stale(plan):
                plan = interruptible(self._search, request, device, plan, measure, inputs)
            self._plans[request] = plan
            self._plans.move_to_end(request)
            if len(self._plans) > _MOST_PLANS:
                oldest, _ = self._plans.popitem(last=False)
                if is_deep(oldest.graph):  # It would keep the programs of hundreds of old sizes.
                    partition.cache_clear()
            return plan

    def _search(
        self,
        request: Request,
        device: torch.device,
        last: Plan | None,
        measure: bool,
        inputs: Sequence[torch.Tensor],
    ) -> Plan:
        """Searches for a plan. A graph that is new or deep follows the choice for a similar one."""
        key, choice = structure(request), None
        if not measure and (not last or is_deep(request.graph)):
            profiles = self.profiler.profiles()
            similar = (choice for own, choice in reversed(self._choices) if own == key)
            choice = next((choice for choice in similar if choice.suits(request, profiles)), None)
            is_new = not (choice or last)
            if is_new and (unsearched := plan_without_search(request, self.profiler, device)):
                return unsearched
        search = ShortSearch(
            request, self.profiler, device, self._wire, last, measure, inputs, choice
        )
        plan = search.run()
        if contenders := search.contenders:
            conditions = replace(plan, placements=[], refused=())
            self._choices.append((key, Choice(contenders, conditions)))
        return plan

    def _is_stale(self, plan: Plan) -> bool:
        before, now = plan.profiles, self.profiler.profiles()
        if isinstance(plan, UnsearchedPlan) or identities(before) != identities(now):
            return True
        if have_other_links(before, now) or (self.profiler.doubts_links and plan.may_stay):
            return True
        is_contested = plan.may_stay and (plan.objection or not plan.is_local)
        if is_contested and plan.current_objection() != plan.objection:
            return True
        pairs = [(a.flops, b.flops) for a, b in zip(before, now, strict=True)]
        pairs += zip(plan.basis, plan.calibration.basis, strict=True)
        is_old = time.monotonic() - plan.made_at > _REPLAN_SECONDS
        return is_old or any(not 1 / _DRIFT < old / current < _DRIFT for old, current in pairs)
