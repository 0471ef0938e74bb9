"""What the parts of `execution` share during one distributed call."""

from concurrent.futures import Executor
from dataclasses import dataclass, field

from add_package.broker.transport import Transport
from add_package.planning.plan import Plan
from add_package.planning.planner import Planner
from add_package.recording.call import RecordedCall


@dataclass(kw_only=True)
class Context(RecordedCall):
    """A recorded call, with the cluster that computes it."""

    # Held, because a default cluster that has been superseded ends with its last reference.
    cluster: Executor
    transport: Transport
    planner: Planner
    # One for each graph that the call has computed so far.
    plans: list[Plan] = field(default_factory=list)
