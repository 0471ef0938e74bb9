"""Trains one small CNN twice from the same start: with the plain loop, and by averaged copies."""

import contextlib
import logging
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from add_package.cli.demo.digits import draw_digits
from add_package.cluster.client import Cluster
from add_package.cluster.connect import connect, local
from add_package.errors import NotRunning
from add_package.training.coordinator.metrics import round_log
from add_package.training.coordinator.training_policy import AlwaysSpread, decided_by
from add_package.training.train_epoch import train_epoch
from add_package.worker.devices import first_device
from add_package.worker.devices.discovery import find_hardware

_EPOCHS, _TRAINING_PICTURES, _TEST_PICTURES, _BATCH = 6, 6400, 2000, 32

Loader = DataLoader[tuple[torch.Tensor, ...]]
Scheduler = torch.optim.lr_scheduler.LRScheduler
# Trains one epoch, and returns its mean loss.
Epoch = Callable[[nn.Module, Loader, torch.optim.Optimizer, Scheduler], float]


def compare_training() -> dict[str, Any]:
    """Trains both ways, tells each epoch on standard error, and returns the figures."""
    data, test = draw_digits(_TRAINING_PICTURES, seed=0), draw_digits(_TEST_PICTURES, seed=1)
    loader = DataLoader(data, _BATCH, shuffle=True)
    _say("Finding or starting workers...")
    with _cluster() as cluster:
        workers = cluster.workers()
        _say("To watch them, run `add-package dashboard` in another terminal.")
        _say(f"Plain PyTorch learns to read {len(data):,} noisy digits:")
        plain = _train(_plain_epoch, loader, *test.tensors)
        _say(f"The same with {len(workers)} worker{'s' * (len(workers) != 1)}:")
        with decided_by(AlwaysSpread()), _counting_batches() as batches:
            spread = _train(partial(_spread_epoch, cluster), loader, *test.tensors)
    return {
        **{f"plain_{name}": value for name, value in plain.items()},
        **spread,
        "speedup": plain["seconds"] / spread["seconds"],
        "batches": _EPOCHS * len(loader),
        "batches_by_worker": dict(sorted(batches.items())),
        "hosts": len({worker.host for worker in workers}),
    }


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _cluster() -> Cluster:
    """Returns the running cluster, or else a local one with the two workers that copies need."""
    try:
        return connect()
    except NotRunning:
        return local(max(len(find_hardware().gpus), AlwaysSpread.min_replicas))


def _network() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        return [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]

    features = [*block(1, 32), nn.MaxPool2d(2), *block(32, 64), nn.MaxPool2d(2), *block(64, 128)]
    return nn.Sequential(*features, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def _train(
    epoch: Epoch, loader: Loader, pictures: torch.Tensor, labels: torch.Tensor
) -> dict[str, float]:
    """Returns the seconds that the epochs took, and the accuracy on unseen `pictures`."""
    torch.manual_seed(0)
    device, seconds, accuracy = first_device(), 0.0, 0.0
    model = _network().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS * len(loader))
    for number in range(1, _EPOCHS + 1):
        started = time.perf_counter()
        loss = epoch(model.train(), loader, optimizer, scheduler)
        seconds += (took := time.perf_counter() - started)
        with torch.no_grad():
            answers = model.eval()(pictures.to(device)).argmax(1).cpu()
        accuracy = (answers == labels).float().mean().item()
        _say(f"  Epoch {number}: {took:4.1f} s, loss {loss:.3f}, accuracy {accuracy:.1%}")
    return {"seconds": seconds, "accuracy": accuracy}


def _plain_epoch(
    model: nn.Module, loader: Loader, optimizer: torch.optim.Optimizer, scheduler: Scheduler
) -> float:
    device, losses = next(model.parameters()).device, []
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()


def _spread_epoch(
    cluster: Cluster,
    model: nn.Module,
    loader: Loader,
    optimizer: torch.optim.Optimizer,
    scheduler: Scheduler,
) -> float:
    """Unlike `train_steps`, this sends no function, so hosts may have any version of Python."""
    return train_epoch(model, loader, F.cross_entropy, optimizer, cluster, scheduler=scheduler)


@contextlib.contextmanager
def _counting_batches() -> Iterator[Counter[str]]:
    """Counts each worker's batches, from the log's record of each round. It prints none."""
    batches, level = Counter[str](), round_log.level

    def count(record: logging.LogRecord) -> bool:
        worker, number, _ = record.args  # type: ignore[misc]
        batches[str(worker)] += int(str(number))
        return False

    round_log.setLevel(logging.DEBUG)
    round_log.addFilter(count)
    try:
        yield batches
    finally:
        round_log.removeFilter(count)
        round_log.setLevel(level)
