"""What the parts of one distributed call share."""

from collections.abc import Callable
from dataclasses import dataclass, field

from add_package.master.foreign import Transport
from add_package.master.options import Options
from add_package.master.pending import Pending
from add_package.master.planner import Choice, Planner
from add_package.master.report import LastRun
from add_package.master.weights import Weights
from add_package.tiling.execute import Tensors


@dataclass(frozen=True)
class Context:
    transport: Transport
    planner: Planner
    options: Options
    weights: Weights
    report: LastRun
    # Computes the held values of a pending graph. `explain` and `infer_into` bring their own.
    evaluate: Callable[["Context", Pending, set[int]], Tensors]
    # One for each graph that the call has computed so far.
    choices: list[Choice] = field(default_factory=list)
