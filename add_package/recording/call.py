"""The state of one distributed call, which the recorder reads and adds to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from add_package.planning.options import Options
from add_package.recording.pending_graph import PendingGraph
from add_package.recording.snapshots import WeightSnapshots
from add_package.reporting.last_run import LastRun
from add_package.tiling.execute import Tensors


@dataclass(kw_only=True)
class RecordedCall(ABC):
    """One call of a distributed model. A subclass says what becomes of its graphs."""

    options: Options
    weights: WeightSnapshots
    report: LastRun
    # Whether the call began under saved-tensor hooks, as it does inside a checkpoint.
    is_checkpointed: bool = False
    # False once it has met a dropout whose mask would not be PyTorch's.
    draws_as_plain: bool = True
    # Whether it has run a function of `torch.compile` uncompiled.
    skipped_compiling: bool = False
    # Whether a BatchNorm in training has run on the master, as it does inside a checkpoint.
    has_norm_on_master: bool = False
    # A sentence for each option that the call could not honour, with the reason.
    ignored_options: set[str] = field(default_factory=set)

    @abstractmethod
    def evaluate(self, pending: PendingGraph, held: set[int]) -> Tensors:
        """Returns the `held` values of a graph: those that the user's code still refers to.

        `execution/evaluation.py` computes them. `explain` only plans them, and `infer_into`
        keeps the large ones out of memory.
        """
