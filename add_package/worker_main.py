"""The entry point of a worker process.

Its supervisor sends the settings on standard input, and then holds that open for as long as it
lives. Standard output arrives as the file behind the `StatusPage`, which thus needs no name that
someone would have to clean up.
"""

import gc
import json
import logging
import os
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from add_package import system
from add_package.broker.address import Address
from add_package.broker.border_queue import BorderQueue
from add_package.broker.connection import RedisConnection
from add_package.broker.data_plane.client import DataClient
from add_package.broker.data_plane.stream import is_available
from add_package.broker.lanes import PYTHON, lanes_served
from add_package.broker.worker_queue import WorkerQueue
from add_package.errors import Error
from add_package.tasks import context
from add_package.worker.device_assignment import assign, configured_memory
from add_package.worker.gpu_advice import rejection_warning
from add_package.worker.status_page import StatusPage
from add_package.worker.stdio import reset_output

log = logging.getLogger("add_package.worker")

# This is the oldest release that the tests run on, as in pyproject.toml.
_OLDEST_TORCH = "2.9"


def main() -> NoReturn:
    """Runs the worker. An error at its start goes to the status page, a later one to the log."""
    status_page = StatusPage(os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings = json.loads(sys.stdin.readline())
    logging.basicConfig(format="%(message)s")
    supervisor_pipe = _redirect_standard_streams()
    system.raise_oom_score()
    system.keep_freed_memory()
    try:
        _run(settings, status_page, supervisor_pipe)
    except BaseException as error:
        if status_page.start_report():
            traceback.print_exception(error)
        else:
            cause = str(error) if isinstance(error, Error) else repr(error)
            status_page.report_start(error=cause[:1000])
        os._exit(1)


def _redirect_standard_streams() -> int:
    """Gives tasks an empty input, and sends their lines to the log. Returns the former input."""
    pipe = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    reset_output()
    return pipe


def _run(settings: dict[str, Any], status_page: StatusPage, supervisor_pipe: int) -> NoReturn:
    """Opens the device, makes a handler for each kind of job, and runs the job loop."""
    gc.disable()  # Collections would take a fifth of the start, and find next to nothing.
    # The imports are here so that a missing or broken torch is reported to the supervisor.
    import torch

    from add_package.data.folders.job_files import Mirrors
    from add_package.execution.exchange.band_handler import BandHandler
    from add_package.execution.tile_handler import TileHandler
    from add_package.prediction.predict_handler import PredictHandler
    from add_package.replication.resources import WorkerResources
    from add_package.storage.disk_cache import DiskCache, configured_limit
    from add_package.storage.folder_cache import FolderCache
    from add_package.storage.host_cache import HostCache
    from add_package.tasks.task_handler import TaskHandler
    from add_package.training.replica.round_handler import RoundHandler
    from add_package.worker.devices import find_hardware, open_device
    from add_package.worker.job_loop import JobLoop
    from add_package.worker.memory_share import MemoryShare
    from add_package.worker.probe_handler import ProbeHandler, check_convolution

    name, worker_id, folder = settings["name"], settings["id"], Path(settings["host_cache"])
    # This follows the imports: on Windows, a pending read of standard input blocks their loading.
    threading.Thread(target=_exit_at_eof, args=[supervisor_pipe, folder], daemon=True).start()
    threading.Thread(target=_beat, args=[status_page], daemon=True).start()

    if torch.__version__ < _OLDEST_TORCH:
        raise Error(f"it has torch {torch.__version__}, and needs {_OLDEST_TORCH} or later.")
    hardware = find_hardware()
    assignments = assign(hardware, settings["workers"], settings["devices"])
    # The supervisor may have guessed too many workers, and then ends the surplus ones.
    assignment = assignments[settings["index"] % len(assignments)]
    torch.set_num_threads(assignment.threads)
    device, rejection = open_device(assignment.device)
    device.is_shared = device.is_gpu and settings["is_at_center"]
    if rejection:
        log.warning("%s", rejection_warning(assignment.device, rejection))
    check_convolution(device)

    sharers = sum(other.device == assignment.device for other in assignments)
    limit = min(device.capacity() // sharers, configured_memory())
    memory = MemoryShare(device, limit, status_page.set_memory)
    status_page.set_memory(limit)
    memory.check()
    host_cache = HostCache(folder, has_several_workers=len(assignments) > 1)
    configured_limit()  # A wrong value stops the start, and not some later job.
    caches = Path(settings["cache_folder"])
    disk_cache = DiskCache(caches, is_temporary=settings["is_at_center"])
    tasks, context.workers_device = TaskHandler(name, Mirrors(FolderCache(caches))), device.torch
    loading = folder / "loading" / f"{settings['index']}{'r' * settings['is_relief']}"
    shutil.rmtree(loading, ignore_errors=True)  # This worker's last process left that there.
    host = WorkerResources(worker_id, device, disk_cache, tasks, loading, status_page.waiting)
    address, tiles = Address.of_cluster(settings["url"]), TileHandler(device, memory)
    borders = BorderQueue(address, worker_id)
    bands = BandHandler(worker_id, device, memory, tiles.programs, borders, loading)
    handlers = tiles, bands, tasks, RoundHandler(host), PredictHandler(host), ProbeHandler(device)

    lanes = lanes_served(PYTHON, str(device.torch), settings["is_relief"])
    # Through a tunnel, a worker reaches only Redis.
    has_data_plane = (settings["is_at_center"] or not address.is_loopback) and is_available()
    plane = DataClient(address, worker_id) if has_data_plane else None

    def new_queue() -> WorkerQueue:
        return WorkerQueue(RedisConnection(address, timeout=30), name, worker_id, lanes, plane)

    loop = JobLoop(new_queue, handlers, device, memory, host_cache, status_page)
    status_page.report_start(
        pid=os.getpid(),
        device=str(device.torch),
        rejected={assignment.device: rejection} if rejection else {},
        threads=assignment.threads,
        memory_limit=limit,
        has_data_plane=has_data_plane,
        count=len(assignments),
        torch=str(torch.__version__),
        built_for_cuda=torch.backends.cuda.is_built(),
        gpus=list(hardware.gpus),
    )
    # A claim or a commit needs the GIL a dozen times, and a task in pure Python keeps it this long.
    sys.setswitchinterval(0.001)
    gc.freeze()  # A collection then skips what the imports made, and takes no time.
    gc.enable()
    loop.run()


def _exit_at_eof(supervisor_pipe: int, host_cache: Path) -> None:
    """Waits until the supervisor is gone, and then cleans up and ends with all descendants."""
    while os.read(supervisor_pipe, 1):
        pass
    shutil.rmtree(host_cache, ignore_errors=True)
    system.kill_group(os.getpid())
    os._exit(0)


def _beat(status_page: StatusPage) -> None:
    """Beats once a second, which stops while a task holds the GIL."""
    while True:
        status_page.beat()
        time.sleep(1)


if __name__ == "__main__":
    main()
