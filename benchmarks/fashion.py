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
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset

import add_package as ap
from add_package.bench import models
from emulated_hosts import ADDRESSES

fashion_mnist = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fashion_mnist.py"))
BATCH = 128
RECIPES = {
    "cnn": (models.fashion_cnn, lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9)),
    "resnet": (models.narrow_resnet, lambda weights: torch.optim.Adam(weights, 0.003)),
    "decayed": (models.fashion_cnn, lambda weights: torch.optim.SGD(weights, 0.1, 0.9, 0, 5e-4)),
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


def plain_loop(step, loader) -> list:
    return [step(batch) for batch in loader]


def step_of(model, optimizer, scheduler=None):
    device = next(model.parameters()).device

    def step(batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0].to(device)), batch[1].to(device))
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        return loss.detach()

    return step


def curve(model, optimizer, loop, epochs: int, train, test) -> list[tuple[float, float]]:
    """Seconds and accuracy, after each epoch."""
    loader = DataLoader(train, BATCH, shuffle=True)
    steps = epochs * len(loader)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: rate((i + 0.5) / steps))
    step, points, seconds = step_of(model, optimizer, scheduler), [], 0.0
    for _ in range(epochs):
        started = time.perf_counter()
        loop(step, loader)[-1].item()  # Waits for a GPU.
        seconds += time.perf_counter() - started
        points.append((seconds, accuracy(model, test)))
    return points


def short_run(model, optimizer, who: str, length: float, train, test) -> list[tuple[float, float]]:
    """So many batches by `train_steps`, or so many seconds by the plain loop, at a fixed rate."""
    step, started = step_of(model, optimizer), time.perf_counter()
    if who == "short":
        sampler = RandomSampler(train, num_samples=int(length) * BATCH)
        ap.train_steps(step, DataLoader(train, BATCH, sampler=sampler))
    else:
        batches = iter(DataLoader(train, BATCH, shuffle=True))
        while time.perf_counter() - started < length:
            step(next(batches))
    return [(time.perf_counter() - started, accuracy(model, test))]


def keras_curve(who: str, seed: int, epochs: int, train, test) -> list[tuple[float, float]]:
    """The same model and recipe in Keras."""
    os.environ["KERAS_BACKEND"] = "torch"
    import keras
    from keras import layers

    keras.utils.set_random_seed(seed)
    model = keras.Sequential([keras.Input((28, 28, 1))])
    for filters in (16, 32):
        norm = layers.BatchNormalization(momentum=0.9)
        for layer in (
            layers.Conv2D(filters, 3, padding="same"),
            norm,
            layers.ReLU(),
            layers.MaxPool2D(),
        ):
            model.add(layer)
    for layer in (layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10)):
        model.add(layer)
    steps = epochs * math.ceil(len(train) / BATCH)
    rates = keras.optimizers.schedules.CosineDecay(0.0, 0.9 * steps, 0, "rate", 0.05, 0.1 * steps)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(rates, 0.9), loss, metrics=["accuracy"])
    (x, y), (test_x, test_y) = (
        (images.permute(0, 2, 3, 1).numpy(), labels.numpy())
        for images, labels in (train.tensors, test.tensors)
    )
    points, started = [], time.perf_counter()

    def note(epoch, logs):
        nonlocal started
        seconds = (points[-1][0] if points else 0) + time.perf_counter() - started
        points.append((seconds, (model.predict(test_x, 100, 0).argmax(1) == test_y).mean().item()))
        started = time.perf_counter()

    fit = partial(ap.keras_fit, model) if who == "keras_fit" else model.fit
    fit(x, y, BATCH, epochs, 0, [keras.callbacks.LambdaCallback(on_epoch_end=note)])
    return points


def merging(who: str, epochs: int) -> list[tuple[float, float]]:
    """The seconds of each short epoch of a large model, and this process's CPU time in it."""
    model = channels_last(models.resnet18())
    step = step_of(model, torch.optim.AdamW(model.parameters()))
    loader = DataLoader(TensorDataset(torch.randn(384, 3, 32, 32), torch.arange(384) % 10), 8)
    loop, points = ap.train_steps if who == "train_steps" else plain_loop, []
    for _ in range(epochs):
        started, cpu = time.perf_counter(), time.process_time()
        loop(step, loader)
        points.append((time.perf_counter() - started, time.process_time() - cpu))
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
    if recipe == "merging":
        print(json.dumps(merging(who, int(length))))
        return
    train, test = (fashion_mnist["load"](train=part) for part in (True, False))
    if recipe == "keras":
        print(json.dumps(keras_curve(who, seed, int(length), train, test)))
        return
    torch.manual_seed(seed)
    model = RECIPES[recipe][0]()
    if who == "tuned":
        channels_last(model)
    optimizer = RECIPES[recipe][1](model.parameters())
    if who in ("DistributedDataParallel", "PowerSGD"):
        points = data_parallel(model, optimizer, who, length, rank, train, test)
    elif who in ("short", "timed"):
        points = short_run(model, optimizer, who, length, train, test)
    else:
        loop = ap.train_steps if who == "train_steps" else plain_loop
        points = curve(model, optimizer, loop, int(length), train, test)
    print(json.dumps(points))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
