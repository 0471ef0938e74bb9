"""Fine-tunes a pretrained ResNet-18 on a folder of pictures that only this computer has.

    python transfer_learning.py FOLDER      with FOLDER/train/<class>/ and FOLDER/valid/<class>/

Three lines are not plain PyTorch: `ap.share`, `ap.train_steps` and `ap.predict`.
It needs `pip install timm`, and so does each host (torchvision comes with it).
"""

import argparse
import time
from pathlib import Path

import photo_folder
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

import add_package as ap


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path, help="default: made from Fashion-MNIST")
    parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
    parser.add_argument("--from-scratch", action="store_true", help="download no weights")
    options = parser.parse_args()
    size, counts, epochs = (32, (320, 100), 2) if options.small else (128, (6000, 1000), 8)

    photos = ap.share(options.folder or photo_folder.make(Path("photos"), *counts))
    to_tensor = [
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    resize = transforms.Compose([transforms.Resize((size, size)), *to_tensor])
    augment = transforms.Compose([transforms.RandomHorizontalFlip(), resize])
    processes = 0 if options.small else 2
    train = DataLoader(
        ImageFolder(photos / "train", augment), 32, True, num_workers=processes, drop_last=True
    )
    valid = DataLoader(ImageFolder(photos / "valid", resize), 32)

    torch.manual_seed(0)
    classes = len(train.dataset.classes)
    model = timm.create_model("resnet18.a1_in1k", not options.from_scratch, num_classes=classes)
    model.to(ap.device())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))

    def step(batch):  # The body of the usual loop. The batch is on the device already.
        x, y = batch
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    for epoch in range(1, epochs + 1):
        started = time.perf_counter()
        model.train()
        losses = ap.train_steps(step, train)
        model.eval()
        right = sum(ap.predict(lambda b: (model(b[0]).argmax(1) == b[1]).sum(), valid))
        print(
            f"Epoch {epoch}: {time.perf_counter() - started:.1f} s, "
            f"loss {sum(losses) / len(losses):.3f}, accuracy {right / len(valid.dataset):.1%}"
        )
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":  # A DataLoader's processes need this on Windows and macOS.
    main()
