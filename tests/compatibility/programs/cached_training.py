"""Trains on the workers twice: with the data set and the frozen weights of files/data-1, and with
others. Each begins with its name, so that it can be recognized on its way through Redis."""

import hashlib
import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import add_package as ap


def named_bytes(name, size):
    """The rest is random, so that compression would leave the name as it is."""
    data = name.encode() + hashlib.shake_128(name.encode()).digest(size - len(name))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


class Model(nn.Linear):
    def __init__(self, name):
        super().__init__(8, 1)
        frozen = named_bytes(f"the-{name}-frozen-weights", 66_000)
        self.frozen, self.master = nn.Parameter(frozen, requires_grad=False), os.getpid()

    def forward(self, x):
        time.sleep(0.05 if os.getpid() == self.master else 0.005)  # Spreading must pay.
        return super().forward(x[:, :8].float() / 255)


def train(name, cluster):
    model = Model(name)
    rows = named_bytes(f"the-{name}-data-set", 128 * 2100).view(128, 2100)
    loader = DataLoader(TensorDataset(rows, torch.arange(128)))
    sums, frozen_sum = rows.sum(1).tolist(), model.frozen.sum().item()
    sign = Path(f"{name}.trained").absolute()

    def check_sample(model, arguments):
        if os.getpid() != model.master:
            assert arguments[0].sum().item() in sums
            assert model.frozen.sum().item() == frozen_sum
            sign.touch()

    model.register_forward_pre_hook(check_sample)
    optimizer = torch.optim.SGD([model.weight, model.bias], 0.001)
    # On a busy computer, the master may finish an epoch before a worker has begun.
    for _ in range(5):
        ap.train_epoch(model, loader, lambda y, _: y.square().mean(), optimizer, cluster)
        if sign.exists():
            return
    raise AssertionError(f"No worker trained on the {name} data.")


if __name__ == "__main__":
    # With more threads than a worker, the forecast allows for the time that the plain loop sleeps.
    torch.set_num_threads(os.cpu_count() + 1)
    with ap.connect() as cluster:
        train("cached", cluster)
        train("new", cluster)
