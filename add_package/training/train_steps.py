"""`train_steps`, which trains with the user's own step."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from typing import Any, TypeVar

from add_package.errors import BadOption, BadType, kind_of
from add_package.replication.arguments import check_cluster, check_iterable
from add_package.replication.local_loading import unwrapped
from add_package.replication.reachable import names_in, own_functions
from add_package.training.coordinator.metrics import first_number
from add_package.training.epoch import Call, run_epoch
from add_package.training.train_step import TrainStep

_R = TypeVar("_R")

_CALL = Call("train_steps", subject="What step uses", loss_of=first_number, unit="batches")


def train_steps(
    step: Callable[[Any], _R], loader: Iterable[Any], cluster: Executor | None = None
) -> list[_R]:
    """Stands for `[step(batch) for batch in loader]`, by copies that are averaged. Not exact.

    With one worker, or where the workers turn out to be slower, it is that loop.

    Args:
        step: The body of your loop. It gets the batch on the device. The modules, optimizers,
            schedulers and scalers that it refers to are up to date afterwards, also after an error.
        cluster: By default the running one, or else a new local one.

    Returns:
        What `step` returned for each batch, in order. Tensors in it are detached.
    """
    if not callable(step) or isinstance(step, type):
        raise BadType(f"step is {kind_of(step)}. The call is train_steps(step, loader).")
    check_iterable(loader, "train_steps(step, loader)")
    check_cluster(cluster, "train_steps")
    found = TrainStep.find(step, {}, {"step": step})
    if not found.optimizers:
        raise BadOption(
            "step reaches no optimizer, so nothing would be trained. It must refer to one of "
            "torch.optim by a variable, a closure or an attribute. For a Keras model use "
            "ap.keras_fit, and to evaluate a model use ap.predict."
        )
    if not (found.trained_parameters() or _may_unfreeze(found)):
        raise BadOption(
            "Every parameter of the optimizers that step refers to is frozen, so there is nothing "
            "to train. Call requires_grad_() on those that should learn."
        )
    return run_epoch(found, unwrapped(loader), cluster, _CALL).results()


def _may_unfreeze(step: TrainStep) -> bool:
    names = (name for f in own_functions(step.reached()) for name in names_in(f.__code__))
    return any(name.startswith("requires_grad") for name in names)
