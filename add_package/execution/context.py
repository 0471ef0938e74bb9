"""What the parts of `execution` share during one distributed call."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

from add_package.broker.transport import Transport
from add_package.planning.plan import Placement, Plan
from add_package.planning.planner import Planner
from add_package.recording.call import RecordedCall
from add_package.reporting.progress import Progress


@dataclass(kw_only=True)
class Context(RecordedCall):
    """A recorded call, with the cluster that computes it."""

    # Held, because a default cluster that has been superseded ends with its last reference.
    cluster: Executor
    transport: Transport
    planner: Planner
    # One for each graph that the call has computed so far.
    plans: list[Plan] = field(default_factory=list)

    def progress(self, name: str, placement: Placement, tiles: int) -> Progress:
        """Lists a "forward" or "backward" pass of one run, which may be a part of a longer plan."""
        plans = (plan for plan in self.plans if any(p is placement for p in plan.placements))
        placements = next((plan.placements for plan in plans), [placement])
        ordered = placements[:: -1 if name == "backward" else 1]
        index = next(index for index, other in enumerate(ordered) if other is placement)
        runs = [number for number, other in enumerate(ordered) if other.forecast]
        detail = f"part {runs.index(index) + 1} of {len(runs)}" if len(runs) > 1 else ""
        seconds_after = sum(other.seconds for other in ordered[index + 1 :])
        later = seconds_after / placement.seconds if detail and placement.seconds else 0.0
        return Progress(self.transport.status, name, tiles, "tile", detail=detail, later=later)
