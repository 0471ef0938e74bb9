"""`distribute`, and the module that it returns."""

import copy
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, cast

import torch
from torch import nn

from add_package.api.distribution import Distribution
from add_package.cluster.connect import default_cluster
from add_package.errors import BadType, Error, kind_of
from add_package.planning.options import Options, check_options
from add_package.reporting.last_run import LastRun

_PICKLE_VERSION = 1


def distribute(
    model: nn.Module,
    cluster: Executor | None = None,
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
        cluster: By default the running one, or else a new local one. Any other `Executor`,
            such as Dask's, also serves.
        split: Cut by "batch", "space" or "channel"; let "auto" choose; or "none".
        tile: The largest tile along an explicit split, in samples, input pixels or channels.
        norm: "tile" gives BatchNorm the statistics of groups of `tile` samples (default 16).
        wire: torch.float16 or torch.bfloat16 halves the traffic of activations, and rounds them.
    """
    if not isinstance(model, nn.Module):
        raise BadType(f"distribute takes a torch.nn.Module, and got {kind_of(model)}.")
    if hasattr(cluster, "get_executor"):  # Dask's Client
        cluster = cast(Any, cluster).get_executor(pure=False)
    if cluster is not None and not isinstance(cluster, Executor):
        raise BadType(
            f"cluster is {kind_of(cluster)}. Pass the result of ap.local() or ap.connect()."
        )
    options = check_options(split, tile, norm, wire)
    if cluster is None and options.split != "none":
        default_cluster()  # Now, so that a cluster that cannot start is an error of this call.
    return _wrap(
        model._add_package.model if isinstance(model, Distributed) else model, options, cluster
    )


def _wrap(model: nn.Module, options: Options, cluster: Executor | None) -> "Distributed":
    return _wrapper_class(cast(type, type(model)))(Distribution(model, options, cluster))


class Distributed(nn.Module):
    """Has no state of its own: every attribute, hook and submodule is the model's."""

    # One name that no model will have, because any other would hide the model's own.
    _add_package: Distribution

    def __init__(self, distribution: Distribution) -> None:
        # Not nn.Module's __init__: its tables are looked up on the model, through __getattr__.
        vars(self)["_add_package"] = distribution

    @property
    def last_run(self) -> LastRun:
        return self._add_package.last_run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._add_package.forward(self._add_package.model, *args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._add_package.forward(self._add_package.model.forward, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        own = vars(self)["_add_package"]
        value = getattr(own.model, name)
        if not (inspect.ismethod(value) and value.__self__ is own.model):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = own.call_method(value, *args, **kwargs)
            return self if result is own.model else result

        return method

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            raise BadType("A wrapper's class cannot change. Parametrize the model itself instead.")
        setattr(self._add_package.model, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._add_package.model, name)

    def __dir__(self) -> list[str]:
        return [*dir(self._add_package.model), "last_run"]

    def __repr__(self) -> str:
        own = self._add_package
        return f"distribute({own.model!r}, split={own.options.split!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A loaded copy finds its cluster as `distribute` does without one."""
        return _load, (_PICKLE_VERSION, self._add_package.model, vars(self._add_package.options))

    def __copy__(self) -> "Distributed":
        own = self._add_package
        return _wrap(copy.copy(own.model), own.options, own.cluster)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Distributed":
        own = self._add_package
        return _wrap(copy.deepcopy(own.model, memo), own.options, own.cluster)


def _load(version: int, model: nn.Module, options: dict[str, Any]) -> Distributed:
    """Saved wrappers name this function, so it must stay where it is."""
    if version > _PICKLE_VERSION:
        raise Error("This model was saved by a newer add_package. Upgrade this one.")
    return _wrap(model, Options(**options), None)


_CONTAINER_METHODS = (
    "__len__",
    "__iter__",
    "__getitem__",
    "__setitem__",
    "__delitem__",
    "__contains__",
)


@functools.lru_cache(maxsize=64)
def _wrapper_class(model_class: type) -> type[Distributed]:
    """Hides the methods that the wrapper inherits from nn.Module: the model may override any."""

    def delegate(name: str) -> Callable[..., Any]:
        def method(self: Distributed, /, *args: Any, **kwargs: Any) -> Any:
            result = getattr(self._add_package.model, name)(*args, **kwargs)
            return self if result is self._add_package.model else result

        return functools.wraps(getattr(model_class, name))(method)

    def attribute(name: str) -> property:
        return property(lambda self: getattr(self._add_package.model, name))

    members: dict[str, Any] = {}
    for name in (*vars(nn.Module), *_CONTAINER_METHODS):
        is_special = name.startswith("__") and name not in _CONTAINER_METHODS
        if not is_special and name not in vars(Distributed) and hasattr(model_class, name):
            is_method = inspect.isfunction(inspect.getattr_static(model_class, name))
            members[name] = delegate(name) if is_method else attribute(name)
    return type(Distributed.__name__, (Distributed,), members)
