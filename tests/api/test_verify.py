"""`verify` fails where one tensor is wrong, and passes where only rounding differs."""

import copy
import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import add_package as ap
import model_zoo
from support import Net, conv, randn, randomize, small_cnn

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def verify_with_fault(cluster, model, x, fault):
    """In the distributed call alone, `fault` is applied to the model's result."""
    runs = []

    def forward(self, x):
        runs.append(fast.last_run)  # Each distributed call begins a new report.
        is_distributed = runs[-1] is not (runs[-2] if len(runs) > 1 else before)
        return fault(self.model(x)) if is_distributed else self.model(x)

    fast = ap.distribute(Net(forward, model=model), cluster, split="batch")
    before = fast.last_run
    return ap.verify(fast, x)


def with_wrong_gradient(cluster, model, x, weight, change):
    armed = []
    weight.register_hook(lambda gradient: change(gradient) if armed and armed.pop() else gradient)
    return verify_with_fault(cluster, model, x, lambda y: armed.append(True) or y)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "change",
    [torch.zeros_like, torch.neg, lambda g: 2 * g, lambda g: g.flip(0)],
    ids=["zero", "negated", "doubled", "reordered"],
)
def test_one_small_wrong_gradient_is_named(in_process, dtype, change):
    faint = 1e-4 if dtype == torch.float16 else 1e-9
    model = Net(lambda s, x: s.main(x) + faint * s.side(x), main=small_cnn(True), side=small_cnn())
    model, x = randomize(model).to(dtype), randn(4, 3, 8, 8).to(dtype)
    report = with_wrong_gradient(in_process, model, x, model.side[0].weight, change)
    assert not report
    assert report.worst == "gradient of model.side.0.weight"
    assert "DIFFERS" in str(report) and report.worst in str(report)
    assert " 1 of 14 tensors differ" in str(report)
    assert report.remote_fraction == 1


def test_one_wrong_element_is_enough(in_process):
    model, x = conv().float(), torch.randn(2, 3, 64, 64)
    spot = torch.zeros(2, 3, 64, 64).index_put_(
        tuple(torch.tensor([[1], [2], [30], [31]])), x.max()
    )
    assert verify_with_fault(in_process, model, x, lambda y: y + 0.01 * spot).worst == "output"
    assert not verify_with_fault(in_process, model, x, lambda y: y + 0.01 * spot)


def test_a_gradient_that_underflows_on_the_wire_is_caught(in_process):
    model = Net(lambda s, x: (s.a(x), 1e-9 * s.b(x).tril()), a=conv(), b=conv()).float()
    fast = ap.distribute(model, in_process, split="batch", wire=torch.float16)
    report = ap.verify(fast, torch.randn(2, 3, 8, 8))
    assert not report
    assert report.worst.startswith("gradient of b.")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["U-Net", "1-D audio net"])
def test_gradients_that_are_only_rounding_noise_pass_and_are_counted(cluster, name, dtype):
    build, _, shape = model_zoo.ZOO[name]
    fast = ap.distribute(randomize(build()).to(dtype), cluster, split="space")
    report = ap.verify(fast, torch.randn(shape, dtype=dtype, requires_grad=True))
    assert report, report
    assert "rounding noise, so only their size was checked" in str(report)
    assert report.remote_fraction == 1


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_gradient_that_should_be_zero_may_not_be_large(in_process, dtype):
    model, x = small_cnn(norm=True).to(dtype), randn(4, 3, 8, 8).to(dtype)
    report = with_wrong_gradient(in_process, model, x, model[0].bias, lambda g: g + 0.01)
    assert (report.ok, report.worst) == (False, "gradient of model.0.bias")


def test_a_deep_network_passes_in_float32(cluster):
    model = randomize(
        nn.Sequential(model_zoo.block(3, 8), *(model_zoo.block(8, 8) for _ in range(14)))
    )
    report = ap.verify(ap.distribute(model, cluster, split="batch"), torch.randn(4, 3, 32, 32))
    assert report, report


def test_a_relu_that_rounding_tips_is_no_fault(in_process):
    model = Net(lambda self, x: self.conv(x), conv=conv()).float()
    x = torch.randn(2, 3, 4, 4)
    edge = torch.zeros(2, 3, 4, 4)
    edge[0, 0, 0, 0] = model(x)[0, 0, 0, 0].item()
    nudges = iter([1e-7, -1e-7])  # The plain call, and then the distributed one.
    model.function = lambda self, x: (self.conv(x) - edge + next(nudges, 1e-7)).relu()
    report = ap.verify(ap.distribute(model, in_process, split="batch"), x)
    assert report, report
    assert report.gradient_difference > 0.01


@pytest.mark.parametrize("inside", [False, True], ids=["around verify", "inside forward"])
def test_autocast_passes_and_keeps_no_changed_weights(cluster, inside):
    layers, x = randomize(model_zoo.UNet()), torch.randn(4, 3, 16, 16)

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.layers(x).float()

    model = Net(forward, layers=layers) if inside else layers
    with torch.autocast("cpu", enabled=not inside):
        before = model(x)
        report = ap.verify(ap.distribute(model, cluster, split="batch"), x)
        assert report, report
        assert torch.equal(model(x), before)


def corner(value):
    return lambda y: y.masked_fill(torch.eye(4, dtype=torch.bool), value)


