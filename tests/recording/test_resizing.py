"""A template that is built without a trial on fake tensors equals the one that is built with it."""

import os
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap
from add_package import torch_compat
from add_package.recording import resizing, templates
from add_package.tiling.capture import Call, NoRule, Operand, Signature
from support import EXACT, check, conv, randn

# The kinds of call for each op, and the sizes of each kind.
KINDS, SIZES = int(os.environ.get("EXAMPLES", 40)), 5


@pytest.fixture
def trials(monkeypatch):
    """Lists the trials on fake tensors from now on. Earlier ones are forgotten."""
    made, real = [], torch_compat.fake_tensors
    monkeypatch.setattr(torch_compat, "fake_tensors", lambda: made.append(1) or real())
    monkeypatch.setattr(resizing, "_results", {})
    monkeypatch.setattr(templates, "_cache", {})
    return made


class Draw:
    """Draws a call. `kind` decides its arguments and layouts, and `size` its tensors' sizes."""

    def __init__(self, kind, size):
        self.kind, self.size = random.Random(kind), random.Random(size)
        self.pick = self.kind.choice
        self.dtype, self.rank = self.pick([torch.float32, torch.float64]), self.pick([1, 2, 2, 3])

    def length(self):
        usual = self.pick([1, 0, 0, 0]) or self.size.choice([2, 3, 5, 8, 17, 40])
        return 1 if self.size.random() < 0.03 else usual

    def image(self):
        return [self.pick([1, 1, 2, 16]), *(self.length() for _ in range(self.rank + 1))]

    def tensor(self, shape, dtype=None, grad=False):
        """Returns an operand. Now and then, one of its sizes is wrong."""
        shape = [size + (self.size.random() < 0.01) for size in shape]
        x, layout = torch.empty(shape, device="meta"), self.kind.random()
        if layout < 0.4 and x.dim() in (4, 5):
            form = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
            x = torch.empty(shape, device="meta", memory_format=form)
        elif layout > 0.95 and x.dim() > 1:
            transposed = x.mT.contiguous().mT
            x = self.pick([transposed, torch.cat([x, x], -1)[..., ::2], x[:1].expand(shape)])
        form = tuple(shape), dtype or self.dtype, grad, x.stride(), torch.device("cpu")
        return Operand(0, *form)

    def conv(self):
        shape, groups, filters = self.image(), self.pick([1, 1, 1, 2]), self.length()
        kernel = [self.pick([1, 1, 2, 3, 5]) for _ in range(self.rank)]
        x = self.tensor([shape[0], shape[1] * groups, *shape[2:]])
        weight = self.tensor([filters * groups, shape[1], *kernel], grad=self.pick([True, False]))
        bias = self.tensor([filters * groups]) if self.pick([True, False]) else None
        options = self.pick([1, 1, 2]), self.pick([0, 1, 2, "same", "valid"]), self.pick([1, 2])
        return getattr(F, f"conv{self.rank}d"), (x, weight, bias, *options, groups), {}

    def batch_norm(self):
        x = self.tensor(shape := self.image())
        others = [self.tensor(shape[1:2]) for _ in range(self.pick([2, 4]))]
        return F.batch_norm, (x, *others), {"training": self.pick([True, False])}

    def pool(self):
        name = f"{self.pick(['max', 'avg'])}_pool{self.rank}d"
        geometry = self.pick([1, 2, 3]), self.pick([1, 2, 3]), self.pick([0, 0, 1])
        options = {"ceil_mode": self.pick([True, False])}
        options |= {"dilation": self.pick([1, 2])} if "max" in name else {}
        x = self.tensor(self.image()[self.pick([0, 0, 1]) :])
        return getattr(F, name), (x, *geometry), options

    def pointwise(self):
        x = self.tensor(shape := self.image())
        if self.pick([True, False, False]):
            function = self.pick([F.relu, F.silu, F.hardswish, F.leaky_relu])
            return function, (x,), {"inplace": self.pick([True, False])}
        other = [self.pick([size, size, 1]) for size in shape[self.pick([0, 0, 1, 9]) :]]
        y = self.tensor(other, self.pick([None, torch.float16, torch.int64]))
        function = self.pick([torch.add, torch.Tensor.mul_, torch.Tensor.__rsub__, torch.gt])
        return function, self.pick([(x, y), (y, x), (x, 2.5)]), {}

    def cat(self):
        shape, dim = self.image(), self.pick([0, 1, 1, -1])
        parts = []
        for _ in range(self.pick([1, 2, 2]) + self.size.choice([0, 0, 0, 1])):
            shape[dim] = self.length()
            parts.append(self.tensor(shape, self.pick([None, None, torch.float16])))
        return torch.cat, (parts, dim), {}

    def signature(self, op):
        function, args, kwargs = getattr(self, op)()
        operands = []

        def renumbered(value):
            if isinstance(value, Operand):
                operands.append(replace(value, index=len(operands)))
                return operands[-1]
            return type(value)(map(renumbered, value)) if type(value) in (list, tuple) else value

        return Signature(function, renumbered(args), kwargs, operands, True, None, None)


def outcome(build, signature):
    try:
        return build(signature)
    except NoRule as error:
        return type(error), str(error)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("op", ["conv", "batch_norm", "pool", "pointwise", "cat"])
def test_random_calls_get_the_templates_and_errors_that_trials_give(trials, op):
    untried = 0
    for kind in range(KINDS):
        for size in range(SIZES):
            signature, before = Draw(kind, f"{kind} {size}").signature(op), len(trials)
            actual = outcome(resizing.build_template, signature)
            if len(trials) == before:
                untried += 1
                assert actual == outcome(lambda s: Call(s).build(), signature), signature
    assert untried > KINDS / 2


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(conv(3, 4, stride=2), nn.MaxPool2d(3, 2, 1))
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True), conv(width, 2))
            for width in range(4, 24, 2)
        )

    def forward(self, x):
        features = [self.stem(x)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return F.avg_pool2d(torch.cat(features, 1), 2)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
def test_a_deep_network_has_few_trials_and_a_new_size_none(in_process, trials, training, form):
    model = Dense().double().train(training)
    check(model, in_process, randn(2, 3, 24, 20).contiguous(memory_format=form), split="space")
    assert 0 < len(trials) < 10
    trials.clear()
    model.zero_grad()
    check(model, in_process, randn(2, 3, 19, 33).contiguous(memory_format=form), split="space")
    assert trials == []


@pytest.mark.parametrize("shape", [(1, 3, 2, 9), (1, 4, 9, 9)])
def test_a_wrong_size_after_a_right_one_fails_as_it_does_plainly(in_process, trials, shape):
    model = conv(padding=0)
    fast, x = ap.distribute(model, in_process, split="space"), randn(1, 3, 9, 9)
    torch.testing.assert_close(fast(x), model(x), **EXACT)
    with pytest.raises(RuntimeError) as plain:
        model(randn(*shape))
    with pytest.raises(RuntimeError) as distributed:
        fast(randn(*shape))
    assert str(distributed.value) == str(plain.value)
