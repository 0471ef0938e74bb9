"""Spread a PyTorch CNN's convolutions over several computers, and get the same numbers.

with add_package.local() as cluster:
    fast = add_package.distribute(model, cluster)
"""

import importlib
from typing import TYPE_CHECKING

from add_package import joblib_hook
from add_package.errors import Error, NoWorkers, WorkerLost

if TYPE_CHECKING:
    from add_package.cluster.client import Cluster
    from add_package.cluster.open import connect, local
    from add_package.master.explanation import explain
    from add_package.master.streaming import infer_into
    from add_package.master.verification import verify
    from add_package.master.wrapper import distribute
    from add_package.training.epoch import train_epoch
    from add_package.worker.context import device

__version__ = "0.1.0"
__all__ = [
    "Cluster",
    "Error",
    "NoWorkers",
    "WorkerLost",
    "connect",
    "device",
    "distribute",
    "explain",
    "infer_into",
    "local",
    "train_epoch",
    "verify",
]

# Imported on first use: supervisors and the reporting commands must start without torch.
_HOMES = {
    "Cluster": "cluster.client",
    "connect": "cluster.open",
    "local": "cluster.open",
    "device": "worker.context",
    "distribute": "master.wrapper",
    "explain": "master.explanation",
    "infer_into": "master.streaming",
    "verify": "master.verification",
    "train_epoch": "training.epoch",
}

joblib_hook.install()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
