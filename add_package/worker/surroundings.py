"""What is global in a process, set up for each task and put back after it."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator

import torch

from add_package.tiling import precision
from add_package.worker.modules import OwnModules


class Surroundings:
    def __init__(self) -> None:
        self._precision, self._threads = precision.read(), torch.get_num_threads()
        self._modules: OwnModules | None = None
        self._folder: str | None = None
        self._in_use = threading.Lock()

    @contextlib.contextmanager
    def of_master(self, modules: OwnModules) -> Iterator[None]:
        """Its own modules, its working folder on a host that has that, and torch's defaults."""
        with self._in_use:
            if modules is not self._modules:
                if self._modules:
                    self._modules.leave()
                modules.enter()
                self._modules, self._folder = modules, None
            if self._folder is None:
                self._enter(modules.folder)
            precision.apply(self._precision)
            try:
                yield
            finally:
                self._restore_torch()

    def sweep(self, live_digests: Callable[[str], set[bytes] | None]) -> None:
        """Windows could not delete a folder that an idle worker stays in."""
        if self._folder is not None and self._in_use.acquire(blocking=False):
            self._enter(os.sep)
            self._folder = None
            self._in_use.release()

    def _enter(self, folder: str) -> None:
        self._folder = folder
        for place in (os.sep, folder):
            with contextlib.suppress(OSError):
                os.chdir(place)

    def _restore_torch(self) -> None:
        """Tiles apply the switches of `precision` themselves."""
        torch.set_grad_enabled(True)
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if torch.overrides.has_torch_function_unary(None):
            torch.set_default_device(None)
        if torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(False)
        if torch.is_anomaly_enabled():
            torch.set_anomaly_enabled(False)
