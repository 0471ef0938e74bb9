"""`distribute`, and the module that it returns."""

import contextlib
import copy
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from add_package.cluster.client import Cluster
from add_package.cluster.open import default_cluster
from add_package.errors import BadType
from add_package.master import internals
from add_package.master.context import Context
from add_package.master.options import Options, check_options
from add_package.master.recorder import recording, run_recorded
from add_package.master.report import LastRun
from add_package.master.weights import Weights


def distribute(
    model: nn.Module,
    cluster: Cluster | None = None,
    *,
    split: str = "auto",
    tile: int | tuple[int, ...] | None = None,
    norm: str = "exact",
    wire: torch.dtype | None = None,
) -> "Distributed":
    """A module that is `model`, with its convolutions computed by the cluster's workers.

    It shares the model's parameters and buffers, so gradients and optimizers work as before, and
    `model` still runs alone. `fast.last_run` says what the latest call did.

    Args:
        cluster: By default the running one, or else a new local one.
        split: Cut by "batch", "space" or "channel"; let "auto" choose; or "none".
        tile: The largest tile along an explicit split, in samples, input pixels or channels.
        norm: "tile" gives BatchNorm the statistics of groups of `tile` samples (default 16).
        wire: torch.float16 or torch.bfloat16 halves the traffic of activations, and rounds them.
    """
    if not isinstance(model, nn.Module):
        raise BadType(f"distribute takes a torch.nn.Module, and got {_kind(model)}.")
    if cluster is not None and not isinstance(cluster, Cluster):
        raise BadType(
            f"cluster is {_kind(cluster)}. Pass the result of ap.local() or ap.connect()."
        )
    options = check_options(split, tile, norm, wire)
    if cluster is None and options.split != "none":
        cluster = default_cluster()
    return _wrap(model._model if isinstance(model, Distributed) else model, options, cluster)


def _kind(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"


def _wrap(model: nn.Module, options: Options, cluster: Cluster | None = None) -> "Distributed":
    return _wrapper_class(cast(type, type(model)))(model, options, cluster)


class Distributed(nn.Module):
    """Has no state of its own: every attribute, hook and submodule is the model's."""

    _OWN = ("last_run", "_model", "_options", "_cluster", "_weights")
    last_run: LastRun
    _model: nn.Module
    _options: Options
    _cluster: Cluster | None
    _weights: Weights

    def __init__(self, model: nn.Module, options: Options, cluster: Cluster | None) -> None:
        # Not nn.Module's __init__: its tables are looked up on the model, through __getattr__.
        self._model, self._options, self._cluster = model, options, cluster
        self._weights, self.last_run = Weights(), LastRun()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._model, *args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._model.forward, *args, **kwargs)

    def _run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        report = self.last_run = LastRun()
        if reason := self._reason_to_stay():
            report.on_master["forward"] = reason
            with report._timing():
                return function(*args, **kwargs)
        return run_recorded(self._context(report), function, args, kwargs)

    def _reason_to_stay(self) -> str | None:
        return "split is 'none'" if self._options.split == "none" else internals.active_transform()

    def _context(self, report: LastRun) -> Context:
        self._cluster = self._cluster or default_cluster()
        return Context(self._cluster, self._options, self._weights, report)

    def __getattr__(self, name: str) -> Any:
        if name in self._OWN:
            raise AttributeError(name)
        value = getattr(self._model, name)
        if inspect.ismethod(value) and value.__self__ is self._model:
            return functools.wraps(value)(functools.partial(self._call_method, value))
        return value

    def _call_method(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each forward pass in it is a call of its own. So is the rest, which may use layers."""
        if self._reason_to_stay():
            result = method(*args, **kwargs)
        else:
            rest = LastRun()
            hooked = _around_each_forward(self._model, self._recording)(method)
            result = run_recorded(self._context(rest), hooked, args, kwargs)
            if rest._flops:
                self.last_run = rest
        return self if result is self._model else result

    def _recording(self, arguments: Any) -> contextlib.AbstractContextManager[Any]:
        self.last_run = LastRun()
        return recording(self._context(self.last_run), arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._OWN:
            self.__dict__[name] = value
        else:
            setattr(self._model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._model, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._model), "last_run"]

    def __repr__(self) -> str:
        return f"distribute({self._model!r}, split={self._options.split!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded copy finds its cluster as `distribute` does without one."""
        return _wrap, (self._model, self._options)

    def __copy__(self) -> "Distributed":
        return _wrap(copy.copy(self._model), self._options, self._cluster)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Distributed":
        return _wrap(copy.deepcopy(self._model, memo), self._options, self._cluster)


@contextlib.contextmanager
def _around_each_forward(
    model: nn.Module, manager: Callable[[Any], contextlib.AbstractContextManager[Any]]
) -> Iterator[None]:
    """With hooks for all modules, because one on the model would be saved and copied with it."""
    thread, entered = threading.get_ident(), list[contextlib.AbstractContextManager[Any]]()

    def before(module: nn.Module, args: Any) -> None:
        if module is model and threading.get_ident() == thread:
            entered.append(manager(args))
            entered[-1].__enter__()

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if module is model and threading.get_ident() == thread and entered:
            entered.pop().__exit__(None, None, None)

    try:
        with (
            register_module_forward_pre_hook(before),
            register_module_forward_hook(after, always_call=True),
        ):
            yield
    finally:
        while entered:  # After Ctrl-C, which skips the hook.
            entered.pop().__exit__(*sys.exc_info())


_CONTAINER_METHODS = ("__len__", "__iter__", "__getitem__", "__setitem__", "__contains__")


@functools.cache
def _wrapper_class(model_class: type) -> type[Distributed]:
    """Hides the methods that the wrapper inherits from nn.Module: the model may override any."""

    def delegate(name: str) -> Callable[..., Any]:
        def method(self: Distributed, /, *args: Any, **kwargs: Any) -> Any:
            result = getattr(self._model, name)(*args, **kwargs)
            return self if result is self._model else result

        return functools.wraps(getattr(model_class, name))(method)

    def attribute(name: str) -> property:
        return property(lambda self: getattr(self._model, name))

    members: dict[str, Any] = {}
    for name in (*vars(nn.Module), *_CONTAINER_METHODS):
        is_special = name.startswith("__") and name not in _CONTAINER_METHODS
        if not is_special and name not in vars(Distributed) and hasattr(model_class, name):
            is_method = inspect.isfunction(inspect.getattr_static(model_class, name))
            members[name] = delegate(name) if is_method else attribute(name)
    return type(Distributed.__name__, (Distributed,), members)
