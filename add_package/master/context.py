"""What the parts of one distributed call share."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field

from add_package.master.foreign import Transport
from add_package.master.options import Options
from add_package.master.pending import Pending
from add_package.master.planner import Choice, Planner
from add_package.master.report import LastRun
from add_package.master.weights import Weights
from add_package.tiling.execute import Tensors


@dataclass
class Context:
    # Held, because a default cluster that has been superseded ends with its last reference.
    cluster: Executor
    transport: Transport
    planner: Planner
    options: Options
    weights: Weights
    report: LastRun
    # Computes the held values of a pending graph. `explain` and `infer_into` bring their own.
    evaluate: Callable[["Context", Pending, set[int]], Tensors]
    # One for each graph that the call has computed so far.
    choices: list[Choice] = field(default_factory=list)
    # Whether the call began under saved-tensor hooks, as it does inside a checkpoint.
    is_checkpointed: bool = False
    # False once it has met a dropout whose mask would not be PyTorch's.
    draws_as_plain: bool = True
    # Whether it has run a function of `torch.compile` uncompiled.
    skipped_compiling: bool = False
    # Whether a BatchNorm in training has run on the master, as it does inside a checkpoint.
    has_norm_on_master: bool = False
    # The options that it could not honour, each with the reason.
    ignored: set[str] = field(default_factory=set)
