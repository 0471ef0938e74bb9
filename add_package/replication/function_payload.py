"""Pickles the user's function with all that it refers to, and builds its copy on a worker.

Each tensor is a numbered slot, which the worker fills on its own device.
"""

import logging
import types
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from add_package import torch_compat
from add_package.api.in_place import without_distribution
from add_package.api.wrapper import Distributed
from add_package.data import rng
from add_package.data.folders.paths import PathMap
from add_package.errors import CannotTravel
from add_package.replication import module_globals, pickle_pieces
from add_package.replication.batches import ambient_autocast
from add_package.replication.data_payload import DataPayload
from add_package.replication.keras_pickling import KerasPickler, LayerContents
from add_package.replication.reachable import Reached, names_in, outermost_modules, own_functions
from add_package.tiling import precision
from add_package.wire import pickling, reducers

log = logging.getLogger(__name__)

# The slot that stands for the device which the user's model is on.
_DEVICE = "device"


class FunctionPayload:
    """A function as it travels. It is a snapshot: the master may go on computing meanwhile."""

    def __init__(
        self,
        value: object,
        reached: list[Reached],
        data: DataPayload,
        device: torch.device,
        what: str,
        trained: Sequence[torch.Tensor] = (),
        reducer: pickling.Reducer | None = None,
    ) -> None:
        """Pickles `value`, or raises a `CannotTravel` that calls it `what`.

        `reached` is what it can reach. The `trained` tensors take the first slots, and do not
        travel with it. Its generators may be tied to those of `data`, if one process runs both.
        """
        modules, self.autocast = list(outermost_modules(reached).values()), ambient_autocast(device)
        self.device, self.precision = device, precision.for_workers(device)
        self.dtypes = _dtypes(reached, modules, trained, self.autocast)
        make = partial(_Skeleton, data, device, trained, reducer)
        variables = module_globals.variables_of(reached, lambda item: make().can_pickle(item))
        parts = modules, LayerContents(), _EndOfModules(), value, variables, LayerContents()
        skeleton = make()
        pickled = skeleton.pickle(parts, what)
        own = (t for m in modules for t in (*nn.Module.parameters(m), *m.buffers()))
        if not skeleton.in_modules.issuperset(map(id, own)):
            # A pickle of a module's own making leaves tensors out, or makes new ones.
            try:
                pickled, skeleton = (other := make(by_attributes=True)).pickle(parts, what), other
            except CannotTravel as error:  # A copy that lacks its weights says so.
                log.info("The model cannot travel by its attributes. %s", error)
        # These are all tensors that are not trained: buffers, frozen weights, and those of hooks.
        self.constants, self.has_bytecode = skeleton.constants, pickled.has_bytecode
        # The ids of the tensors, the modules and the optimizers that travel.
        self.carried = skeleton.met
        # A data set that starts on a part of its tables is made anew, and would fall out of step.
        data.may_start_early &= not skeleton.streams.follows_earlier
        # They travel as CPU tensors, so that a worker's GPU holds each only once.
        placed = [(_on_cpu(tensor), tensor.device == device) for tensor in self.constants]
        self.pickles = _frozen(pickled), _frozen(pickle_pieces.pickled(placed, what))

    def describe(self) -> None:
        """Sets the pieces of `function` and of `tensors`, and their `blobs`. It hashes them all."""
        (self.function, first), (self.tensors, second) = map(pickle_pieces.cut, self.pickles)
        self.blobs = [*first, *second]


def _dtypes(
    reached: list[Reached],
    modules: list[nn.Module],
    trained: Sequence[torch.Tensor],
    autocast: torch.dtype | None,
) -> frozenset[torch.dtype]:
    """Returns the dtypes of a function's weights, and those of any autocast that it may run in."""
    weights = (*trained, *(p for module in modules for p in nn.Module.parameters(module)))
    dtypes = {weight.dtype for weight in weights} | ({autocast} if autocast else set())
    if any("autocast" in names_in(function.__code__) for function in own_functions(reached)):
        dtypes.add(torch.float16)  # Any device can hold it, and it stands for bfloat16 too.
    return frozenset(dtypes)


def _frozen(pickled: pickling.Pickled) -> pickling.Pickled:
    return pickled._replace(buffers=list(pickled.snapshot().buffers))


