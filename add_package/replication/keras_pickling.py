"""Pickles Keras layers by their attributes, as other modules are.

Keras's own pickle is a saved model, from which it builds new weights that no optimizer holds.
"""

import sys
from typing import Any

from add_package.api.in_place import without_distribution
from add_package.data import rng
from add_package.wire import reducers

_OF_THE_LAST_FIT = {"history", "train_function", "test_function", "predict_function"}


def environment() -> dict[str, str]:
    """Returns the variables that must be set before a worker imports Keras."""
    config = getattr(sys.modules.get("keras"), "config", None)
    return {"KERAS_BACKEND": config.backend()} if config else {}


class LayerContents:
    """Marks a place in the pickle where the layers before it get their attributes."""


class KerasPickler:
    """Pickles each layer empty at first, and fills them all at the next `LayerContents`.

    Following a deep model from each layer to the next would exceed Python's recursion limit.
    """

    def __init__(self) -> None:
        self._empty: list[Any] = []

    def _reduce_contents(self) -> Any:
        layers, self._empty = self._empty, []
        if not layers:
            return tuple, ()
        config = sys.modules["keras"].config
        # Their attributes may hold further layers, which are known once those are pickled.
        return _fill_layers, (
            [(x, _attributes(x)) for x in layers],
            config.floatx(),
            LayerContents(),
        )

    def reduce(self, item: Any) -> Any:
        """Answers as `__reduce__` would, or with NotImplemented."""
        kind = type(item)
        if kind is LayerContents:
            return self._reduce_contents()
        if not any(base.__module__.startswith("keras.") for base in kind.__mro__):
            return NotImplemented
        if isinstance(item, sys.modules["keras"].optimizers.Optimizer):
            return kind.from_config, (_optimizer_config(item),)
        if getattr(kind.__reduce__, "__module__", "").startswith("keras."):
            self._empty.append(item)
            return object.__new__, (kind,)
        if isinstance(item, sys.modules["keras"].random.SeedGenerator):
            return object.__new__, (kind,), vars(item), None, None, _fill_seed_generator
        if hasattr(item, "tracker") and isinstance(item, list | dict | set):
            # Its own methods for adding items need the tracker, which may not be complete yet.
            base = next(base for base in kind.__mro__ if not base.__module__.startswith("keras."))
            state = base, list(item.items() if isinstance(item, dict) else item), vars(item)
            return kind.__new__, (kind,), state, None, None, _fill_container
        if hasattr(kind, "__getattr__"):  # Asked for `__setstate__` while empty, it would recurse.
            return object.__new__, (kind,), vars(item), None, None, reducers.set_attributes
        return NotImplemented


def _attributes(layer: Any) -> dict[str, Any]:
    """Returns a layer's attributes, without what a model keeps of its last `fit`."""
    attributes = without_distribution(vars(layer))
    return attributes | dict.fromkeys(attributes.keys() & _OF_THE_LAST_FIT)


def _optimizer_config(optimizer: Any) -> dict[str, Any]:
    """Returns how to make an optimizer anew. It knows its variables by their ids, so it cannot be
    copied, and its learning rate comes from the master."""
    config = innermost = optimizer.get_config()
    while "inner_optimizer" in innermost:
        innermost = innermost["inner_optimizer"]["config"]
    innermost["learning_rate"] = float(optimizer.learning_rate)
    return config


def _fill_layers(layers: list[tuple[Any, dict[str, Any]]], floatx: str, later: object) -> None:
    sys.modules["keras"].config.set_floatx(floatx)
    for layer, attributes in layers:
        vars(layer).update(attributes)


def _fill_container(container: Any, state: tuple[Any, list[Any], dict[str, Any]]) -> None:
    base, items, attributes = state
    container.tracker = None
    base.__init__(container, items)
    vars(container).update(attributes)


def _fill_seed_generator(generator: Any, attributes: dict[str, Any]) -> None:
    """Gives each replica its own dropout masks. Generators that were equal stay equal."""
    vars(generator).update(attributes)
    state = generator.state.value.detach()
    state[0] = rng.seed_of_stream(int(state[0])) % 2**31
