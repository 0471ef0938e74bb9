"""A worker process. Its supervisor sends the settings on standard input, and then holds that open.

Standard output arrives as the file behind the `Pulse`, which thus needs no name to clean up.
"""

import contextlib
import gc
import json
import logging
import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from add_package import system
from add_package.broker.address import Address
from add_package.broker.lanes import PYTHON, served
from add_package.broker.link import Link
from add_package.broker.worker_queue import WorkerQueue
from add_package.errors import Error
from add_package.worker import context
from add_package.worker.assignment import assign, configured_memory
from add_package.worker.handling import TASK
from add_package.worker.output import open_output
from add_package.worker.pulse import Pulse

_OLDEST_TORCH = "2.9"


def main() -> NoReturn:
    pulse = Pulse(os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings = json.loads(sys.stdin.readline())
    logging.basicConfig(format="%(message)s")
    settings["leash"] = _free_standard_streams()
    system.be_first_to_lose_memory()
    try:
        _work(settings, pulse)
    except BaseException as error:
        if pulse.greeting() is None:
            pulse.greet(error=(str(error) if isinstance(error, Error) else repr(error))[:1000])
            os._exit(1)
        _die(error)


def _free_standard_streams() -> int:
    """A task reads no input, and its lines go to the log. Returns the supervisor's pipe."""
    pipe = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())
    open_output()
    return pipe


def _work(settings: dict[str, Any], pulse: Pulse) -> NoReturn:
    # Here, so that a missing or broken torch is reported to the supervisor.
    import torch

    from add_package.wire.shelf import Shelf
    from add_package.worker.copies.orders import ROUND
    from add_package.worker.copies.rounds import RoundJobs
    from add_package.worker.copies.stock import Stock
    from add_package.worker.devices import find_hardware, open_device
    from add_package.worker.loop import JobLoop
    from add_package.worker.probe import check_convolution, prepare_probe
    from add_package.worker.tasks import TaskJobs
    from add_package.worker.tiles import TileJobs

    # Only now: on Windows, a pending read of standard input blocks the loading of libraries.
    threading.Thread(target=_end_with_supervisor, args=[settings], daemon=True).start()
    threading.Thread(target=_beat, args=[pulse], daemon=True).start()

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
    shelf = Shelf(Path(settings["shelf"]))
    from_shelf = partial(shelf.fetch, keep=len(assignments) > 1, mapped=False)
    tiles = TileJobs(device, memory, from_shelf)
    tasks, context.workers_device = TaskJobs(settings["name"], shelf), device.torch
    # The center has the data anyway, and so keeps it no longer than its workers run.
    is_at_center = settings["is_at_center"]
    stock = Stock(shelf.folder if is_at_center else system.worker_home(), is_temporary=is_at_center)
    loading = shelf.folder / "loading" / f"{settings['index']}{'r' * settings['is_relief']}"
    shutil.rmtree(loading, ignore_errors=True)  # What this worker's last life left there.
    rounds = RoundJobs(
        settings["id"], device.torch, stock, tasks, loading, partial(_waiting, pulse)
    )
    lanes = served(PYTHON, mine.device, settings["is_relief"])
    address = Address.of_cluster(settings["url"])
    loop = JobLoop(
        lambda: WorkerQueue(
            Link(address, timeout=30), settings["name"], settings["id"], lanes, shelf
        ),
        {
            TASK: tasks.prepare,
            ROUND: rounds.prepare,
            "tile": tiles.prepare_tile,
            "preload": tiles.prepare_preload,
            "collect": tiles.prepare_collect,
            "probe": partial(prepare_probe, device),
        },
        [*tiles.caches, *tasks.caches, rounds, shelf],
        pulse,
        # A failed assertion on a CUDA device poisons its process.
        check_health=device.finish,
    )
    pulse.greet(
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
    loop.run(on_failure=_die)


@contextlib.contextmanager
def _waiting(pulse: Pulse) -> Iterator[None]:
    """Shows the worker as idle while it waits for a loader process, which it watches itself. The
    supervisor would take a job that uses no CPU for one that hangs."""
    claim = pulse.claim("running")
    pulse.set_claim("running", None)
    try:
        yield
    finally:
        pulse.set_claim("running", claim)


def _end_with_supervisor(settings: dict[str, Any]) -> None:
    while os.read(settings["leash"], 1):
        pass
    shutil.rmtree(settings["shelf"], ignore_errors=True)
    system.kill_group(os.getpid())
    os._exit(0)


def _beat(pulse: Pulse) -> None:
    while True:
        pulse.beat()
        time.sleep(1)


def _die(error: BaseException) -> NoReturn:
    traceback.print_exception(error)
    os._exit(1)


if __name__ == "__main__":
    main()
