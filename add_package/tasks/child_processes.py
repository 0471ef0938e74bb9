"""Gives the processes that a task spawns the script's definitions and the user's own modules.

With the start methods spawn and forkserver, multiprocessing pickles functions and classes by name,
and the new process finds them by running the script again. A worker has no script, and its host
may lack the modules. So they are added to the data that prepares each new process.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from multiprocessing import spawn
from multiprocessing.reduction import ForkingPickler
from types import FunctionType, ModuleType
from typing import Any, ClassVar

from add_package.errors import CannotTravel
from add_package.system import working_folder
from add_package.tasks.importer import Importer
from add_package.wire import pickling, reducers

# It belongs to the running task, in its worker and in the processes that it has started.
_current: "ChildSetup | None" = None
_standard_preparation_data = spawn.get_preparation_data


class _RecordingModule(ModuleType):
    """The class of `__main__` while a task is unpickled, which enters its definitions there."""

    recorded: ClassVar[list[Any]] = []

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, type | FunctionType) and name != "__class__":
            self.recorded.append(value)
        super().__setattr__(name, value)


class ChildSetup:
    """Holds what the processes of one task need. They get it while this context is open."""

    def __init__(self, modules: Importer, dtype: str) -> None:
        self._modules, self._dtype = modules, dtype
        # The script's functions and classes that came with the task, by their id in the worker.
        self._definitions: dict[int, Any] = {}
        # Under the same key, this says why one could not be pickled.
        self._failures: dict[int, str] = {}

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Notes the definitions of the script that are unpickled meanwhile."""
        script = sys.modules["__main__"]
        script.__class__ = _RecordingModule
        try:
            yield
        finally:
            script.__class__ = ModuleType
            self._definitions = {id(item): item for item in _RecordingModule.recorded}
            _RecordingModule.recorded.clear()

    def __enter__(self) -> None:
        global _current
        _current = self
        spawn.get_preparation_data = self._preparation_data  # type: ignore[assignment]
        if self._definitions:
            ForkingPickler.reducer_override = self._reduce_definition  # type: ignore[assignment]

    def __exit__(self, *exception: object) -> None:
        global _current
        _current = None
        spawn.get_preparation_data = _standard_preparation_data
        if self._definitions:
            del ForkingPickler.reducer_override

    def _preparation_data(self, name: str) -> dict[str, Any]:
        """Adds this object to what a new process unpickles first. It ignores the extra key."""
        return {**_standard_preparation_data(name), "add_package": self}

    def __reduce__(self) -> tuple[Any, ...]:
        state = list(sys.path), working_folder(), self._modules.bundle, self._dtype
        return _set_up_child, (*state, self._pickled_definitions())

    def _pickled_definitions(self) -> bytes:
        """Pickles the definitions together, so that they go on sharing their global variables."""
        with contextlib.suppress(Exception):
            return b"".join(pickling.dumps(self._definitions).buffers)
        # The task has put something like an open file in a global. That only matters if it is used.
        self._failures.clear()
        for key, item in self._definitions.items():
            try:
                pickling.dumps(item)
            except Exception as error:
                self._failures[key] = str(error)
        usable = {k: item for k, item in self._definitions.items() if k not in self._failures}
        return b"".join(pickling.dumps(usable).buffers)

    def _reduce_definition(self, item: Any) -> Any:
        """Pickles a function of the script by its key.

        A name is not enough: a decorated function shares it with its wrapper, and a task's function
        and arguments may each bring their own copy.
        """
        if hasattr(type(item), "cache_info"):  # It is a function under `functools.cache`.
            return reducers.reduce(item)
        if not isinstance(item, type | FunctionType) or item.__module__ != "__main__":
            return NotImplemented
        key = next((key for key, known in self._definitions.items() if known is item), None)
        if key in self._failures:
            raise CannotTravel(
                f"{item.__qualname__} cannot go to a process that this task starts, because a "
                f"variable that it uses cannot be pickled: {self._failures[key]}. "
                "Make open files, locks and connections inside that process."
            )
        if key is None or isinstance(item, type):
            return NotImplemented
        return _find_function, (key, item.__qualname__)


def _find_function(key: int, name: str) -> Any:
    """Finds a function by its key, or by its name in a pool that an earlier task has started."""
    known = _current._definitions.get(key) if _current else None
    if known and known.__qualname__ == name:
        return known
    return getattr(sys.modules["__main__"], name)


def _set_up_child(
    paths: list[str], folder: str, bundle: bytes, dtype: str, definitions: bytes
) -> None:
    """Runs in the new process, and takes the place of the script's top level."""
    sys.path[:] = paths
    if folder:
        os.chdir(folder)
    if dtype != "float32":
        import torch

        torch.set_default_dtype(getattr(torch, dtype))
    modules = Importer(memoryview(bundle))
    modules.enter()
    setup = ChildSetup(modules, dtype)
    setup._definitions = pickling.loads(bytearray(definitions))
    setup.__enter__()  # For the processes that this one starts in turn.
