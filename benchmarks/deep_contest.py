"""The center's part of deep_networks.py: it times one row's contestants, when told to."""

import contextlib
import sys
import time
from collections.abc import Callable
from functools import partial

import torch

import add_package as ap
from add_package.api.wrapper import Distributed
from add_package.bench.scaling import shares
from add_package.bench.timing import median_seconds
from add_package.bench.workloads import check, difference
from deep_workloads import UPSCALING, ImageWork, channels_last, work_named
from harness import answer_orders
from peers.limit import limit
from peers.overlapping_tiles import PAD, in_overlapping_tiles

PLAIN, CHANNELS_LAST, OURS, LIMIT = "plain", "channels-last", "add_package", "limit"
# These two are not exact. Their error is reported, and not checked.
OVERLAPPING, VAE_TILING = "Real-ESRGAN tiles", "enable_tiling"


def on_one_host(who: str, work: ImageWork) -> tuple[Callable[[], list[torch.Tensor]], dict]:
    """Returns the function to time, and the contestant's settings. All but plain are tuned."""
    model, side, settings = work.model(), work.shape[2], {}
    forward = model if who == PLAIN else channels_last(model)
    if who == OVERLAPPING:
        tile = side // 3
        forward = partial(in_overlapping_tiles, forward, scale=UPSCALING, tile=tile)
        settings["tiles"] = f"{tile} pixels, padded by {PAD}"
    elif who == VAE_TILING:
        model.enable_tiling(side // 2)  # Its default, 64 latents, would leave this image whole.
        settings["tiles"] = f"{side // 2} latents, overlapping by a quarter"
    return work.call(model, forward), settings


def forecast(fast: Distributed, work: ImageWork) -> dict:
    """Returns what `explain` says, and how long it takes to measure the cluster and to plan."""
    started = time.perf_counter()
    with torch.set_grad_enabled(work.is_training):
        explanation = ap.explain(fast, work.input())
    print(explanation, file=sys.stderr)
    return {
        "explain_seconds": time.perf_counter() - started,
        "predicted_seconds": explanation.seconds,
        "explanation": str(explanation),
    }


def last_run_of(fast: Distributed) -> dict:
    run = fast.last_run
    return {
        "bytes_through_master": run.bytes_sent + run.bytes_received,
        "bytes_between_workers": run.bytes_between_workers,
        "workers_used": len(run.jobs_by_worker),
        "remote_fraction": run.remote_fraction,
        **shares(run),
    }


def contest(
    name: str, is_small: bool, names: list[str], rounds: int, prefixes: list[list[str]]
) -> list[dict]:
    """Returns a row for each of `names`. `prefixes` lead to the hosts, for the limit."""
    work = work_named(name, is_small)
    rows, calls = {who: {"who": who} for who in names}, {}
    reference = work.call(work.model())()

    def inspect(who: str, result: list[torch.Tensor]) -> None:
        if who == LIMIT:
            return
        gap = difference(result, reference)
        rows[who]["difference"] = max(rows[who].get("difference", 0.0), gap)
        if who not in (OVERLAPPING, VAE_TILING):
            check(who, work, gap)

    with contextlib.ExitStack() as cleanup:
        for who in names:
            if who == OURS:
                fast = ap.distribute(work.model(), cleanup.enter_context(ap.connect()))
                calls[who], facts = work.call(fast), forecast(fast, work)
            elif who == LIMIT:
                hosts = limit("deep_workloads:share", prefixes, name=name, is_small=is_small)
                calls[who], facts = cleanup.enter_context(hosts), {}
            else:
                calls[who], facts = on_one_host(who, work)
            rows[who] |= facts
        # Plain PyTorch is warm from making the reference.
        cold = {who: call for who, call in calls.items() if who != PLAIN}
        for who, seconds in median_seconds(cold, 1, inspect, 0)[0].items():
            rows[who]["first_seconds"] = seconds
        for who, seconds in median_seconds(calls, rounds, inspect, 0)[0].items():
            rows[who]["seconds"] = seconds
    if OURS in rows:
        rows[OURS] |= last_run_of(fast)
    return list(rows.values())


if __name__ == "__main__":
    answer_orders(contest)
