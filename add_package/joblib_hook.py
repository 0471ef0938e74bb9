"""Registers our backend with joblib, whichever of the two a program imports first.

joblib has no entry points, and importing it here would cost every program a third of a second.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def install() -> None:
    """Registers the backend now if joblib is imported, and otherwise as soon as it is."""
    if joblib := sys.modules.get("joblib"):
        _register(joblib)
    else:
        sys.meta_path.insert(0, _JoblibFinder())


def _register(joblib: ModuleType) -> None:
    def make(**options: Any) -> object:
        return importlib.import_module(f"{__package__}.api.joblib_backend").Backend(**options)

    if hasattr(joblib, "register_parallel_backend"):
        joblib.register_parallel_backend("add_package", make)


class _JoblibFinder:
    """An import hook that lets the usual finders find joblib, and registers after it has loaded."""

    _is_looking = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "joblib" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
