"""The function of a `predict` as it is called, and the check that copies of it give the same."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from add_package import torch_compat
from add_package.api.generators import generator_states
from add_package.replication.batches import map_tensors, on_device
from add_package.replication.reachable import Reached, outermost_modules, reachable
from add_package.replication.side_effects import SideEffects


class BatchFunction:
    """Calls the user's function, or module, on one batch. It travels to the workers."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function
        modules = outermost_modules(self.reached()).values()
        tensors = (t for m in modules for t in (*nn.Module.parameters(m), *m.buffers()))
        # The device of the user's model. On a worker, it is the worker's.
        self.device = next((tensor.device for tensor in tensors), torch.device("cpu"))

    def reached(self) -> list[Reached]:
        return list(reachable({"function": self.function}))

    def __call__(self, batch: Any) -> Any:
        """Returns the result with its tensors on the CPU."""
        with torch.no_grad():
            if not isinstance(self.function, nn.Module):
                return map_tensors(_on_cpu, self.function(on_device(batch, self.device)))
            x = on_device(batch[0] if isinstance(batch, tuple | list) else batch, self.device)
            # Keras's layers do not follow `eval`.
            is_keras = any(c.__module__.startswith("keras.") for c in type(self.function).__mro__)
            options = {"training": False} if is_keras else {}
            with _evaluating(self.function):
                return map_tensors(_on_cpu, self.function(x, **options))


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """Moves a tensor to the CPU, and out of a channels-last layout, which `view` would refuse."""
    is_image = tensor.dim() == 4 and tensor.layout == torch.strided
    return tensor.cpu().contiguous() if is_image else tensor.cpu()


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    if not (training := [module for module in model.modules() if module.training]):
        yield
        return
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


class WeightsCheck:
    """Notices a change in place to the parameters or the buffers that a function can reach."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._tensors = [
            (f"{name}.{inner}", tensor, torch_compat.version(tensor))
            for name, module in modules.items()
            for inner, tensor in (*module.named_parameters(), *module.named_buffers())
            if not nn.parameter.is_lazy(tensor)
        ]
        # A fused optimizer counts no versions, so the values of one small weight are compared.
        trainable = [(name, t) for name, t, _ in self._tensors if t.requires_grad]
        smallest = sorted(trainable, key=lambda pair: pair[1].numel())[:1]
        self._samples = [(name, tensor, _first_values(tensor)) for name, tensor in smallest]

    def changed(self) -> list[str]:
        counted = [name for name, t, before in self._tensors if torch_compat.version(t) != before]
        return counted or [name for name, t, before in self._samples if _first_values(t) != before]


def _first_values(tensor: torch.Tensor) -> str:
    """Returns a tensor's first values as text, in which NaN equals itself."""
    return repr(tensor.detach().flatten()[:16].tolist())


class PurityCheck:
    """Notices that a function changes something, which its copies would change apart."""

    def __init__(self, function: BatchFunction) -> None:
        reached = function.reached()
        modules = outermost_modules(reached)
        self._side_effects = SideEffects(modules, {"function": function.function}, is_strict=True)
        self._weights, self._is_first_look = WeightsCheck(modules), True
        self.has_drawn = False

    @contextlib.contextmanager
    def noting_draws(self) -> Iterator[None]:
        """Sets `has_drawn` if the block takes random numbers from PyTorch."""
        seed, before = torch.initial_seed(), generator_states()
        yield
        # A new copy of the data set sets a seed.
        self.has_drawn |= torch.initial_seed() == seed and generator_states() != before

    def changed(self) -> list[str]:
        """Names what has changed since this object was made."""
        thoroughly, self._is_first_look = self._is_first_look, False
        with torch.no_grad():
            return [*self._side_effects.changed(thoroughly=thoroughly), *self._weights.changed()]
