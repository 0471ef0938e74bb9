"""Loads the wrappers in a folder, and checks that each has its weights and its options.

python saved_wrappers.py FOLDER
"""

import pickle
import sys
from pathlib import Path

import torch
from torch import nn

# By the name of the file: the arguments of `distribute`, and the fewest jobs that they lead to.
SAVED = {
    "default.pt": ({}, 0),
    "none.pt": ({"split": "none"}, 0),
    "batch.pt": ({"split": "batch", "tile": 1}, 6),
    "space.pt": ({"split": "space", "tile": (4, 8)}, 6),
    "norm.pt": ({"norm": "tile", "split": "batch", "tile": 2}, 3),
    "float16.pt": ({"split": "batch", "wire": torch.float16}, 1),
    "channel.pickle": ({"split": "channel", "tile": 1}, 6),
    "bfloat16.pickle": ({"split": "space", "wire": torch.bfloat16}, 1),
}


def plain_model():
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)
    model = nn.Sequential(*layers).double()
    for weight in model.parameters():
        weight.data = torch.arange(weight.numel()).double().cos().view_as(weight)
    return model


def check(path, options, jobs):
    if path.suffix == ".pt":
        fast = torch.load(path, weights_only=False)
    else:
        fast = pickle.loads(path.read_bytes())
    model, x = plain_model(), torch.randn(6, 3, 12, 16, dtype=torch.float64)
    torch.testing.assert_close(fast.state_dict(), model.state_dict())
    groups = x.split(options["tile"]) if "norm" in options else [x]
    difference = (fast(x) - torch.cat([model(group) for group in groups])).abs().max()
    assert 1e-6 < difference < 0.5 if "wire" in options else difference < 1e-9, path.name
    assert fast.last_run.jobs >= jobs, path.name
    assert fast.last_run.jobs == 0 or options.get("split") != "none"


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (options, jobs) in SAVED.items():
        check(Path(sys.argv[1], name), options, jobs)
