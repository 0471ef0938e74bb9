"""One contestant of averaging.py: it trains on Fashion-MNIST, and prints accuracy against time.

The clock runs from the first step, and stops only while accuracy is measured.
"""

import copy
import json
import math
import os
import runpy
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.utils.data import DataLoader, DistributedSampler

import add_package as ap
from add_package.bench import models
from emulated_hosts import ADDRESSES

fashion_mnist = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fashion_mnist.py"))
BATCH = 128
RECIPES = {
    "cnn": (models.fashion_cnn, lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9)),
    "resnet": (models.narrow_resnet, lambda weights: torch.optim.Adam(weights, 0.003)),
}


def rate(progress: float) -> float:
    """Warm-up for a tenth of the run, then linear decay."""
    return max(min(progress / 0.1, (1 - progress) / 0.9), 0)


def channels_last(model):
    for weight in (p for p in model.parameters() if p.dim() == 4):
        weight.data = torch.empty_like(weight, memory_format=torch.channels_last).copy_(weight.data)
    return model


@torch.no_grad()
def accuracy(model, data) -> float:
    images, labels = data.tensors
    device = next(model.parameters()).device
    model = channels_last(copy.deepcopy(model)).eval()  # Only so that the benchmark ends sooner.
    guesses = torch.cat([model(x.to(device)).argmax(1).cpu() for x in images.split(100)])
    return (guesses == labels).float().mean().item()


def plain_epoch(model, loader, loss_fn, optimizer, scheduler) -> None:
    device = next(model.parameters()).device
    for x, y in loader:
        optimizer.zero_grad()
        loss_fn(model(x.to(device)), y.to(device)).backward()
        optimizer.step()
        scheduler.step()


def curve(model, optimizer, epoch, epochs: int, train, test) -> list[tuple[float, float]]:
    """Seconds and accuracy, after each epoch."""
    loader = DataLoader(train, BATCH, shuffle=True)
    steps = epochs * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: rate((i + 0.5) / steps))
    points, seconds = [], 0.0
    for _ in range(epochs):
        started = time.perf_counter()
        epoch(model, loader, F.cross_entropy, optimizer, scheduler=scheduler)
        next(model.parameters()).sum().item()  # Waits for a GPU.
        seconds += time.perf_counter() - started
        points.append((seconds, accuracy(model, test)))
    return points


def data_parallel(model, optimizer, who: str, seconds: float, rank: int, train, test):
    """It gets a time instead of epochs, and its schedule fills that. Each host has a whole batch,
    which makes the most of each exchange, and the learning rate is doubled to suit."""
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", f"tcp://{ADDRESSES[0]}:29510", world_size=3, rank=rank)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    if who == "PowerSGD":
        state = power.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, power.powerSGD_hook)
    sampler, peak = DistributedSampler(train), 2 * optimizer.defaults["lr"]
    # It is timed from its third step: PowerSGD's first two send everything.
    step, steps, started = 0, math.inf, 0.0
    while step < steps:
        sampler.set_epoch(step)
        for x, y in DataLoader(train, BATCH, sampler=sampler):
            if step == 2:
                started = time.perf_counter()
            if step in (4, 16) or (step and step % 64 == 0):  # All ranks follow the center's clock.
                guess = [2 + int(seconds * (step - 2) / (time.perf_counter() - started))]
                dist.broadcast_object_list(guess)
                steps = guess[0]
            if step >= steps:
                break
            optimizer.param_groups[0]["lr"] = peak * rate(
                (step + 0.5) / (steps if step >= 4 else 500)
            )
            optimizer.zero_grad()
            F.cross_entropy(wrapped(x), y).backward()
            optimizer.step()
            step += 1
    points = [(time.perf_counter() - started, accuracy(model, test))]
    dist.destroy_process_group()
    return points


def main(who: str, recipe: str, seed: int, length: float, rank: int = 0) -> None:
    train, test = (fashion_mnist["load"](train=part) for part in (True, False))
    torch.manual_seed(seed)
    model = RECIPES[recipe][0]()
    if who == "channels-last":
        channels_last(model)
    optimizer = RECIPES[recipe][1](model.parameters())
    if who in ("DistributedDataParallel", "PowerSGD"):
        points = data_parallel(model, optimizer, who, length, rank, train, test)
    else:
        epoch = ap.train_epoch if who == "train_epoch" else plain_epoch
        points = curve(model, optimizer, epoch, int(length), train, test)
    print(json.dumps(points))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
