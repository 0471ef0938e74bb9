"""A worker process. Its supervisor sends the settings on standard input, and then holds that open.

Standard output arrives as the file behind the `StatusPage`, which thus needs no name to clean up.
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
from add_package.broker.connection import RedisConnection
from add_package.broker.lanes import PYTHON, served
from add_package.broker.worker_queue import WorkerQueue
from add_package.errors import Error
from add_package.tasks import context
from add_package.worker.device_assignment import assign, configured_memory
from add_package.worker.status_page import StatusPage
from add_package.worker.stdio import open_output

_OLDEST_TORCH = "2.9"


def main() -> NoReturn:
    status_page = StatusPage(os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings = json.loads(sys.stdin.readline())
    logging.basicConfig(format="%(message)s")
    settings["leash"] = _free_standard_streams()
    system.be_first_to_lose_memory()
    try:
        _work(settings, status_page)
    except BaseException as error:
        if status_page.greeting() is None:
            status_page.greet(
                error=(str(error) if isinstance(error, Error) else repr(error))[:1000]
            )
        else:
            traceback.print_exception(error)
        os._exit(1)


def _free_standard_streams() -> int:
    """A task reads no input, and its lines go to the log. Returns the supervisor's pipe."""
    pipe = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    open_output()
    return pipe


def _work(settings: dict[str, Any], status_page: StatusPage) -> NoReturn:
    # Here, so that a missing or broken torch is reported to the supervisor.
    import torch

    from add_package.execution.tile_handler import TileHandler
    from add_package.storage.disk_cache import DiskCache
    from add_package.storage.host_cache import HostCache
    from add_package.tasks.task_handler import TaskHandler
    from add_package.training.replica.round_handler import RoundHandler
    from add_package.worker.devices import find_hardware, open_device
    from add_package.worker.job_loop import JobLoop
    from add_package.worker.probe_handler import ProbeHandler, check_convolution

    # Only now: on Windows, a pending read of standard input blocks the loading of libraries.
    threading.Thread(target=_end_with_supervisor, args=[settings], daemon=True).start()
    threading.Thread(target=_beat, args=[status_page], daemon=True).start()

    if torch.__version__ < _OLDEST_TORCH:
        raise Error(f"it has torch {torch.__version__}, and needs {_OLDEST_TORCH} or later.")
    hardware = find_hardware()
    assignments = assign(hardware, settings["workers"], settings["devices"])
    mine = assignments[settings["index"] % len(assignments)]  # The supervisor ends a surplus one.
    torch.set_num_threads(mine.threads)
    device = open_device(mine.device)
    check_convolution(device)

    sharers = sum(other.device == mine.device for other in assignments)
    memory = min(device.memory() // sharers, configured_memory())
    name, worker_id, folder = settings["name"], settings["id"], Path(settings["host_cache"])
    host_cache = HostCache(folder, has_several_workers=len(assignments) > 1)
    tasks, context.workers_device = TaskHandler(name), device.torch
    # The center has the data anyway, and so keeps it no longer than its workers run.
    is_at_center = settings["is_at_center"]
    disk_cache = DiskCache(
        folder if is_at_center else system.worker_home(), is_temporary=is_at_center
    )
    loading = folder / "loading" / f"{settings['index']}{'r' * settings['is_relief']}"
    shutil.rmtree(loading, ignore_errors=True)  # This worker's last process left that there.
    rounds = RoundHandler(worker_id, device.torch, disk_cache, tasks, loading, status_page.waiting)
    handlers = TileHandler(device, memory), tasks, rounds, ProbeHandler(device)

    lanes = served(PYTHON, mine.device, settings["is_relief"])
    address = Address.of_cluster(settings["url"])
    inward, outward = (
        WorkerQueue(RedisConnection(address, timeout=30), name, worker_id, lanes) for _ in range(2)
    )
    loop = JobLoop(inward, outward, handlers, device, host_cache, status_page)
    status_page.greet(
        pid=os.getpid(),
        device=mine.device,
        threads=mine.threads,
        memory=memory,
        count=len(assignments),
        torch=str(torch.__version__),
        built_for_cuda=torch.backends.cuda.is_built(),
        gpus=list(hardware.gpus),
    )
    gc.freeze()  # A collection then skips what the imports made, and takes no time.
    loop.run()


def _end_with_supervisor(settings: dict[str, Any]) -> None:
    while os.read(settings["leash"], 1):
        pass
    shutil.rmtree(settings["host_cache"], ignore_errors=True)
    system.kill_group(os.getpid())
    os._exit(0)


def _beat(status_page: StatusPage) -> None:
    while True:
        status_page.beat()
        time.sleep(1)


if __name__ == "__main__":
    main()
