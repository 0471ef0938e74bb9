"""How fast one worker of train_epoch loads samples, against a plain DataLoader.

    python benchmarks/loading.py

Both have `num_workers=2` and a model that costs next to nothing, and they take turns. The worker's
figure is that of the whole call, with its rounds through Redis. Its first epoch, which starts the
loader processes, is shown apart. The target is 90% of plain with Python-heavy transforms.
"""

import argparse
import logging
import random
import statistics
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import add_package as ap
from add_package.training.coordinator.metrics import round_log
from add_package.training.coordinator.training_policy import AlwaysSpread, decided_by


class Pictures(Dataset):
    """Each sample takes `steps` turns of a Python loop, which holds the GIL."""

    def __init__(self, count: int, side: int, steps: int) -> None:
        self.count, self.side, self.steps = count, side, steps

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        shade = sum(random.random() for _ in range(self.steps)) / self.steps
        return torch.full((3, self.side, self.side), shade), index % 2


class Glance(nn.Linear):
    def forward(self, pictures: torch.Tensor) -> torch.Tensor:
        return super().forward(pictures[:, :, 0, 0])


class OneWorker(AlwaysSpread):
    """Makes train_epoch use a single worker, however little that gains."""

    min_replicas = 1

    def can_keep_up(self, worker, workers, load, batch) -> bool:
        return worker.name == min(other.name for other in workers)


class BatchCounter(logging.Handler):
    """Counts the batches that workers have trained, from train_epoch's log of its rounds."""

    batches = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.batches += record.args[1]


def compare(name: str, data: Pictures, repeats: int, cluster: ap.Cluster) -> None:
    loader, model = DataLoader(data, 32, shuffle=True, num_workers=2), Glance(3, 2)
    loss_fn, optimizer = nn.CrossEntropyLoss(), torch.optim.SGD(model.parameters(), 0.01)

    def plain() -> None:
        for x, y in loader:
            optimizer.zero_grad()
            loss_fn(model(x), y).backward()
            optimizer.step()

    def ours() -> None:
        ap.train_epoch(model, loader, loss_fn, optimizer, cluster)

    def rate(epoch) -> float:
        started = time.perf_counter()
        epoch()
        return len(data) / (time.perf_counter() - started)

    first = rate(ours)
    round_log.addHandler(counter := BatchCounter())
    turns = [(rate(plain), rate(ours)) for _ in range(repeats)]
    plains, workers = map(statistics.median, zip(*turns, strict=True))
    print(
        f"{name}: plain {plains:,.0f} samples/s, a worker {workers:,.0f}, {workers / plains:.0%}. "
        f"The worker loaded {counter.batches / repeats / len(loader):.0%} of the batches. "
        f"Its first epoch: {first:,.0f} samples/s.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--samples", type=int, default=6_400, help="in one epoch")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    round_log.setLevel(logging.DEBUG)
    torch.set_num_threads(1)  # Idle threads would spin on the cores that the plain loader needs.
    with ap.local(2, device="cpu") as cluster, decided_by(OneWorker()):
        for name, side in (("Python-heavy, 32x32", 32), ("Python-heavy, 224x224", 224)):
            data = Pictures(options.samples, side, steps=30_000)
            compare(name, data, options.repeats, cluster)


if __name__ == "__main__":
    main()
