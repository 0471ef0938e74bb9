"""A plain training script for Fashion-MNIST, and the one line that spreads it.

python train_cnn.py plain
python train_cnn.py distribute     exact; gains where the link is quick for the arithmetic
python train_cnn.py train_epoch    not exact; gains on slow links too
"""

import argparse
import time

import fashion_mnist
import torch
from torch import nn
from torch.utils.data import DataLoader

import add_package as ap

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("way", nargs="?", choices=["plain", "distribute", "train_epoch"])
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
options = parser.parse_args()
way, (count, epochs) = options.way or "train_epoch", (3000, 2) if options.small else (60_000, 5)

torch.manual_seed(0)
device = ap.device()
loader = DataLoader(fashion_mnist.load(train=True, limit=count), batch_size=128, shuffle=True)
test_images, test_labels = fashion_mnist.load(train=False, limit=count // 6).tensors
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
).to(device)
loss_fn = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, epochs * len(loader))


def plain_epoch(model, loader, loss_fn, optimizer, scheduler):
    total = 0.0
    for x, y in loader:
        optimizer.zero_grad()
        loss = loss_fn(model(x.to(device)), y.to(device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += loss.item() * len(x)
    return total / len(loader.dataset)


run_epoch = plain_epoch
if way == "distribute":
    model = ap.distribute(model)  # This line,
if way == "train_epoch":
    run_epoch = ap.train_epoch  # or this one.

for epoch in range(1, epochs + 1):
    started = time.perf_counter()
    model.train()
    loss = run_epoch(model, loader, loss_fn, optimizer, scheduler=scheduler)
    seconds = time.perf_counter() - started
    if way == "distribute" and epoch == epochs:
        print(model.last_run)
    model.eval()
    with torch.no_grad():
        guesses = torch.cat([model(x.to(device)).argmax(1).cpu() for x in test_images.split(500)])
    accuracy = (guesses == test_labels).float().mean()
    print(f"Epoch {epoch}: {seconds:.1f} s, loss {loss:.3f}, test accuracy {accuracy:.1%}")
