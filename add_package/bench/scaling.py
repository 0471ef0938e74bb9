"""Measures one workload's speed-up on a cluster, by split and by the number of workers."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from add_package.api.wrapper import distribute
from add_package.bench.timing import median_seconds
from add_package.bench.workloads import Workload, check, difference
from add_package.cluster.client import Cluster
from add_package.planning.profiler import profiler_of
from add_package.reporting.last_run import LastRun
from add_package.tasks.context import device


def measure_rows(
    work: Workload, cluster: Cluster, splits: Sequence[str], rounds: int
) -> Iterator[dict[str, Any]]:
    """Yields a row for the first split on fewer workers, and then for each split on all."""
    workers = sorted(cluster.workers(), key=lambda worker: not worker.is_at_center)
    # Beyond four workers only powers of two are timed, or a large cluster would take too long.
    fewer = [count for count in range(1, len(workers)) if count <= 4 or count.bit_count() == 1]
    here, profiler = device(), profiler_of(cluster._queue)
    model = work.model().to(here)
    plain = work.call(model, lambda x: model(x.to(here)))
    expected = [tensor.clone() for tensor in plain()]
    on_gpu = here.type != "cpu" or any(worker.device != "cpu" for worker in workers)

    def measure(split: str, count: int) -> dict[str, Any]:
        fast = distribute(work.model().to(here), cluster, split=split)
        calls = {"ours": work.call(fast, lambda x: fast(x.to(here))), "plain": plain}
        differences = []

        def inspect(name: str, result: list[torch.Tensor]) -> None:
            differences.append(difference(result, expected))
            check(name, work, differences[-1], on_gpu=on_gpu)

        with profiler.restricted_to({worker.id for worker in workers[:count]}):
            calls["ours"]()  # This warms it up, as computing `expected` did for the plain call.
            seconds, _ = median_seconds(calls, rounds, inspect, warm_ups=0)
        return {
            "work": work.title,
            "split": split,
            "workers": count,
            "workers_used": len(fast.last_run.jobs_by_worker),
            "seconds": seconds["ours"],
            "plain_seconds": seconds["plain"],
            "speedup": seconds["plain"] / seconds["ours"],
            **shares(fast.last_run),
            "difference": max(differences),
        }

    yield from (measure(splits[0], count) for count in fewer)
    yield from (measure(split, len(workers)) for split in splits)


def shares(run: LastRun) -> dict[str, float]:
    """Returns the shares of the used workers' time that went to computing, transfer and waiting.

    Transfer counts only as far as computing cannot have hidden it.
    """
    whole = run.seconds * len(run.jobs_by_worker)
    compute = min(run._computed / whole, 1) if whole else 1
    transfer = min(run._transferred / whole, 1 - compute) if whole else 0
    return {"compute": compute, "transfer": transfer, "waiting": 1 - compute - transfer}
