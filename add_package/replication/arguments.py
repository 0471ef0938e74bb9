"""The checks of arguments that the calls which replicate a function have in common."""

from typing import Any

from torch.utils.data import Dataset, IterableDataset

from add_package.errors import BadType, kind_of
from add_package.tasks.executor import TaskExecutor


def check_cluster(cluster: Any, call: str) -> None:
    if cluster is not None and not isinstance(cluster, TaskExecutor):
        raise BadType(
            f"cluster is {kind_of(cluster)}. {call} keeps a copy of the model on each worker, and "
            "so needs the result of ap.connect() or ap.local()."
        )


def check_iterable(loader: Any, usage: str) -> None:
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise BadType(
            f"loader is {kind_of(loader)}, which is a data set. Wrap it: "
            "DataLoader(dataset, batch_size=64)."
        )
    if not hasattr(loader, "__iter__") or isinstance(loader, type | str):
        raise BadType(f"loader is {kind_of(loader)}, not a DataLoader. The call is {usage}.")
