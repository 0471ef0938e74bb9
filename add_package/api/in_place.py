"""`distribute(inplace=True)`: the model keeps its class, and its own calls are distributed.

Attributes of the instance hide some methods of its class. One of them is `__getstate__`, which
leaves them all out again, so pickles and copies are plain models.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, TypeVar

from torch import nn

from add_package.api.distribution import Distribution
from add_package.planning.options import Options

_M = TypeVar("_M", bound=nn.Module)

# Lightning calls these in place of `forward`, and they often call the model's parts directly.
_STEPS = ("training_step", "validation_step", "test_step", "predict_step")
_MARK = "_add_package_in_place"


class _Installation(threading.local):
    """What was added to one model, and whether this thread is within one of its calls."""

    is_active = False

    def __init__(self, distribution: Distribution, hidden: dict[str, Any], added: set[str]) -> None:
        # `hidden` has the instance's own attributes of the `added` names.
        self.distribution, self.hidden, self.added = distribution, hidden, added

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        return None


def install(model: _M, options: Options, cluster: Executor | None, *reporters: nn.Module) -> _M:
    """Distributes the calls of `model`. The `reporters` get its `last_run` too."""
    _remove(model)
    distribution = Distribution(model, options, cluster)
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    is_yolo = "ultralytics" in packages and hasattr(model, "add_callback")
    steps = _STEPS if packages & {"lightning", "pytorch_lightning"} else ()
    names = ["forward"] * (not is_yolo) + [name for name in steps if _is_users(model, name)]
    added = {*names, "last_run", "__getstate__", _MARK}
    hidden = {name: vars(model)[name] for name in added & vars(model).keys()}
    installation = _Installation(distribution, hidden, added)
    calls = {n: _distributed(getattr(model, n), installation, (model, *reporters)) for n in names}
    state = functools.partial(_plain_state, model)
    vars(model).update(calls, last_run=distribution.last_run, __getstate__=state)
    vars(model)[_MARK] = installation
    if is_yolo:
        _follow_ultralytics(model, options, cluster)
    return model


def _is_users(model: nn.Module, method: str) -> bool:
    """Says whether the user has overridden this step.

    Lightning runs the steps that it finds overridden, so its own must not be wrapped.
    """
    return not getattr(type(model), method).__module__.startswith(("lightning", "pytorch_light"))


def _follow_ultralytics(yolo: Any, options: Options, cluster: Executor | None) -> None:
    """Distributes the network inside a `YOLO`: now, and whenever it starts to train or predict.

    A `YOLO` only holds the network, and its `train` builds a new one from its weights.
    """

    def distribute_network(owner: Any) -> None:
        network = owner.model
        while not hasattr(network, "yaml") and hasattr(network, "model"):  # In an `AutoBackend`.
            network = network.model
        if isinstance(network, nn.Module) and _MARK in vars(yolo) and _MARK not in vars(network):
            install(network, options, cluster, yolo)

    distribute_network(yolo)
    for event in ("on_train_start", "on_predict_start"):
        yolo.add_callback(event, _Callback(distribute_network))


class _Callback:
    """A callback that a pickle or a copy replaces by one which does nothing."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._function = function

    def __call__(self, owner: Any) -> None:
        self._function(owner)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (id,)


def _distributed(
    method: Callable[..., Any], installation: _Installation, reporters: tuple[nn.Module, ...]
) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if installation.is_active:  # A step calls `forward`, and is being recorded already.
            return method(*args, **kwargs)
        installation.is_active = True
        try:
            return installation.distribution.forward(method, *args, **kwargs)
        finally:
            installation.is_active = False
            for model in reporters:
                vars(model)["last_run"] = installation.distribution.last_run

    return call


def distribution_of(model: object) -> Distribution | None:
    """Returns the state of a model that is distributed in place."""
    installation = getattr(model, "__dict__", {}).get(_MARK)
    return installation.distribution if installation else None


@contextlib.contextmanager
def suspended(model: nn.Module) -> Iterator[None]:
    """Makes this thread's calls of a model that is distributed in place plain ones."""
    installation = vars(model)[_MARK]
    before, installation.is_active = installation.is_active, True
    try:
        yield
    finally:
        installation.is_active = before
        vars(model)["last_run"] = installation.distribution.last_run


def without_distribution(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns a model's attributes as they were before `install`."""
    if not (installation := attributes.get(_MARK)):
        return attributes
    kept = {name: value for name, value in attributes.items() if name not in installation.added}
    return kept | installation.hidden


def _remove(model: nn.Module) -> None:
    """Undoes `install`, if that was done."""
    if (plain := without_distribution(vars(model))) is not vars(model):
        vars(model).clear()
        vars(model).update(plain)


def _plain_state(model: nn.Module) -> Any:
    state = type(model).__getstate__(model)
    return without_distribution(state) if isinstance(state, dict) else state
