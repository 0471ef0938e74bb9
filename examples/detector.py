"""torchvision's Faster R-CNN learns to find a piece of clothing in a larger, noisy picture.

Its `forward` takes the targets, and its batches are lists. It needs `pip install torchvision`, and
so does each host. For photographs, build `fasterrcnn_resnet50_fpn` in its place.
"""

import argparse

import fashion_mnist
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import ops
from torchvision.models.detection import anchor_utils, faster_rcnn

import add_package as ap

SIDE = 64


class Scenes(Dataset):
    """Sample i has picture i at a place of its own, with its box and its class."""

    def __init__(self, train, count):
        self.pixels = fashion_mnist.pixels(train)[:count].clone()
        self.labels = fashion_mnist.load(train, count).tensors[1] + 1  # 0 is the background.

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        own = torch.Generator().manual_seed(index)
        x, y = torch.randint(SIDE - 28, (2,), generator=own).tolist()
        scene = torch.rand(SIDE, SIDE, generator=own) / 5
        scene[y : y + 28, x : x + 28] += self.pixels[index] / 320
        box = torch.tensor([[x, y, x + 28, y + 28]], dtype=torch.float32)
        return scene.expand(3, -1, -1), {"boxes": box, "labels": self.labels[index].view(1)}


def as_lists(samples):
    return tuple(map(list, zip(*samples, strict=True)))


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
count, width, epochs = (240, 12, 2) if parser.parse_args().small else (6000, 64, 6)

torch.manual_seed(0)
train = DataLoader(Scenes(True, count), 4, shuffle=True, collate_fn=as_lists)
valid = DataLoader(Scenes(False, count // 8), 4, collate_fn=as_lists)
backbone = nn.Sequential()
for before in (3, width, width):
    backbone.extend([nn.Conv2d(before, width, 5, 2, 2), nn.BatchNorm2d(width), nn.ReLU()])
backbone.out_channels = width
model = faster_rcnn.FasterRCNN(
    backbone,
    min_size=SIDE,
    max_size=SIDE,
    rpn_anchor_generator=anchor_utils.AnchorGenerator(((28,),), ((1.0,),)),
    rpn_post_nms_top_n_train=8,
    rpn_post_nms_top_n_test=8,
    box_roi_pool=ops.MultiScaleRoIAlign(["0"], 3, 1),
    box_head=faster_rcnn.TwoMLPHead(9 * width, 4 * width),
    box_predictor=faster_rcnn.FastRCNNPredictor(4 * width, 11),
    box_score_thresh=0.0,
).to(ap.device())
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)


def step(batch):
    images, targets = batch
    optimizer.zero_grad()
    loss = sum(model(images, targets).values())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5)
    optimizer.step()
    return loss.item()


def count_found(batch):
    """Counts the scenes whose most confident box covers the piece."""
    pairs = zip(model(batch[0]), batch[1], strict=True)
    return sum(int(ops.box_iou(out["boxes"][:1], true["boxes"]).sum() > 0.5) for out, true in pairs)


for epoch in range(1, epochs + 1):
    model.train()
    losses = ap.train_steps(step, train)
    model.eval()
    found = sum(ap.predict(count_found, valid)) / len(valid.dataset)
    print(f"Epoch {epoch}: loss {sum(losses) / len(losses):.3f}, found {found:.1%}")
