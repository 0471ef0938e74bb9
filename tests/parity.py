"""Prints the parity table of docs/models.md, from the full-size models: python tests/parity.py

With names of models as arguments, it prints only their rows.
"""

import copy
import functools
import sys

import torch
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._pytree import tree_leaves

import add_package as ap
from model_zoo import ZOO
from support import EXACT, outcome, randn, randomize

CASES = [(training, split) for training in (False, True) for split in ("batch", "space")]


def compare(cluster, build, shape, training, split):
    """Asserts parity. Returns the largest error, as a share of the tolerance, and the report."""
    torch.manual_seed(0)
    model = build()
    is_keras = type(model).__module__.startswith("keras")
    twin = build() if is_keras else copy.deepcopy(model := randomize(model.double()))
    for module in (*model.train(training).modules(), *twin.train(training).modules()):
        if isinstance(module, _DropoutNd):
            module.eval()
        if type(module).__name__ == "NAFBlock":  # Its zeros would hide the whole block.
            module.beta.data.fill_(0.5), module.gamma.data.fill_(0.5)
    # Two tiles along every axis.
    sizes = shape[1:3] if is_keras else shape[2:]
    tile = tuple(-(-size // 2) for size in sizes) if split == "space" else shape[0] // 2
    fast, x = ap.distribute(twin, cluster, split=split, tile=tile), randn(*shape)
    mode = {"training": training} if is_keras else {}
    expected = outcome(model, functools.partial(model, **mode), [x])
    actual = outcome(twin, functools.partial(fast, **mode), [x])
    # Keras names its layers by number, and keeps its statistics among the parameters.
    actual, expected = (
        [x for x in tree_leaves([found, list(net.parameters())]) if x is not None]
        for found, net in ((actual, twin), (expected, model))
    )
    torch.testing.assert_close(actual, expected, **EXACT)
    assert fast.last_run.remote_fraction >= 0.95
    pairs = zip(actual, expected, strict=True)
    errors = [
        ((a - b).abs() / (EXACT["atol"] + EXACT["rtol"] * b.abs())).max().item() for a, b in pairs
    ]
    return max(errors), fast.last_run


def main():
    titles = [f"{'Train' if training else 'Eval'}, {split}" for training, split in CASES]
    print("| Model |", " | ".join(titles), "| Remote fraction | On the master |")
    print("|---" * 7 + "|")
    with ap.local(2, device="cpu") as cluster:
        for name in sys.argv[1:] or ZOO:
            narrow, full, shape = ZOO[name]
            errors, runs = zip(
                *(compare(cluster, full or narrow, shape, *c) for c in CASES), strict=True
            )
            on_master = ", ".join(sorted({f"`{op}`" for run in runs for op in run.on_master}))
            cells = [f"{error:.0e}" for error in errors]
            fraction = min(run.remote_fraction for run in runs)
            print(
                f"| {name} |",
                " | ".join(cells),
                f"| {fraction:.2f} | {on_master or 'nothing'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
