"""Puts together what a worker needs for its copy of a function and a data set."""

from add_package.replication import keras_pickling
from add_package.replication.data_payload import DataPayload
from add_package.replication.file_supply import FileSupply
from add_package.replication.function_payload import FunctionPayload
from add_package.replication.messages import CopySetup
from add_package.replication.missing_files import may_overlook_files
from add_package.replication.reachable import Reached


def file_supply(
    data: DataPayload, reached: list[Reached], earlier: FileSupply | None
) -> FileSupply | None:
    """Lists the shared folders that a data set and a function name, once both are pickled."""
    is_safe = not may_overlook_files(reached, counts_except=False)
    if data.paths and not is_safe:
        data.paths.use_all()
    if not (data.paths and data.paths.used):
        return None
    return FileSupply(data.paths, data, earlier, is_safe=is_safe)


def copy_setup(
    function: FunctionPayload,
    data: DataPayload,
    files: FileSupply | None,
    seed: int,
    may_use_channels_last: bool,
) -> CopySetup:
    """Returns the setup for one worker. `files` is None if that has the master's own."""
    return CopySetup(
        function=function.function,
        tensors=function.tensors,
        data=data.description,
        has_loader_processes=data.options.num_workers > 0,
        seed=seed,
        autocast=function.autocast,
        dtypes=function.dtypes,
        master_device=str(function.device),
        precision=function.precision,
        environment=keras_pickling.environment(),
        may_use_channels_last=may_use_channels_last,
        shared=files.shared if files else None,
        unshared=data.unshared,
    )
