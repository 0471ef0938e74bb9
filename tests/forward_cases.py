"""Awkward things that a model's `forward` may do, for the recorder's tests."""

import threading
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import Net, conv


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * x.sigmoid()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]  # Not the derivative: it must be this that runs.


class Normalized(torch.autograd.Function):
    """As NAFNet's LayerNorm: it saves what it has computed on the way."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.centred = x - x.mean(1, keepdim=True)
        ctx.save_for_backward(scale := ctx.centred.square().mean(1, keepdim=True).rsqrt())
        return ctx.centred * scale * weight.view(-1, 1, 1) * (1 + ctx.needs_input_grad[1])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x, factor=2):
        return x.mul_(factor)

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, ctx.factor = inputs
        ctx.mark_dirty(x)


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, *args):
        return function(*args)


reverse = Reverse.apply

has_torchscript = hasattr(torch.jit, "script")


def scripted(x):
    return x * torch.tanh(x)


if has_torchscript:
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(scripted)


def no_grad_block(self, x):
    y = self.a(x)
    with torch.no_grad():
        scale = self.b(y).abs()
        peak = y.max().item()
    return self.b(y * scale / peak)


def in_place_under_no_grad(self, x):
    y = self.a(x) * 1
    with torch.no_grad():
        y.clamp_(-0.1, 0.1)
    return self.b(y)


def in_place_on_view(self, x):
    y = self.a(x)
    y[:, 1:2].mul_(3)
    return self.b(y)


def in_place_on_base(self, x):
    y = self.a(x)
    flat = y.flatten(1)
    y.relu_()
    return flat * 2, self.b(y)


def assignment(self, x):
    y = self.a(x)
    y[:, 0, 2:4] = self.b(y.clone())[:, 1, :2]
    return self.b(y)


def operand_changed_later(self, x):
    offset, shift = x * 2, torch.ones(3, 1, 1, dtype=x.dtype)
    y = self.a(x) + offset + shift
    offset.mul_(5)
    shift.numpy()[:] = 7
    return self.b(y + offset + shift)


def weight_changed_later(self, x):
    with torch.no_grad():
        y = self.a(x)
        self.a.weight.data.mul_(2)
        return self.a(y)


def branches_on_value(self, x):
    y = self.a(x)
    return self.b(y) if y.sum() > 0 else -self.b(y) * float(y.detach().std())


def in_another_thread(self, x):
    y, results = self.a(x), []
    thread = threading.Thread(target=lambda: results.append(y.sin()))
    thread.start()
    thread.join()
    return self.b(results[0])


def frozen_for_a_while(self, x):
    y = self.b(self.a(x))
    self.b.weight.requires_grad = False
    self.b.bias.requires_grad_(False)
    z = self.b(y) * y.mean().item()
    self.b.requires_grad_(True)
    return y + z


def checkpointed_and_returned(self, x):
    y = self.a(x)
    return self.a(checkpoint(self.b, y, use_reentrant=False)), y


def statistics_read_at_once(self, x):
    y = self.norm(self.a(x))
    return self.norm(self.b(y) + self.norm.running_mean.clone().view(3, 1, 1))


def statistics_read_through_numpy(self, x):
    alias = self.norm.running_mean.numpy()
    return self.b(self.norm(self.a(x))) * float(alias.sum())


def stores_its_mean(self, x):
    """As Keras's BatchNormalization does."""
    y = self.a(x)
    mean = self.norm.running_mean * 0.9 + y.mean((0, 2, 3)) * 0.1
    with torch.no_grad():
        self.norm.running_mean.copy_(mean)
        mean.add_(1)
    return self.b(y)


def stored_mean_read_at_once(self, x):
    view = self.norm.running_mean[1:]
    return stores_its_mean(self, stores_its_mean(self, x)) * view.sum()


def stored_mean_read_through_numpy(self, x):
    alias = self.norm.running_mean.numpy()
    return stores_its_mean(self, x) * float(alias.sum())


def copied_into_an_array(self, x):
    y, array = self.a(x), np.zeros(3)
    with torch.no_grad():
        torch.from_numpy(array).copy_(y.mean((0, 2, 3)))
    return self.b(y) * float(array.sum())


def computed_statistics(self, x):
    y = self.a(x)
    mean, var = y.detach().mean((0, 2, 3)), y.detach().var((0, 2, 3))
    return self.b(F.batch_norm(y, mean, var, training=True)), mean, var


