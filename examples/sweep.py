"""A hyper-parameter sweep with `map`: each trial gets a GPU, or a CPU where no worker has one."""

import argparse
import itertools
from functools import partial

import fashion_mnist
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
count, epochs = (1200, 1) if parser.parse_args().small else (60_000, 3)


def trial(data, rate, width):
    """Runs on a worker. Trains on five sixths of the data, and is scored on the rest."""
    torch.manual_seed(0)
    device = ap.device()
    images, labels = (tensor.to(device) for tensor in data)
    model = nn.Sequential(
        *(nn.Conv2d(1, width, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * width, 10)),
    ).to(device)
    optimizer, held_out = torch.optim.Adam(model.parameters(), rate), len(images) // 6
    for _ in range(epochs):
        for batch in (held_out + torch.randperm(len(images) - held_out)).split(32):
            optimizer.zero_grad()
            F.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in images[:held_out].split(500)])
    return (guesses == labels[:held_out]).float().mean().item(), str(device)


tensors = fashion_mnist.load(train=True, limit=count).tensors
rates, widths = zip(*itertools.product([3e-4, 3e-3, 3e-2], [8, 32]), strict=True)
try:
    cluster = ap.connect()
except ap.Error as error:
    print(f"{error}\nUsing this computer.")
    cluster = ap.local()

with cluster:
    data = cluster.put(tensors)  # It crosses to each host once, not once per trial.
    executor = cluster.options(gpu=any(worker.device != "cpu" for worker in cluster.workers()))
    results = list(executor.map(partial(trial, data), rates, widths))

print("accuracy    rate  width  device")
for (accuracy, device), rate, width in sorted(zip(results, rates, widths, strict=True))[::-1]:
    print(f"{accuracy:8.1%}{rate:8g}{width:7}  {device}")
