"""What the parts of one distributed call share."""

from dataclasses import dataclass

from add_package.broker.master_queue import MasterQueue
from add_package.cluster.client import Cluster
from add_package.master.options import Options
from add_package.master.report import LastRun
from add_package.master.weights import Weights
from add_package.tiling.sizing import Crew


@dataclass(frozen=True)
class Context:
    cluster: Cluster
    options: Options
    weights: Weights
    report: LastRun

    @property
    def queue(self) -> MasterQueue:
        return self.cluster._queue

    def crew(self) -> Crew:
        workers = self.queue.workers
        all_gpus = bool(workers) and all(w.device not in ("cpu", "") for w in workers)
        return Crew(max(len(workers), 1), all_gpus)
