"""`share`, which lets a folder travel to the hosts that need its files."""

import os
import sys
from concurrent.futures import Executor
from pathlib import Path

from add_package import system
from add_package.data.folders import paths, shares
from add_package.errors import BadOption, BadType, MissingPath, kind_of
from add_package.tasks import context
from add_package.tasks.executor import TaskExecutor


def share(path: str | os.PathLike[str], cluster: Executor | None = None) -> Path:
    """Declares that a folder or a file may travel, and returns its absolute path at once.

    Paths at or under it, in a data set, a function or a task's arguments, then lead on each worker
    to that host's copy. Nothing is sent until some work needs it.

    Args:
        cluster: The only cluster that may get it. By default, any that this program uses.
    """
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str):
        raise BadType(f"share takes the path of a folder or a file, and got {kind_of(path)}.")
    if cluster is not None and not isinstance(cluster, TaskExecutor):
        raise BadType(f"cluster is {kind_of(cluster)}. Pass the result of ap.connect(), or None.")
    if not text:
        raise BadOption('share got an empty path. For the working folder, write ap.share(".").')
    root = os.path.abspath(Path(text).expanduser())  # noqa: PTH100
    if paths.current:  # A worker is importing one of the user's modules.
        return Path(paths.current.to_host(text if not text.startswith("~") else root))
    if context.workers_device:
        return Path(root)
    if not Path(root).exists():
        relative = f" The working folder is {system.working_folder()}." * (root != text)
        raise MissingPath(f"Cannot share {text!r}: there is no {root}.{relative} Check the path.")
    caller = sys._getframe(1)
    is_in_import = caller.f_code.co_name == "<module>" and caller.f_globals.get("__spec__")
    is_in_script = caller.f_globals.get("__name__") in ("__main__", "__mp_main__")
    master = cluster._registry.queue.id if cluster else None
    shares.declare(root, master, is_always_used=bool(is_in_import) and not is_in_script)
    return Path(root)
