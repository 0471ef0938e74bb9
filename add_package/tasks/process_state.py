"""Sets up a worker's global state for the user's code, and restores it afterwards."""

import contextlib
import multiprocessing
import os
import random
import threading
import warnings
from collections.abc import Iterator

import numpy
import torch

from add_package.data.folders.job_files import JobFiles
from add_package.system import working_folder
from add_package.tasks.importer import Importer
from add_package.tiling import precision
from add_package.worker.stdio import reset_output


class ProcessState:
    """Remembers how the worker started, and which master's state it has at present."""

    def __init__(self) -> None:
        self._precision, self._threads = precision.read(), torch.get_num_threads()
        self._modules: Importer | None = None
        self._environment, self._filters = dict(os.environ), list(warnings.filters)
        self._numpy_errors = numpy.geterr()
        self._folder: str | None = None
        self._in_use = threading.Lock()

    @contextlib.contextmanager
    def of_master(self, modules: Importer, dtype: str, files: JobFiles | None) -> Iterator[None]:
        """Applies a master's modules and default dtype, and its working folder if that is here.

        A job with shared `files` runs in the image of that folder among their mirrors.
        """
        with self._in_use:
            if modules is not self._modules:
                self._switch_master(modules)
            if self._folder is None or self._folder != working_folder():
                self._change_folder(modules.folder)
            precision.apply((dtype, *self._precision[1:]))
            try:
                with files.in_use() if files else contextlib.nullcontext():
                    yield
            finally:
                self._restore_torch()
                reset_output()

    def leave_folder(self) -> None:
        """Leaves the master's folder unless a task runs. Windows cannot delete a folder in use."""
        if self._folder is not None and self._in_use.acquire(blocking=False):
            self._change_folder(os.sep)
            self._folder = None
            self._in_use.release()

    def _switch_master(self, modules: Importer) -> None:
        """Undoes what the last master's tasks have set. Above all, none may inherit its seeds."""
        if self._modules:
            self._modules.leave()
            os.environ.clear()
            os.environ.update(self._environment)
            warnings.resetwarnings()
            warnings.filters[:] = self._filters  # type: ignore[index]
            numpy.seterr(**self._numpy_errors)
            multiprocessing.set_start_method(None, force=True)
            random.seed()
            numpy.random.seed()
            torch.seed()
        modules.enter()
        self._modules, self._folder = modules, None

    def _change_folder(self, folder: str) -> None:
        """Changes to `folder`, or to the root on a host that lacks it."""
        for path in (os.sep, folder):
            with contextlib.suppress(OSError):
                os.chdir(path)
        self._folder = working_folder()

    def _restore_torch(self) -> None:
        """Resets torch's switches, except those of `precision`, which each tile sets itself."""
        torch.set_grad_enabled(True)
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if torch.overrides.has_torch_function_unary(None):
            torch.set_default_device(None)
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
        if torch.is_anomaly_enabled():
            torch.set_anomaly_enabled(False)
