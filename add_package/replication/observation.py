"""Notes which modules a function really calls, to catch weights that did not travel with it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from add_package import torch_compat
from add_package.replication.reachable import Reached


@contextlib.contextmanager
def called_weights(reached: list[Reached]) -> Iterator[set[nn.Parameter]]:
    """Gives the parameters of the modules that are called within the block.

    Compiled code is not watched, since it would keep the hook for ever.
    """
    weights: set[nn.Parameter] = set()

    def note(module: nn.Module, arguments: Any) -> None:
        weights.update(nn.Module.parameters(module, False))

    is_compiled = any(torch_compat.is_compiled(item) for _, item, _ in reached)
    with contextlib.nullcontext() if is_compiled else register_module_forward_pre_hook(note):
        yield weights
