"""Runs on the CPU the ops that an accelerator lacks, and those in a dtype that it cannot hold.

A tensor of such a dtype is *displaced*: it stays on the CPU, and counts as being on the device. So
a batch may hold float64 labels on MPS, and `labels.float()` is on the device.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from add_package import torch_compat
from add_package.worker.devices.memory import is_out_of_memory


class CpuFallback(TorchFunctionMode):
    """Moves the ops that a device lacks to the CPU. It acts below autograd, so in backward too."""

    def __init__(self, device: torch.device, lacking_dtypes: frozenset[torch.dtype]) -> None:
        super().__init__()
        self._device, self._lacking_dtypes = device, lacking_dtypes
        # The ops that have run on the CPU at least once, because the device refused them.
        self.lacking_ops: set[str] = set()
        self._displaced: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Applies to the ops of this thread in the block, and to their backward."""
        functions = self if self._lacking_dtypes else contextlib.nullcontext()
        with torch_compat.dispatching_to(self.run), functions:
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Makes `cpu()` copy a displaced tensor. Otherwise no op runs, and it stays so."""
        is_named = func is torch.Tensor.to and any(type(a) is str and a == "cpu" for a in args)
        result = func(*args, **kwargs or {})
        if (is_named or func is torch.Tensor.cpu) and self._is_ours(result):
            return result.to("cpu", copy=True)
        return result

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Returns an op's result, on the device if its operands or its `device` say so."""
        tensors = [x for x in torch_compat.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        ours, target = [x for x in tensors if self._is_ours(x)], kwargs.get("device")
        is_result_ours = torch.device(target).type == self._device.type if target else bool(ours)
        if not (ours or is_result_ours):
            return op(*args, **kwargs)
        dtypes = {kwargs.get("dtype"), *(x.dtype for x in ours or tensors)}
        if not self._lacking_dtypes.isdisjoint(dtypes):
            return self._run_on_cpu(op, args, kwargs, is_result_ours)
        if "backward" in op.__name__ and not torch_compat.written_operands(op, args, kwargs):
            # On MPS, several give wrong gradients for channels-last operands (pytorch#175189).
            args = torch_compat.map_tensors(_in_usual_layout, args)
        try:
            return op(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            # Tensors on two devices are a mistake, which the CPU would hide.
            if is_out_of_memory(error) or any(x.dim() and not self._is_ours(x) for x in tensors):
                raise
        # MPS refuses some ops only for some shapes. If the op is at fault, the CPU says so too.
        result = self._run_on_cpu(op, args, kwargs, is_result_ours)
        self.lacking_ops.add(op.__name__)
        return result

    def _is_ours(self, tensor: torch.Tensor) -> bool:
        if tensor.dtype in self._lacking_dtypes and tensor.layout == torch.strided:
            return tensor.untyped_storage() in self._displaced
        return tensor.device.type == self._device.type

    def _run_on_cpu(self, op: Any, args: Any, kwargs: dict[str, Any], is_result_ours: bool) -> Any:
        copies: dict[int, torch.Tensor] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return copies.setdefault(id(tensor), tensor.cpu())

        cpu_args, cpu_kwargs = torch_compat.map_tensors(copy, (args, kwargs))
        if "device" in cpu_kwargs:
            cpu_kwargs["device"] = torch.device("cpu")
        results, written = op(*cpu_args, **cpu_kwargs), {}
        for tensor in torch_compat.written_operands(op, args, kwargs):
            written[id(changed := copies[id(tensor)])] = tensor
            if changed is not tensor:
                (tensor if tensor.shape == changed.shape else tensor.resize_(changed.shape)).copy_(
                    changed
                )

        def placed(result: torch.Tensor) -> torch.Tensor:
            if id(result) in written or not is_result_ours:
                return written.get(id(result), result)
            if result.dtype not in self._lacking_dtypes:
                return result.to(self._device)
            self._displaced.add(result.untyped_storage())
            return result

        return torch_compat.map_tensors(placed, results)


def _in_usual_layout(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.layout == torch.strided and tensor.dim() > 2 else tensor
