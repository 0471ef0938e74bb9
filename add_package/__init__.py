"""Spread a PyTorch CNN's convolutions over several computers, and get the same numbers.

with add_package.local() as cluster:
    fast = add_package.distribute(model, cluster)
"""

import importlib
from typing import TYPE_CHECKING

from add_package import joblib_hook
from add_package.errors import Error, NoWorkers, WorkerLost

if TYPE_CHECKING:
    from add_package.api.explain import explain
    from add_package.api.infer_into import infer_into
    from add_package.api.share import share
    from add_package.api.verify import verify
    from add_package.api.wrapper import distribute
    from add_package.cluster.client import Cluster
    from add_package.cluster.connect import connect, local
    from add_package.prediction.predict import predict
    from add_package.tasks.context import device
    from add_package.training.keras_fit import keras_fit
    from add_package.training.train_epoch import train_epoch
    from add_package.training.train_steps import train_steps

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
    "keras_fit",
    "local",
    "predict",
    "share",
    "train_epoch",
    "train_steps",
    "verify",
]

# These are imported on first use: supervisors and the reporting commands must start without torch.
_MODULE_OF = {
    "Cluster": "cluster.client",
    "connect": "cluster.connect",
    "local": "cluster.connect",
    "device": "tasks.context",
    "distribute": "api.wrapper",
    "explain": "api.explain",
    "infer_into": "api.infer_into",
    "verify": "api.verify",
    "train_epoch": "training.train_epoch",
    "train_steps": "training.train_steps",
    "keras_fit": "training.keras_fit",
    "predict": "prediction.predict",
    "share": "api.share",
}

joblib_hook.install()


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
