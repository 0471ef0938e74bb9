"""The center's part of three_hosts.py: it times one row's contestants, when told to."""

import contextlib
import importlib.util
import os
import sys
import time
from functools import cache, partial

import torch

import add_package as ap
from add_package.api.wrapper import Distributed
from add_package.bench.scaling import shares
from add_package.bench.timing import median_seconds
from add_package.bench.workloads import PIXELS, check, difference, tuned
from emulated_hosts import ADDRESSES
from harness import answer_orders
from peers import torch_peers
from peers.limit import limit
from works import WORKS

# The samples that BatchNorm sees together.
GROUPS = {"add_package, norm=tile": 16, "DistributedDataParallel": 32}
NEEDS = {"Ray": "ray", "MONAI sliding window": "monai"}


@cache
def reference(name: str, group: int | None) -> list[torch.Tensor]:
    model = WORKS[name].model()
    forward = group and (lambda x: torch.cat([model(part) for part in x.split(group)]))
    return WORKS[name].call(model, forward)()


def contestant(who: str, name: str, cluster: ap.Cluster):
    work = WORKS[name]
    model = work.model()
    if who.startswith("add_package"):
        fast = ap.distribute(model, cluster, norm="tile" if who in GROUPS else "exact")
        return work.call(fast), fast
    if who == "DistributedDataParallel":
        return partial(torch_peers.data_parallel_step, name), None
    forward = model
    if who == "tuned":
        # A step is only channels-last. Cutting its batch would change what BatchNorm sees.
        in_tiles = tuned(model)
        forward = model if work.is_training else in_tiles
    elif who == "torch RPC per layer":
        forward = torch_peers.per_layer(name)
    elif who == "Ray":
        import ray

        from peers.ray_tiles import on_actors

        ray.init(f"{ADDRESSES[0]}:6400", logging_level="ERROR", _node_ip_address=ADDRESSES[0])
        forward = on_actors(name)
        work.call(model, forward)()  # Its actors start now, and not while we probe the hosts.
    elif who == "MONAI sliding window":
        from monai.inferers import sliding_window_inference as slide

        forward = partial(slide, roi_size=(PIXELS, PIXELS), sw_batch_size=1, predictor=model)
    return work.call(model, forward), None


def wait_for_weights(fast: Distributed) -> float:
    """Waits until no weights travel in the background any more, and returns how long that took."""
    started, queue = time.perf_counter(), fast._add_package._transport
    while queue._jobs.by_id:
        time.sleep(0.1)
    return time.perf_counter() - started


def contest(
    name: str,
    names: list[str],
    rounds: int,
    warm_ups: int,
    explains: bool,
    prefixes: list[list[str]],
) -> list[dict]:
    work = WORKS[name]
    rows = {who: {"who": who, "difference": 0.0, "calls": []} for who in names}
    with ap.connect() as cluster, contextlib.ExitStack() as cleanup:
        entered = {
            who: contestant(who, name, cluster)
            for who in names
            if who != "limit" and importlib.util.find_spec(NEEDS.get(who, "torch"))
        }
        if "limit" in names:
            entered["limit"] = (
                cleanup.enter_context(limit("works:share", prefixes, name=name)),
                None,
            )
        ours = {who: fast for who, (_, fast) in entered.items() if fast}
        for who, fast in ours.items() if explains else ():
            with torch.set_grad_enabled(work.is_training):
                explanation = ap.explain(fast, work.input())
            print(explanation, file=sys.stderr)
            rows[who]["predicted_seconds"] = explanation.seconds

        def inspect(who: str, result: list[torch.Tensor]) -> None:
            if who == "limit":
                return
            gap = difference(result, reference(name, GROUPS.get(who)))
            rows[who]["difference"] = max(rows[who]["difference"], gap)
            if who != "MONAI sliding window":  # It blends, and its error is reported.
                check(who, work, gap)

        def timed(who: str) -> list[torch.Tensor]:
            started, result = time.perf_counter(), entered[who][0]()
            rows[who]["calls"].append(time.perf_counter() - started)
            return result

        calls = {who: partial(timed, who) for who in entered}
        reference(name, None)  # That also warms up plain PyTorch.
        median_seconds({who: calls[who] for who in calls.keys() - {"plain"}}, warm_ups, inspect, 0)
        for who, fast in ours.items():
            rows[who]["weights_seconds"] = wait_for_weights(fast)
        seconds, _ = median_seconds(calls, rounds, inspect, 0)
    if "Ray" in entered:
        sys.modules["ray"].shutdown()
    for who, fast in ours.items():
        rows[who] |= {**shares(fast.last_run), "workers_used": len(fast.last_run.jobs_by_worker)}
        rows[who]["sent_per_input"] = fast.last_run.bytes_sent / work.input().nbytes
    return [
        row | ({"seconds": seconds[who]} if who in seconds else {"skipped": True})
        for who, row in rows.items()
    ]


if __name__ == "__main__":
    torch_peers.join(0)
    answer_orders(contest)
    os._exit(0)
