"""One convolutional layer, split by batch, by space and by channel, with times."""

import argparse
import statistics
import time

import fashion_mnist
import torch
from torch import nn

import add_package as ap

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--small", action="store_true", help="a few images, to see that it works")
count, channels = (8, 16) if parser.parse_args().small else (128, 256)

torch.manual_seed(0)
torch.set_grad_enabled(False)
images, _ = fashion_mnist.load(train=False, limit=count).tensors
# The layer is a network's second. A first one, with one input channel, has too little arithmetic.
x = nn.Conv2d(1, channels, 3, padding=1)(images).relu()
layer = nn.Conv2d(channels, channels, 5, padding=2)


def timed(module):
    """Its result, and the median seconds of three calls. The call before them sends the weights."""
    result, seconds = module(x), []
    for _ in range(3):
        start = time.perf_counter()
        module(x)
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds)


expected, plain_seconds = timed(layer)
print(f"{layer} on {tuple(x.shape)}\n")
print("split     seconds  speed-up  tiles  MB sent  largest difference")
print(f"{'none':8}{plain_seconds:9.3f}{1:9.2f}x")
for split, tile in (("batch", None), ("space", 14), ("channel", None)):
    fast = ap.distribute(layer, split=split, tile=tile)
    result, seconds = timed(fast)
    run, difference = fast.last_run, (result - expected).abs().max()
    print(
        f"{split:8}{seconds:9.3f}{plain_seconds / seconds:9.2f}x"
        f"{run.jobs:7}{run.bytes_sent / 1e6:9.1f}{difference:20.1e}"
    )
