"""Round jobs: an order for one copy, answered with a report or with why there is none."""

import time
import traceback
from functools import partial
from typing import Any

import torch

from add_package.broker.worker_queue import Claim
from add_package.wire import objects
from add_package.wire.blob import Ref
from add_package.worker.cache import Cache
from add_package.worker.copies.orders import Order
from add_package.worker.copies.replica import Diverged, Replica
from add_package.worker.copies.stock import Stock
from add_package.worker.handling import Compute, Fetch, Finish
from add_package.worker.importer import Importer
from add_package.worker.tasks import TaskJobs


class RoundJobs:
    def __init__(self, worker_id: str, device: torch.device, stock: Stock, tasks: TaskJobs) -> None:
        """A round runs the user's code, so it gets the surroundings of a task."""
        self._id, self._device, self._stock, self._tasks = worker_id, device, stock, tasks
        self.replicas = Cache(0, outlives_masters=False)

    def prepare(self, claim: Claim, fetch: Fetch) -> Compute:
        if claim.body["worker"] != self._id:
            return partial(_trouble, "lost")
        started, ref = time.perf_counter(), Ref(*claim.body["order"])
        order: Order = objects.loads(fetch([ref])[ref])
        script = data = bytearray()
        if opening := order.opening:
            script = self._stock.assemble(opening.script, fetch)
            data = self._stock.assemble(opening.data.pieces if opening.data else [], fetch)
        modules = self._tasks.modules_of(claim, fetch)
        seconds = time.perf_counter() - started
        return partial(self._run, claim, modules, order, script, data, seconds)

    def _run(
        self,
        claim: Claim,
        modules: Importer,
        order: Order,
        script: bytearray,
        data: bytearray,
        fetch_seconds: float,
    ) -> Finish:
        started, key, serial = time.perf_counter(), (claim.body["copy"], None), claim.body["serial"]
        replica = self.replicas.pop(key) if serial else Replica(self._device, self._stock)
        if not replica or replica.serial != serial:
            return _trouble("lost")
        try:
            with self._tasks.surroundings.of_master(modules, "float32"):
                if order.opening:
                    replica.open(order.opening, script, data)
                payload = objects.dumps(replica.train(order), is_reply=True).snapshot()
        except Diverged:
            return _trouble("diverged")
        except (Exception, SystemExit) as error:
            traceback.print_exc()  # To `add-package logs`.
            text = f"{type(error).__name__}: {error}"[:1000].encode(errors="replace").decode()
            return _trouble("files" if isinstance(error, FileNotFoundError) else "error", text=text)
        replica.serial += 1
        self.replicas.put(key, claim.master, replica, 0)
        body = {"seconds": time.perf_counter() - started, "fetch_seconds": fetch_seconds}
        return lambda: (body, payload)


def _trouble(kind: str, **details: Any) -> Finish:
    return lambda: ({"trouble": kind, **details}, None)
