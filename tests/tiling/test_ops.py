"""One row per op: each is run between two convolutions, under every split."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import add_package as ap
from add_package.execution.passes import Passes
from add_package.tiling.execute import TileRun
from add_package.tiling.regions import Part, sizes
from op_cases import OPS, between_convolutions
from support import SPLITS, check, conv, randn, randomize


@pytest.mark.parametrize(("split", "tile"), [("batch", 2), ("space", 4), ("channel", 1)])
@pytest.mark.parametrize("name", OPS)
def test_op_is_exact_on_the_workers(in_process, name, split, tile):
    model = between_convolutions(OPS[name])
    model.zero_grad()
    assert check(model, in_process, randn(3, 3, 13, 10), split=split, tile=tile).on_master == {}


@pytest.mark.parametrize("name", OPS)
def test_op_gives_pytorchs_strides_and_float32_values(in_process, name):
    """Float32 takes other kernels, and channels-last weights, on the workers."""
    model = between_convolutions(OPS[name])[:2].float()
    model.zero_grad()
    close = {"rtol": 1e-3, "atol": 1e-3}
    for form in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(3, 3, 13, 10).contiguous(memory_format=form)
        check(model, in_process, x, split="space", tile=6, tolerance=close)
        model.zero_grad()
    with torch.no_grad():
        check(model, in_process, x, split="space", tile=6, tolerance=close)


OTHER_RANKS = {
    "1-D": (
        lambda: [
            nn.Conv1d(2, 3, 5, 2, 2),
            nn.BatchNorm1d(3),
            nn.MaxPool1d(2),
            nn.AvgPool1d(3, 1, 1),
        ],
        (3, 2, 41),
    ),
    "1-D up": (
        lambda: [
            nn.ConvTranspose1d(2, 3, 4, 2, 1),
            nn.Upsample(50, mode="linear"),
            nn.ReflectionPad1d(3),
        ],
        (3, 2, 19),
    ),
    "3-D": (
        lambda: [
            nn.Conv3d(2, 3, 3, 1, 1),
            nn.InstanceNorm3d(3),
            nn.AvgPool3d(3, 2, 1),
            nn.MaxPool3d(2),
        ],
        (2, 2, 9, 8, 11),
    ),
    "3-D up": (
        lambda: [nn.ConvTranspose3d(2, 2, 3, 2, 1, 1), nn.Upsample((5, 9, 4), mode="trilinear")],
        (2, 2, 4, 5, 6),
    ),
    "unbatched": (
        lambda: [nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.ConvTranspose2d(4, 2, 2, 2)],
        (2, 12, 11),
    ),
    "classifier": (
        lambda: [conv(2, 3), nn.Flatten(), nn.Linear(90, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)],
        (5, 2, 6, 5),
    ),
    "no convolution": (lambda: [nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)], (6, 5)),
    "only an activation": (lambda: [nn.ReLU()], (4, 2, 6, 6)),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", OTHER_RANKS)
def test_other_ranks_are_exact_on_the_workers(in_process, name, split):
    layers, shape = OTHER_RANKS[name]
    model = randomize(nn.Sequential(*layers()).double())
    tile = 4 if split == "space" else 1
    assert check(model, in_process, randn(*shape), split=split, tile=tile).on_master == {}


class OneDevice(TorchDispatchMode):
    """Fails an op that mixes devices, as a GPU would. Meta kernels often let that pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {
            x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()
        }
        assert len(devices) <= 1, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [*OPS, "dropout"])
def test_a_tile_leaves_no_tensor_on_the_wrong_device(in_process, monkeypatch, name):
    programs, forward = [], Passes.forward
    monkeypatch.setattr(
        Passes, "forward", lambda p, *a: programs.append(p.program) or forward(p, *a)
    )
    model = between_convolutions(OPS.get(name, nn.Dropout()))
    ap.distribute(model, in_process, split="space", tile=7)(randn(3, 3, 13, 10).requires_grad_())
    for program in programs:
        graph, layout = program.graph, program.layout(program.tiles[-1])

        def blank(value, graph=graph, layout=layout):
            shape, node = sizes(layout.held[value]), graph[value]
            return torch.empty(shape, dtype=node.dtype, device="meta", requires_grad=node.grad)

        held = [value for value in layout.held if value in program.weights]
        weights = {v: Part(blank(v), layout.held[v], graph[v].shape) for v in held}
        run = TileRun(program, program.tiles[-1], grad=True)
        given = {v: blank(v) for v in layout.held if v in (*program.inputs, *program.barriers)}
        with OneDevice():
            results = {}
            for stage in range(len(program.stages)):
                results |= run.forward(stage, given if stage == 0 else {}, weights)
            gradients = [
                run.backward(stage, results) for stage in program.schedule[len(program.stages) :]
            ]
        assert {x.device.type for x in tree_leaves((results, gradients))} == {"meta"}
