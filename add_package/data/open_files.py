"""Pickles a data set that opens its files on first use as it was before it opened them.

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path)

After one sample, in an earlier epoch or because the user looked at `dataset[0]`, the object holds a
handle that cannot be pickled. The bytecode that loads samples says which attributes it assigns. If
one of those cannot be pickled, it gets the value that `__init__` gave it. Where loading tests
something else to know whether to open it (`is_open`, `current_shard`), so does that guard. Any
other attribute may be a setting of the user's, and stays. The user's own object is not changed.
"""

import types
from collections.abc import Callable
from typing import Any

from add_package.data.attribute_assignments import UNKNOWN, Assignments, assignments_of

_LOADING_METHODS = ("__getitem__", "__getitems__", "__call__")
# The `repr` of the values with which a guard such as `is_open` starts.
_INITIAL_GUARDS = ("None", "False", "0", "-1", "''")


class Unopener:
    """A pickler's reducer, which resets the attributes that hold an object's open files."""

    def __init__(self, can_be_pickled: Callable[[Any], bool]) -> None:
        """`can_be_pickled` should pickle with `reduce`, because a helper may hold the handle."""
        self._can_be_pickled = can_be_pickled
        # A pickler meets a data set before its helpers, whose methods the data set's code names.
        self._called = set(_LOADING_METHODS)
        self._loading: dict[type, Assignments] = {}
        self._in_progress: set[int] = set()

    def reduce(self, item: Any) -> Any:
        """Returns what `__reduce__` would for an object with open files, else NotImplemented."""
        kind = type(item)
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
            return NotImplemented
        if id(item) in self._in_progress:  # One of its attributes refers back to it.
            return object, ()
        if kind not in self._loading:
            self._loading[kind] = assignments_of(kind, self._called)
            self._called |= self._loading[kind].names
        if not (handles := self._find_handles(item, self._loading[kind])):
            return NotImplemented
        reduced = item.__reduce_ex__(5)
        if len(reduced) < 3 or type(reduced[2]) is not dict:
            return NotImplemented
        state = self._reset(kind, reduced[2], handles, self._loading[kind])
        return *reduced[:2], state, *reduced[3:]

    def _find_handles(self, item: Any, loading: Assignments) -> set[str]:
        """Returns the attributes that loading a sample sets, and that cannot be pickled."""
        self._in_progress.add(id(item))
        try:
            return {
                name
                for name, value in getattr(item, "__dict__", {}).items()
                if name in loading.assigned
                or (name in loading.filled and isinstance(value, dict | list))
                if not self._can_be_pickled(value)
            }
        finally:
            self._in_progress.remove(id(item))

    def _reset(
        self, kind: type, state: dict[str, Any], handles: set[str], loading: Assignments
    ) -> dict[str, Any]:
        """Returns `state` with its handles, and their guards, as `__init__` left them."""
        initial = assignments_of(kind, ["__init__", "__post_init__"]).assigned
        guards = set() if handles & loading.tested else loading.assigned.keys() & loading.tested
        guards = {name for name in guards if repr(initial.get(name)) in _INITIAL_GUARDS}
        reset = dict(state)
        for name in state.keys() & (handles | guards):
            if name not in loading.assigned:
                reset[name] = self._without_handles(state[name])
            elif name not in initial:
                del reset[name]
            else:
                reset[name] = None if initial[name] is UNKNOWN else initial[name]
        return reset

    def _without_handles(self, filled: dict[Any, Any] | list[Any]) -> Any:
        """Returns a copy of a container without the items that cannot be pickled."""
        if isinstance(filled, list):
            return [item if self._can_be_pickled(item) else None for item in filled]
        rest = filled.copy()  # It keeps its type, which may be a `defaultdict`.
        for key in [key for key, item in filled.items() if not self._can_be_pickled(item)]:
            del rest[key]
        return rest
