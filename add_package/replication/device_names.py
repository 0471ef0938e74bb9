"""Makes the names that a script has for the master's device mean the worker's.

A `torch.device` is replaced as the function is unpickled. This is for text: a variable such as
`device = "cuda" if torch.cuda.is_available() else "cpu"`, and `x.cuda()` or `x.to("cuda")`.
"""

import contextlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from add_package.replication.reachable import Reached, assign, own_functions

_VARIABLE = re.compile("dev", re.IGNORECASE)


Redirect = Callable[[], contextlib.AbstractContextManager[Any]]


def follow_worker(reached: list[Reached], master: torch.device, worker: torch.device) -> Redirect:
    """Sets the variables that name the master's device. The result gives each call's context."""
    if master == worker:
        return contextlib.nullcontext
    # A worker's own GPU is its current one, so the type is enough, and autocast takes only that.
    names = {str(master): str(worker), master.type: worker.type}
    for _, item, contents in reached:
        for key, value in contents.items():
            if type(value) is str and value in names and _VARIABLE.search(str(key)):
                with contextlib.suppress(AttributeError):  # It may be read-only.
                    assign(item, key, names[value])
    # "cpu" in the code itself says where a tensor must be, as for NumPy.
    words = (word for f in own_functions(reached) for word in _names_and_strings(f.__code__))
    is_named = master.type != "cpu" and any(w.partition(":")[0] == master.type for w in words)

    @contextlib.contextmanager
    def redirect() -> Iterator[None]:
        # Without a dtype, `torch.autocast(device)` means bfloat16 on a CPU, and float16 elsewhere.
        own = torch.get_autocast_dtype(worker.type)
        torch.set_autocast_dtype(worker.type, torch.get_autocast_dtype(master.type))
        try:
            with _Redirect(master.type, worker) if is_named else contextlib.nullcontext():
                yield
        finally:
            torch.set_autocast_dtype(worker.type, own)

    return redirect


def _names_and_strings(code: types.CodeType) -> Iterator[str]:
    """Yields the names in some code, as in `x.cuda()`, and its strings, as in `x.to("cuda")`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_and_strings(constant)
        elif isinstance(constant, str):
            yield constant


class _Redirect(TorchFunctionMode):
    """Sends to the worker's device whatever a call would put on one of the master's type."""

    def __init__(self, kind: str, device: torch.device) -> None:
        super().__init__()
        self._kind, self._device = kind, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is getattr(torch.Tensor, self._kind, None):
            return args[0].to(self._device)
        if func is torch.Tensor.to:
            args = [self._redirected(argument) for argument in args]
        if "device" in kwargs:
            kwargs["device"] = self._redirected(kwargs["device"])
        return func(*args, **kwargs)

    def _redirected(self, value: Any) -> Any:
        is_name = isinstance(value, str | torch.device)
        return self._device if is_name and str(value).partition(":")[0] == self._kind else value
