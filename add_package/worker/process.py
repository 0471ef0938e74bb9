"""A worker process. Its supervisor sends the settings on standard input, and then holds that open.

Standard output arrives as the file behind the `Pulse`, which thus needs no name to clean up.
"""

import json
import logging
import os
import sys
import threading
import time
import traceback
from functools import partial
from typing import Any, NoReturn

from add_package.broker.address import Address
from add_package.broker.worker_queue import WorkerQueue
from add_package.errors import Error
from add_package.worker.assignment import assign
from add_package.worker.pulse import Pulse

_OLDEST_TORCH = "2.9"


def main() -> NoReturn:
    pulse = Pulse(os.dup(sys.stdout.fileno()))
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    settings = json.loads(sys.stdin.readline())
    logging.basicConfig(format="%(message)s")
    threading.excepthook = lambda failure: _die(failure.exc_value)
    try:
        _work(settings, pulse)
    except BaseException as error:
        if pulse.greeting() is None:
            pulse.greet(error=(str(error) if isinstance(error, Error) else repr(error))[:1000])
            os._exit(1)
        _die(error)


def _work(settings: dict[str, Any], pulse: Pulse) -> NoReturn:
    # Here, so that a missing or broken torch is reported to the supervisor.
    import torch

    from add_package.worker.devices import find_hardware, open_device
    from add_package.worker.loop import JobLoop
    from add_package.worker.probe import check_convolution, prepare_probe
    from add_package.worker.tiles import TileJobs

    # Only now: on Windows, a pending read of standard input blocks the loading of libraries.
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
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
    tiles = TileJobs(device, device.memory() // sharers)
    address = Address.of_cluster(settings["url"])
    loop = JobLoop(
        lambda: WorkerQueue(address, settings["name"], settings["id"]),
        {
            "tile": tiles.prepare_tile,
            "collect": tiles.prepare_collect,
            "probe": partial(prepare_probe, device),
        },
        tiles.caches,
        pulse,
        # A failed assertion on a CUDA device poisons its process.
        check_health=device.finish,
    )
    pulse.greet(
        pid=os.getpid(),
        device=mine.device,
        threads=mine.threads,
        count=len(assignments),
        torch=str(torch.__version__),
        built_for_cuda=torch.backends.cuda.is_built(),
        gpus=list(hardware.gpus),
    )
    loop.run()


def _end_with_supervisor() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


def _beat(pulse: Pulse) -> None:
    while True:
        pulse.beat()
        time.sleep(1)


def _die(error: BaseException | None) -> NoReturn:
    traceback.print_exception(error)
    os._exit(1)


if __name__ == "__main__":
    main()
