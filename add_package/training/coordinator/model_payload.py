"""Pickles the model, the loss and the optimizer, without the weights that are trained."""

import logging
import types
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from add_package import torch_compat
from add_package.data.rng import RngStreams
from add_package.errors import CannotTravel
from add_package.training.coordinator import pickle_pieces
from add_package.training.coordinator.data_payload import DataPayload
from add_package.training.coordinator.keras_pickling import KerasPickler, LayerContents
from add_package.training.train_step import TrainStep
from add_package.wire import pickling, reducers

log = logging.getLogger(__name__)


class ModelPayload:
    """A model as it travels. Each tensor is a numbered slot, which a worker fills on its device."""

    def __init__(self, train_step: TrainStep, data: DataPayload) -> None:
        """The model's generators may be tied to those of `data`, if one process runs both."""
        trained, live = train_step.trained_parameters(), train_step.buffers()
        # These are the buffers as they are now. The master may train on while they travel.
        self.buffers = [buffer.detach().clone() for buffer in live]
        frozen = dict(zip(map(id, live), self.buffers, strict=True))
        data_streams = None if data.options.num_workers else data.streams
        skeleton = _Skeleton(train_step, data_streams, by_attributes=False)
        if not skeleton.in_model.issuperset(map(id, [*trained, *live])):
            # A pickle of the model's own making leaves tensors out, or makes new ones.
            try:
                skeleton = _Skeleton(train_step, data_streams, by_attributes=True)
            except CannotTravel as error:  # A replica that lacks its weights says so.
                log.info("train_epoch: the model cannot travel by its attributes. %s", error)
        # These are all tensors that are not trained: buffers, frozen weights, and those of hooks.
        self.constants, self.has_bytecode = skeleton.constants, skeleton.pickled.has_bytecode
        # A data set that starts on a part of its tables is made anew, and would fall out of step.
        data.may_start_early &= not skeleton.streams.follows_earlier
        forms = [(tuple(parameter.shape), parameter.dtype) for parameter in trained]
        constants = [frozen.get(id(tensor), tensor) for tensor in self.constants]
        whole = bytearray().join(skeleton.pickled.buffers), forms, constants
        self.pieces, self.blobs = pickle_pieces.cut(pickle_pieces.pickled(whole, "The model"))


class _EndOfModel:
    """Marks the place in the pickle after the model and the loss."""


class _Skeleton:
    """The pickle of everything but the tensors."""

    def __init__(self, step: TrainStep, data_streams: RngStreams | None, *, by_attributes: bool):
        """`by_attributes` ignores the ways in which the user's modules want to be pickled."""
        trained = step.trained_parameters()
        self._optimizer, self._by_attributes = step.optimizer, by_attributes
        self._slots = {id(parameter): slot for slot, parameter in enumerate(trained)}
        self._keras, self.streams = KerasPickler(), RngStreams(data_streams)
        self.constants: list[torch.Tensor] = []
        self._met: set[int] = set()
        # The ids of the tensors that the pickle of the model and the loss refers to.
        self.in_model: set[int] = set()
        hooks = [torch_compat.gradient_hooks(parameter) for parameter in trained]
        model = step.model, step.loss_fn, LayerContents(), _EndOfModel()
        parts = model, step.optimizer, hooks, LayerContents()
        what = "The model, its loss or its optimizer"
        self.pickled = pickle_pieces.pickled(parts, what, self._reduce)

    def _reduce(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            self._met.add(id(item))
            if id(item) not in self._slots:
                self._slots[id(item)] = len(self._slots)
                self.constants.append(item)
            return pickling.left_out, (self._slots[id(item)],)
        if isinstance(item, _EndOfModel):
            self.in_model = set(self._met)
            return tuple, ()
        if item is self._optimizer:
            # Its own pickle would lose its hooks.
            fields = {name: value for name, value in vars(item).items() if name != "state"}
            return _new_optimizer, (type(item),), fields, None, None, reducers.set_attributes
        if _is_schedulers_wrapper(item):
            is_usual = item.__wrapped__ is type(self._optimizer).step
            return partial, (_step if is_usual else item.__wrapped__, self._optimizer)
        if (reduced := self._keras.reduce(item)) is not NotImplemented:
            return reduced
        if isinstance(item, nn.Module) and self._travels_by_attributes(item):
            state = nn.Module.__getstate__(item)
            return object.__new__, (type(item),), state, None, None, reducers.set_attributes
        return self.streams.reduce(item)

    def _travels_by_attributes(self, module: nn.Module) -> bool:
        # A parametrized one refuses pickles, because its class is made on the spot. Ours carry
        # classes. PyTorch's other modules, such as a compiled one, know their own way best.
        is_pytorchs = type(module).__module__.startswith("torch.")
        return parametrize.is_parametrized(module) or (self._by_attributes and not is_pytorchs)


def _is_schedulers_wrapper(item: Any) -> bool:
    """Recognizes a scheduler's wrapper of `optimizer.step`, whose weak reference cannot travel."""
    is_wrapper = isinstance(item, types.FunctionType) and hasattr(item, "__wrapped__")
    return is_wrapper and item.__globals__ is vars(torch.optim.lr_scheduler)


def _step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    return type(optimizer).step(optimizer, *args, **kwargs)


def _new_optimizer(kind: type[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    optimizer = object.__new__(kind)
    optimizer.state = defaultdict(dict)
    torch_compat.enable_step_hooks(optimizer)
    return optimizer
