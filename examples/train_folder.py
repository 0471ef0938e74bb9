"""Trains a small CNN on a folder of pictures that only this computer has.

    python train_folder.py FOLDER       with a subfolder for each class: FOLDER/cat/, FOLDER/dog/

It keeps a tenth of the pictures aside to measure the accuracy, and saves the model as model.pt,
for classify.py. Pictures that are damaged are named and left out.
Three lines are not plain PyTorch: `ap.share`, `ap.train_steps` and `ap.predict`.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

import add_package as ap

SIDE, BATCH = 64, 32
ENDINGS = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}


def read_picture(path):
    with Image.open(path) as picture:
        picture.draft("RGB", (SIDE, SIDE))  # A large JPEG is then decoded far sooner.
        square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (SIDE, SIDE))
    return torch.from_numpy(np.array(square)).permute(2, 0, 1) / 255


class Pictures(Dataset):
    """`samples` lists the path and the class number of each picture."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return read_picture(path), label


def is_readable(path):
    try:
        read_picture(path)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        print(f"Left out {path}: {error}\n", end="")  # In one piece, as threads call this.
        return False
    return True


def find_pictures(folder):
    """Returns the pictures of each class, by its name. Hidden files and folders are left out."""
    classes = {}
    for subfolder in sorted(path for path in folder.glob("[!.]*") if path.is_dir()):
        paths = [
            path
            for path in sorted(subfolder.rglob("*"))
            if path.suffix.lower() in ENDINGS
            and not any(part.startswith(".") for part in path.relative_to(subfolder).parts)
        ]
        with ThreadPoolExecutor() as threads:
            paths = list(compress(paths, threads.map(is_readable, paths)))
        if paths:
            classes[subfolder.name] = paths
        else:
            print(f"Left out {subfolder}: it has no pictures.")
    return classes


def network(classes):
    layers = []
    for before, after in ((3, 32), (32, 64), (64, 128), (128, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, classes))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    options = parser.parse_args()
    if len(classes := find_pictures(options.folder)) < 2:
        parser.error(f"{options.folder} must have two or more subfolders with pictures in them.")

    ap.share(options.folder)  # The workers may now fetch these files.
    samples = [(path, label) for label, paths in enumerate(classes.values()) for path in paths]
    random.Random(0).shuffle(samples)
    aside = max(len(samples) // 10, 1)
    train = DataLoader(Pictures(samples[aside:]), BATCH, shuffle=True)
    valid = DataLoader(Pictures(samples[:aside]), BATCH)
    print(f"{len(samples):,} pictures of {len(classes)} classes: {', '.join(classes)}")
    print(f"{len(samples) - aside:,} are for training, and {aside:,} for measuring the accuracy.")

    torch.manual_seed(0)
    model = network(len(classes)).to(ap.device())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(train))

    def step(batch):  # The body of the usual loop. The batch is on the device already.
        x, y = batch
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    def count_right(batch):
        x, y = batch
        return (model(x).argmax(1) == y).sum().item()

    for epoch in range(1, options.epochs + 1):
        started = time.perf_counter()
        model.train()
        losses = ap.train_steps(step, train)  # In place of [step(batch) for batch in train].
        model.eval()
        right = sum(ap.predict(count_right, valid))
        print(
            f"Epoch {epoch}: {time.perf_counter() - started:.1f} s, "
            f"loss {sum(losses) / len(losses):.3f}, accuracy {right / aside:.1%}"
        )
        torch.save({"classes": list(classes), "weights": model.state_dict()}, "model.pt")
    print("The model is in model.pt.")


if __name__ == "__main__":
    main()