def load_tensors(
    pickle: bytearray, device: torch.device
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Returns a payload's constants as they came, and copies of them where they belong."""
    placed = pickling.loads(pickle)
    return [t for t, _ in placed], [_moved(t, device if on else "cpu") for t, on in placed]


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cpu or tensor.is_meta else _moved(tensor, "cpu")


def _moved(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    moved = tensor.detach().to(device, copy=True)
    return nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved


def load_function(
    pickle: bytearray, slots: list[torch.Tensor], device: torch.device, paths: PathMap | None
) -> tuple[Any, list[nn.Module]]:
    """Returns a payload's value and its outermost modules. Call it within `rng.seeded`."""

    def resolve(slot: Any) -> Any:
        return device if slot == _DEVICE else slots[slot]

    modules, _, _, value, *_ = pickling.loads(pickle, resolve, paths.to_host if paths else None)
    return value, modules


class _EndOfModules:
    """Marks the place in the pickle after the modules."""


class _Skeleton:
    """Makes one pickle of everything but the tensors."""

    def __init__(
        self,
        data: DataPayload,
        device: torch.device,
        trained: Sequence[torch.Tensor],
        reducer: pickling.Reducer | None,
        *,
        by_attributes: bool = False,
    ) -> None:
        """`by_attributes` ignores the ways in which the user's modules want to be pickled."""
        self._data, self._device, self._reducer = data, device, reducer
        self._by_attributes = by_attributes
        self._slots = {id(parameter): slot for slot, parameter in enumerate(trained)}
        self._keras = KerasPickler()
        self.streams = rng.RngStreams(None if data.options.num_workers else data.streams)
        self.constants: list[torch.Tensor] = []
        self.met: set[int] = set()
        # The ids of the tensors that the pickle of the modules refers to.
        self.in_modules: set[int] = set()

    def pickle(self, value: object, what: str) -> pickling.Pickled:
        return pickle_pieces.pickled(value, what, self._reduce, self._data.paths)

    def can_pickle(self, value: object) -> bool:
        try:
            pickling.dumps((value, LayerContents()), reducer=self._reduce)
        except Exception:
            return False
        return True

    def _reduce(self, item: Any) -> Any:
        if self._reducer and (reduced := self._reducer(item)) is not NotImplemented:
            return reduced
        if id(item) in self._data.arrays:  # As when the function asks for `len(loader.dataset)`.
            return _AbsentTable, (tuple(item.shape),)
        if isinstance(item, torch.Tensor | nn.Module | torch.optim.Optimizer):
            self.met.add(id(item))
        if isinstance(item, torch.Tensor):
            if id(item) not in self._slots:
                self._slots[id(item)] = len(self._slots)
                self.constants.append(item)
            return pickling.left_out, (self._slots[id(item)],)
        if isinstance(item, torch.device) and _is_same_device(item, self._device):
            return pickling.left_out, (_DEVICE,)
        if isinstance(item, _EndOfModules):
            self.in_modules = set(self.met)
            return tuple, ()
        if isinstance(item, Distributed):  # A worker cannot use the cluster.
            return _same, (item._add_package.model,)
        if isinstance(item, torch.optim.Optimizer):
            # Its own pickle would lose its hooks.
            fields = {name: value for name, value in vars(item).items() if name != "state"}
            return _new_optimizer, (type(item),), fields, None, None, reducers.set_attributes
        if optimizer := _optimizer_wrapped_by(item):
            is_usual = item.__wrapped__ is type(optimizer).step
            return partial, (_step if is_usual else item.__wrapped__, optimizer)
        if isinstance(item, DataLoader):  # It may hold the processes of an epoch.
            fields = {n: None if isinstance(v, Iterator) else v for n, v in vars(item).items()}
            return object.__new__, (type(item),), fields, None, None, reducers.set_attributes
        if (reduced := self._keras.reduce(item)) is not NotImplemented:
            return reduced
        if isinstance(item, nn.Module) and self._travels_by_attributes(item):
            state = without_distribution(nn.Module.__getstate__(item))
            return object.__new__, (type(item),), state, None, None, reducers.set_attributes
        return self.streams.reduce(item)

    def _travels_by_attributes(self, module: nn.Module) -> bool:
        # A parametrized one refuses pickles, because its class is made on the spot. Ours carry
        # classes. PyTorch's other modules, such as a compiled one, know their own way best.
        is_pytorchs = type(module).__module__.startswith("torch.")
        return parametrize.is_parametrized(module) or (self._by_attributes and not is_pytorchs)


class _AbsentTable:
    """Stands for an array of the data set, which need not travel a second time for its length."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape

    def __len__(self) -> int:
        return self.shape[0]

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def __getitem__(self, key: Any) -> NoReturn:
        raise CannotTravel("the function reads the data set's arrays. Take them from the batch")

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.__getitem__(0)


def _is_same_device(one: torch.device, other: torch.device) -> bool:
    return one.type == other.type and one.index in (None, other.index)


def _same(item: Any) -> Any:
    return item


def _optimizer_wrapped_by(item: Any) -> torch.optim.Optimizer | None:
    """Recognizes a scheduler's wrapper of `optimizer.step`, whose weak reference cannot travel."""
    is_wrapper = isinstance(item, types.FunctionType) and hasattr(item, "__wrapped__")
    if not (is_wrapper and item.__globals__ is vars(torch.optim.lr_scheduler)):
        return None
    cells = (cell.cell_contents for cell in item.__closure__)
    return next(value() for value in cells if isinstance(value, weakref.ref))


def _step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
    return type(optimizer).step(optimizer, *args, **kwargs)


def _new_optimizer(kind: type[torch.optim.Optimizer]) -> torch.optim.Optimizer:
    optimizer = object.__new__(kind)
    optimizer.state = defaultdict(dict)
    torch_compat.enable_step_hooks(optimizer)
    return optimizer