def sizes_in_tensors(self, x):
    y, hw = self.a(x), torch.tensor([6, 10])
    y = self.b(F.interpolate(y, size=(hw[0], hw[1])))
    y = (y * 2).view(4, 3, hw[1], hw[0]).tanh().split([hw[0], hw[1] - hw[0]], 2)[0]
    y = F.adaptive_avg_pool2d(self.b(y).narrow(2, hw[0] - 5, hw[0] - 2), (hw[0], hw[1]))
    return F.pad(y + 1, (hw[0], 1), value=torch.tensor(2.0)).chunk(hw[0] // 2, 1)


def computed_sizes(self, x):
    y = self.a(x)
    size = (y.detach() * 0 + 3).amax().long()
    return self.b(y).reshape(4, size, -1), F.interpolate(self.b(y), size=(size * 2, size))


class Marked(torch.Tensor):
    pass


FORWARDS = {
    "custom Function": lambda self, x: self.b(Swish.apply(self.a(x))),
    "Function bound early": lambda self, x: self.b(reverse(self.a(x))),
    "Function on a weight": lambda self, x: F.conv2d(self.a(x), reverse(self.b.weight)),
    "checkpoint": lambda self, x: self.a(checkpoint(self.b, self.a(x), use_reentrant=False)),
    "reentrant checkpoint": lambda self, x: self.a(
        checkpoint(self.b, self.a(x), use_reentrant=True)
    ),
    "checkpoint's input is returned": checkpointed_and_returned,
    "frozen for a while": frozen_for_a_while,
    "vmap inside": lambda self, x: self.b(torch.vmap(torch.sin)(self.a(x))),
    "grad inside": lambda self, x: self.b(torch.func.grad(lambda y: y.sin().sum())(self.a(x))),
    "no_grad block": no_grad_block,
    "in place under no_grad": in_place_under_no_grad,
    "in place on a view": in_place_on_view,
    "in place on a view's base": in_place_on_base,
    "assignment": assignment,
    "operand changed later": operand_changed_later,
    "weight changed later": weight_changed_later,
    "branch on a value": branches_on_value,
    "op without a rule": lambda self, x: self.b(torch.fft.fft2(self.a(x)).abs().sort(2).values),
    "tensor index": lambda self, x: self.b(self.a(x)[:, torch.tensor([2, 0, 1])]),
    "computed index": lambda self, x: self.b((y := self.a(x))[:, y.mean((0, 2, 3)).argsort()]),
    "mask as index": lambda self, x: self.a(x)[:, torch.tensor([True, False, True])],
    "through NumPy": lambda self, x: self.b(torch.from_numpy(self.a(x).detach().numpy() * 2)),
    "through .data": lambda self, x: self.b(self.a(x).data),
    "shared layer": lambda self, x: self.a(self.a(self.a(x))),
    "unused branch": lambda self, x: (self.b(x), self.a(x))[1],
    "convolution of a constant": lambda self, x: x + self.a(torch.ones(1, 3, 11, 9).double()),
    "activation as filter": lambda self, x: F.conv2d(self.a(x), self.b(x)[:, :, :3, :3]),
    "factories": lambda self, x: (y := self.a(x)) + y.new_ones(y.shape) * torch.ones_like(y),
    "stochastic depth": lambda self, x: (
        (y := self.a(x)) * y.new_empty(len(y), 1, 1, 1).bernoulli_()
    ),
    "weight follows activation": lambda self, x: (
        (y := self.a(x)) + self.b.bias[:, None, None].expand_as(y)
    ),
    "another thread": in_another_thread,
    "nested outputs": lambda self, x: {"x": x, "ys": [y := self.a(x), (y[:, 0], self.b(y), None)]},
    "running statistics read at once": statistics_read_at_once,
    "running statistics read through NumPy": statistics_read_through_numpy,
    "stored mean": stores_its_mean,
    "stored mean read at once": stored_mean_read_at_once,
    "stored mean read through NumPy": stored_mean_read_through_numpy,
    "copied into an array": copied_into_an_array,
    "computed running statistics": computed_statistics,
    "sizes in a tensor": sizes_in_tensors,
    "sizes from an activation": computed_sizes,
    "dropout": lambda self, x: self.b(F.dropout(self.a(x), 0.3)) * torch.rand(()),
    "cond": lambda self, x: self.b(
        torch.cond(x.sum() > 0, lambda y: y * self.b.bias[0], torch.sin, (self.a(x),))
    ),
    "as_subclass": lambda self, x: self.b(self.a(x).as_subclass(Marked)).as_subclass(torch.Tensor),
}
if has_torchscript:
    FORWARDS["TorchScript"] = lambda self, x: self.b(scripted(self.a(x)))


def two_layers(forward):
    return Net(forward, a=conv(), b=conv(), norm=nn.BatchNorm2d(3).double())


def calls_of(monkeypatch, owner, name):
    """Returns a list that gets the object of each later call of this method."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, *args: calls.append(self) or method(self, *args))
    return calls
