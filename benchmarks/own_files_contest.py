"""One contestant of own_files.py, or the making of its files. It prints its figures as JSON."""

import json
import os
import resource
import runpy
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.models import resnet18

import add_package as ap
from add_package.data.folders.server import FileServer

NORMALIZE = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def count_file_bytes() -> list[int]:
    """Returns a list that gets the size of each piece of a file that is sent."""
    sizes, read = [], FileServer._read

    def counted(*arguments):
        piece = read(*arguments)
        sizes.append(len(piece.data) if isinstance(piece.data, bytes) else 0)
        return piece

    FileServer._read = counted
    return sizes


def write_photographs(folder: str, count: int = 600) -> dict:
    """Writes different crops of scikit-image's photographs, of about 30 kB each."""
    from skimage import data

    sources, generator = [data.astronaut(), data.coffee(), data.chelsea()], np.random.default_rng(0)
    for number in range(count):
        source = sources[number % 3]
        top, left = (generator.integers(side - 280) for side in source.shape[:2])
        picture = Image.fromarray(source[top : top + 280, left : left + 280]).resize((420, 336))
        (path := Path(folder, str(number % 3), f"{number}.jpg")).parent.mkdir(
            parents=True, exist_ok=True
        )
        picture.save(path, quality=86)
    return {"bytes": sum(path.stat().st_size for path in Path(folder).rglob("*.jpg"))}


def photographs_in(folder: str | Path) -> ImageFolder:
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor(), NORMALIZE]
    return ImageFolder(folder, transforms.Compose(steps))


def predict(folder: str, who: str) -> dict:
    """The clock includes connecting, and ends with the last result."""
    torch.manual_seed(0)
    model, sent = resnet18().eval(), count_file_bytes()
    loader, reference = (
        DataLoader(photographs_in(folder), 32),
        Path(f"{folder}.pt"),
    )
    started = time.perf_counter()
    if who == "tuned":
        model.to(memory_format=torch.channels_last)
        with torch.no_grad():
            results = [model(x.contiguous(memory_format=torch.channels_last)) for x, _ in loader]
        torch.save(torch.cat(results), reference)
    else:
        ap.share(folder)
        results = list(ap.predict(model, loader))
    seconds, expected = time.perf_counter() - started, torch.load(reference)
    error = (torch.cat(results) - expected).abs().max() / expected.abs().max()
    return {"seconds": seconds, "files": sum(sent), "error": error.item()}


def write_clothes(folder: str) -> dict:
    sys.path.append(str(examples := Path(__file__).parents[1] / "examples"))
    runpy.run_path(str(examples / "photo_folder.py"))["make"](Path(folder), 1600, 1000)
    return {}


def fine_tune(folder: str, weights: str, who: str, seed: int, epochs: int) -> dict:
    """Returns seconds and accuracy after each epoch. The clock includes the validation."""
    import timm

    torch.manual_seed(seed)
    source = {"file": weights}
    model = timm.create_model("resnet18", True, pretrained_cfg_overlay=source, num_classes=10)
    resize = transforms.Compose([transforms.Resize(96), transforms.ToTensor(), NORMALIZE])
    augment = transforms.Compose([transforms.RandomHorizontalFlip(), resize])
    train = DataLoader(ImageFolder(Path(folder, "train"), augment), 32, shuffle=True)
    valid = DataLoader(ImageFolder(Path(folder, "valid"), resize), 32)
    if who == "tuned":
        model.to(memory_format=torch.channels_last)
        train_steps, predict = (
            (lambda *parts: list(map(*parts))),
            torch.no_grad()(lambda *p: list(map(*p))),
        )
    else:
        ap.share(folder)
        train_steps, predict = ap.train_steps, ap.predict
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)

    def step(batch):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        return loss.item()

    curve, started = [], time.perf_counter()
    for _ in range(epochs):
        model.train()
        train_steps(step, train)
        model.eval()
        right = sum(predict(lambda b: (model(b[0]).argmax(1) == b[1]).sum(), valid))
        curve.append((time.perf_counter() - started, right.item() / len(valid.dataset)))
    return {"curve": curve}


def write_many(folder: str) -> dict:
    for number in range(100_000):
        if not number % 1000:
            (part := Path(folder, str(number // 1000))).mkdir(parents=True)
        (part / f"{number}.bin").write_bytes(os.urandom(1000))
    return {}


def count_files(folder: str) -> dict:
    """Gives tasks that count the files, until every host has run one."""

    def count(root):
        time.sleep(1)
        return os.getpid(), sum(len(names) for _, _, names in os.walk(root))

    with ap.connect() as cluster:
        sent, started, counts = count_file_bytes(), time.perf_counter(), {}
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        root = ap.share(folder)
        first = cluster.submit(count, root)
        declared = time.perf_counter() - started
        while len(counts) < 3:
            counts |= dict([first.result(), *cluster.map(count, [root] * 2)])
            first = first if len(counts) == 3 else cluster.submit(count, root)
    assert set(counts.values()) == {100_000}
    return {
        "listed after": round(declared, 1),
        "counted after": round(time.perf_counter() - started, 1),
        "bytes of files": sum(sent),
        "MB more memory": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1000,
    }


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