@pytest.mark.parametrize(
    ("plain", "fault", "said"),
    [
        (corner(0), corner(math.nan), "output, which has NaN or infinity"),
        (corner(math.nan), corner(0), "output, which has NaN or infinity"),
        (corner(math.inf), corner(-math.inf), "output, which has NaN or infinity"),
        (corner(-math.inf), lambda y: 1.01 * y, "which is off by"),
        (lambda y: 1e200 * y, lambda y: 1.01 * y, "which is off by"),
        (lambda y: 1e-200 * y, lambda y: 1.01 * y, "which is off by"),
        (lambda y: 0 * y.detach(), lambda y: y + 1e-30, "output, which is off by 1e-30"),
        (lambda y: 1j * y, torch.conj, "which is off by"),
        (torch.clone, torch.detach, "gradient of model.conv.weight, which only the plain call has"),
        (torch.clone, lambda y: y[:1], "has the shape (1, 3, 4, 4) instead of (2, 3, 4, 4)"),
        (torch.clone, lambda y: y.float(), "is torch.float32 instead of torch.float64"),
        (lambda y: [y], lambda y: [*y, 2 * y[0].detach()], "[1], which only the distributed call"),
        (lambda y: y.argmax(1) + 2**60, corner(2**60 + 3), "25% of the elements differ"),
        (lambda y: {"mask": y > 0}, lambda y: {"mask": ~y["mask"]}, "output['mask'], in which"),
    ],
)
def test_special_values_and_forms_are_judged(in_process, plain, fault, said):
    model, x = Net(lambda self, x: plain(self.conv(x)), conv=conv()), randn(2, 3, 4, 4)
    assert verify_with_fault(in_process, model, x, lambda y: y)
    report = verify_with_fault(in_process, model, x, fault)
    assert not report
    assert said in str(report)
    assert report.output_difference + (report.gradient_difference or 0) > 0


def test_a_gradient_of_zeros_is_not_a_missing_one(in_process):
    """An optimizer decays a weight that has the first, and skips one that has the second."""
    model = Net(lambda self, x: self.conv(x), conv=conv(), unused=nn.Parameter(randn(1)))
    report = verify_with_fault(in_process, model, randn(2, 3, 4, 4), lambda y: y + 0 * model.unused)
    assert (report.ok, report.worst) == (False, "gradient of model.unused")


def test_inputs_and_buffers_are_named(in_process):
    model, x = nn.Sequential(conv(), nn.BatchNorm2d(3).double()), randn(2, 3, 4, 4).requires_grad_()
    report = verify_with_fault(
        in_process, model, x, lambda y: (model[1].num_batches_tracked.add_(1), y)[1]
    )
    assert (report.ok, report.worst) == (False, "buffer model.1.num_batches_tracked")
    kept = []
    model = Net(lambda self, x: kept.append(x) or self.conv(x), conv=conv())
    report = verify_with_fault(in_process, model, x, lambda y: y + (kept[-1] - kept[-1].detach()))
    assert (report.ok, report.worst) == (False, "gradient of input 0")


def test_a_model_that_changes_with_each_call_is_not_excused_as_noise(in_process):
    factors = itertools.count(1)
    model = Net(lambda self, x: self.conv(x) * next(factors), conv=conv())
    report = ap.verify(ap.distribute(model, in_process, split="batch"), randn(2, 3, 4, 4))
    assert not report
    assert "Two plain calls differ too, first in output" in str(report)


def test_a_result_that_is_all_nan_is_not_called_checked(in_process):
    report = ap.verify(
        ap.distribute(conv(), in_process, split="batch"), math.nan * randn(2, 3, 4, 4)
    )
    assert "are NaN or mostly rounding noise" in str(report)


def test_measuring_the_noise_leaves_no_trace(in_process):
    model = Net(lambda s, x: s.cnn(x) * random.random() * np.random.rand(), cnn=small_cnn(True))
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random.seed(0), np.random.seed(0)
    assert ap.verify(ap.distribute(model, in_process, split="batch"), randn(4, 3, 8, 8))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert random.random() == random.Random(0).random()
    assert np.random.rand() == np.random.RandomState(0).rand()


def test_verify_reports_the_differences_and_leaves_no_trace(in_process):
    model = small_cnn(norm=True).append(nn.Dropout())
    x = randn(4, 3, 8, 8).requires_grad_()
    model[0].weight.grad = gradient = torch.ones_like(model[0].weight)
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = ap.verify(ap.distribute(model, in_process, split="batch"), x)
    assert report
    assert report.output_difference < 1e-12
    assert report.gradient_difference < 1e-12
    assert "Workers did 100%" in str(report)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model[0].weight.grad is gradient
    assert (gradient == 1).all()
    assert model[0].bias.grad is None
    assert x.grad is None
    assert torch.equal(torch.get_rng_state(), seed)


def test_verify_notices_a_difference(in_process):
    fast = ap.distribute(small_cnn(norm=True), in_process, norm="tile", split="batch", tile=1)
    report = ap.verify(fast, randn(4, 3, 8, 8))
    assert not report
    assert report.output_difference > 1e-3
    assert report.gradient_difference > 1e-3
    assert "DIFFERS" in str(report)


def test_verify_is_not_fooled_and_steps_no_optimizer(in_process):
    model = Net(
        lambda self, x: SimpleNamespace(y=self.a(x).detach(), n=torch.tensor(1e9)), a=conv()
    )
    assert not ap.verify(
        ap.distribute(model, in_process, split="batch", wire=torch.bfloat16), randn(2, 3, 4, 4)
    )
    with pytest.raises(ap.Error, match="returns no tensor"):
        ap.verify(ap.distribute(Net(lambda self, x: object()), in_process), randn(1))
    layer, steps = conv(), []
    layer.weight.register_post_accumulate_grad_hook(steps.append)
    assert ap.verify(ap.distribute(layer, in_process, split="batch"), randn(2, 3, 4, 4))
    layer(randn(1, 3, 4, 4)).sum().backward()
    assert len(steps) == 1
