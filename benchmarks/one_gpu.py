"""One worker against plain PyTorch on the same GPU, which shows what our own machinery costs.

    python benchmarks/one_gpu.py [--only upscaler predict training]

Left to itself, such work stays on the master. Here the worker is made to do it. Both contestants
use the model on the GPU, with PyTorch's default settings, and take turns.
"""

import argparse
import copy
import math
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import add_package as ap
from add_package.bench.models import resnet18, upscaler
from add_package.bench.timing import median_seconds
from add_package.prediction import predict_policy
from add_package.training.coordinator import training_policy

# The features and the growth of the upscaler, and the side of its input.
UPSCALERS = [(32, 16, 288), (32, 16, 1024), (64, 32, 1024)]


class PredictsOnTheWorker(predict_policy.PredictPolicy):
    shortest_pass_seconds, master_computes, fewest_local_workers = 0, False, 1
    max_time_share = math.inf


class TrainsOnTheWorker(training_policy.AlwaysSpread):
    min_replicas = 1


class Photographs(Dataset):
    """Reads JPEGs, and crops and normalises them, as an ImageFolder for ImageNet would."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        picture = Image.open(self.files[index]).resize((320, 256)).crop((48, 16, 272, 240))
        return (torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255 - 0.45) / 0.225


def write_photographs(folder: Path, count: int) -> list[Path]:
    """Writes different crops of the demo's photograph, of about 30 kB each."""
    source = Image.open(Path(ap.__file__).parent / "cli" / "demo" / "astronaut.jpg")
    corners = np.random.default_rng(0).integers(min(source.size) - 280, size=(count, 2))
    for number, (left, top) in enumerate(corners):
        picture = source.crop((left, top, left + 280, top + 280)).resize((420, 336))
        picture.save(folder / f"{number}.jpg", quality=86)
    return sorted(folder.iterdir())


def contest(title: str, plain, ours, rounds: int) -> None:
    """Prints the median times, and how far the results differ, if there are any."""
    seconds, results = median_seconds({"plain": plain, "worker": ours}, rounds, warm_ups=2)
    row = f"{title:<50}{seconds['plain']:8.3f}{seconds['worker']:8.3f}"
    row += f"{seconds['worker'] / seconds['plain']:7.2f}x"
    if results["plain"] is not None:
        error = (results["worker"] - results["plain"]).abs().max() / results["plain"].abs().max()
        assert error < 1e-2, f"{title}: the results differ by {error}"  # cuDNN's default is TF32.
        row += f"{error:9.0e}"
    print(row, flush=True)


@torch.no_grad()
def upscaling(cluster: ap.Cluster, device: torch.device, rounds: int) -> None:
    for features, growth, side in UPSCALERS:
        model = upscaler(features=features, growth=growth).eval().to(device)
        x = torch.rand(1, 3, side, side)
        fast = ap.distribute(copy.deepcopy(model), cluster, split="space")
        contest(
            f"Upscaler, {features} features, {side}x{side}",
            lambda model=model, x=x: model(x.to(device)).cpu(),
            lambda fast=fast, x=x: fast(x.to(device)).cpu(),
            rounds,
        )
        assert fast.last_run.remote_fraction == 1


@torch.no_grad()
def predicting(cluster: ap.Cluster, device: torch.device, rounds: int) -> None:
    model = resnet18().eval().to(device)
    with tempfile.TemporaryDirectory() as folder, predict_policy.decided_by(PredictsOnTheWorker()):
        files = write_photographs(Path(folder), 500)
        for processes, repeats in ((0, 2), (4, 8)):
            data = Photographs(files * repeats)
            loader = DataLoader(data, 64, num_workers=processes, pin_memory=True)
            contest(
                f"predict, {len(data)} JPEGs, ResNet-18, num_workers={processes}",
                lambda loader=loader: torch.cat([model(x.to(device)).cpu() for x in loader]),
                lambda loader=loader: torch.cat(list(ap.predict(model, loader, cluster))),
                rounds,
            )
    assert cluster.workers()[0].jobs_done


def training(cluster: ap.Cluster, device: torch.device, rounds: int) -> None:
    """One replica trains as each of several would: with its pulls, deltas and reports."""

    def epoch_of(loop, loader: DataLoader):
        model = resnet18().to(device)
        optimizer, pids = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), set()

        def step(x):
            optimizer.zero_grad()
            loss = model(x.to(device)).square().mean()
            loss.backward()
            optimizer.step()
            return loss.item(), os.getpid()

        return lambda: pids.update(pid for _, pid in loop(step, loader)), pids

    with tempfile.TemporaryDirectory() as folder, training_policy.decided_by(TrainsOnTheWorker()):
        files = write_photographs(Path(folder), 500)
        for processes, repeats in ((0, 2), (4, 8)):
            data = Photographs(files * repeats)
            loader = DataLoader(data, 64, num_workers=processes, pin_memory=True)
            plain, _ = epoch_of(map, loader)
            ours, pids = epoch_of(partial(ap.train_steps, cluster=cluster), loader)
            title = f"Epoch, {len(data)} JPEGs, ResNet-18, num_workers={processes}"
            contest(title, plain, ours, rounds)
            assert cluster.workers()[0].pid in pids


def main() -> None:
    rows = {"upscaler": upscaling, "predict": predicting, "training": training}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--device", help="default: the first GPU")
    parser.add_argument("--only", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    device = torch.device(options.device or ap.device())
    if not options.device and device.type == "cpu":
        print("Skipped: torch sees no GPU.", file=sys.stderr)
        return
    torch.manual_seed(0)
    with ap.local(1, device=device) as cluster:
        title = f"torch {torch.__version__} on {device}; seconds"
        print(f"{title:<50}   plain  worker   ratio    error")
        for name in options.only:
            rows[name](cluster, device, options.rounds)


if __name__ == "__main__":
    main()
