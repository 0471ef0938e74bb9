"""`distribute`, and the module that it returns."""

import copy
import functools
import importlib
import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, Literal, TypeVar, cast, overload

import torch
from torch import nn

from add_package.api import in_place
from add_package.api.backends import refuse_other_backends
from add_package.api.distribution import Distribution
from add_package.cluster.connect import default_cluster
from add_package.errors import BadType, Error, kind_of
from add_package.execution.executor_transport import as_executor
from add_package.planning.options import Options, check_options
from add_package.reporting.last_run import LastRun

_F = TypeVar("_F", bound=Callable[..., Any])
_M = TypeVar("_M", bound=nn.Module)

_PICKLE_VERSION = 1


@overload
def distribute(
    model: nn.Module,
    cluster: Executor | None = None,
    *,
    split: str = ...,
    tile: int | tuple[int, ...] | None = ...,
    norm: str = ...,
    wire: torch.dtype | None = ...,
    inplace: Literal[False] = False,
) -> "Distributed": ...
@overload
def distribute(
    model: _M,
    cluster: Executor | None = None,
    *,
    split: str = ...,
    tile: int | tuple[int, ...] | None = ...,
    norm: str = ...,
    wire: torch.dtype | None = ...,
    inplace: bool,
) -> _M: ...
def distribute(
    model: nn.Module,
    cluster: Executor | None = None,
    *,
    split: str = "auto",
    tile: int | tuple[int, ...] | None = None,
    norm: str = "exact",
    wire: torch.dtype | None = None,
    inplace: bool = False,
) -> Any:
    """Returns a module that acts as `model`, with its convolutions computed by the workers.

    It shares the model's parameters and buffers, so gradients and optimizers work as before, and
    `model` still runs alone. `fast.last_run` says what the latest call did.

    Args:
        cluster: By default the running one, or else a new local one. Any other `Executor`,
            such as Dask's, also serves.
        split: Cut by "batch", "space" or "channel"; let "auto" choose; or "none".
        tile: The largest tile along an explicit split, in samples, input pixels or channels.
        norm: "tile" gives BatchNorm the statistics of groups of `tile` samples (default 16).
        wire: torch.float16 or torch.bfloat16 halves the traffic of activations, and rounds them.
        inplace: Distribute the calls of `model` itself, and return it. That suits a trainer which
            checks the model's class, as Lightning's and Hugging Face's do.
    """
    refuse_other_backends(model)
    if not isinstance(model, nn.Module):
        raise BadType(f"distribute takes a torch.nn.Module, and got {kind_of(model)}.")
    cluster = as_executor(cluster)
    options = check_options(split, tile, norm, wire)
    if cluster is None and options.split != "none":
        default_cluster()  # Now, so that a cluster that cannot start is an error of this call.
    plain = model._add_package.model if isinstance(model, Distributed) else model
    if inplace:
        return in_place.install(plain, options, cluster)
    return _wrap(plain, options, cluster)


def unwrap(model: Any, cluster: Executor | None) -> tuple[Any, Executor | None]:
    """Returns the model within a wrapper, and the wrapper's cluster unless another is given."""
    own = model._add_package if isinstance(model, Distributed) else in_place.distribution_of(model)
    return (own.model, cluster or own.cluster) if own else (model, cluster)


def takes_in_place_models(function: _F) -> _F:
    """Lets a function that takes a wrapper first take a model that is distributed in place."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (args and (distribution := in_place.distribution_of(args[0]))):
            return function(*args, **kwargs)
        with in_place.suspended(args[0]):
            return function(_wrapper_of(distribution), *args[1:], **kwargs)

    return cast(_F, call)


def _wrap(model: nn.Module, options: Options, cluster: Executor | None) -> "Distributed":
    return _wrapper_of(Distribution(model, options, cluster))


def _wrapper_of(distribution: Distribution) -> "Distributed":
    return _wrapper_class(cast(type, type(distribution.model)))(distribution)


class Distributed(nn.Module):
    """The wrapper that `distribute` returns. Every attribute, hook and submodule is the model's."""

    # The wrapper's one attribute has a name that no model uses, so that it hides none of theirs.
    _add_package: Distribution

    def __init__(self, distribution: Distribution) -> None:
        # Not nn.Module's __init__: its tables are looked up on the model, through __getattr__.
        vars(self)["_add_package"] = distribution

    @property
    def last_run(self) -> LastRun:
        """The report of the latest call."""
        return self._add_package.last_run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._add_package.forward(self._add_package.model, *args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._add_package.forward(self._add_package.model.forward, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        distribution = vars(self)["_add_package"]
        value = getattr(distribution.model, name)
        if not (inspect.ismethod(value) and value.__self__ is distribution.model):
            return value

        @functools.wraps(value)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = distribution.call_method(value, *args, **kwargs)
            return self if result is distribution.model else result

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
        distribution = self._add_package
        return f"distribute({distribution.model!r}, split={distribution.options.split!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Saves the model and the options. A loaded copy uses the default cluster."""
        importlib.import_module(_load.__module__)  # Or cloudpickle would save its code.
        return _load, (_PICKLE_VERSION, self._add_package.model, vars(self._add_package.options))

    def __copy__(self) -> "Distributed":
        distribution = self._add_package
        return _wrap(copy.copy(distribution.model), distribution.options, distribution.cluster)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Distributed":
        distribution = self._add_package
        return _wrap(
            copy.deepcopy(distribution.model, memo), distribution.options, distribution.cluster
        )


def _load(version: int, model: nn.Module, options: dict[str, Any]) -> Distributed:
    """Rebuilds a saved wrapper."""
    if version > _PICKLE_VERSION:
        raise Error("This model was saved by a newer add_package. Upgrade this one.")
    return _wrap(model, Options(**options), None)


# Saved wrappers name it where release 0.1.0 has it, so that every release can open them.
_load.__module__ = "add_package.master.wrapper"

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
    """Returns a subclass of `Distributed` that forwards nn.Module's methods to the model.

    The model may override any of them, and `__getattr__` is not asked for inherited names.
    """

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
