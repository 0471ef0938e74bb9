"""Tensor subclasses go in, the workers compute, and the subclass comes back as it would plainly."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap
import model_zoo
from support import EXACT, SPLITS, Net, Tagged, check, conv, randn, small_cnn


class Doubling(torch.Tensor):
    """Changes what an op computes."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is F.conv2d else result


class Constructing(torch.Tensor):
    """Wraps a result with its constructor, which is compiled code."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        is_plain = isinstance(result, torch.Tensor) and not isinstance(result, cls)
        return cls(result) if is_plain and func in (F.conv2d, F.dropout) else result


class Particular(torch.Tensor):
    """Asks for its operand's exact class."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func is F.conv2d and type(args[0]) is Particular else result


class OwnParameter(nn.Parameter):
    pass


def call_both(model, cluster, x, **options):
    """Returns the distributed result and the plain one, whose numbers are equal, and the run."""
    twin = copy.deepcopy(model)
    fast = ap.distribute(twin, cluster, **options)
    actual, expected = ((torch.manual_seed(0), net(x))[1] for net in (fast, model))
    assert type(actual) is type(expected)
    for y in (actual, expected):
        y.square().sum().backward()
    torch.testing.assert_close(
        [y.as_subclass(torch.Tensor) for y in (actual, *(p.grad for p in twin.parameters()))],
        [y.as_subclass(torch.Tensor) for y in (expected, *(p.grad for p in model.parameters()))],
        **EXACT,
    )
    return actual, expected, fast.last_run


@pytest.mark.parametrize("split", SPLITS)
def test_a_metatensor_comes_back_with_its_metadata(in_process, pinned, split):
    monai = model_zoo.library("monai")
    samples = [
        monai.data.MetaTensor(randn(1, 16, 16), torch.eye(4) * (i + 2), {"name": f"scan{i}"})
        for i in range(2)
    ]
    x = monai.data.list_data_collate(samples)
    model = monai.networks.nets.UNet(2, 1, 2, (4, 8, 8), (2, 2), num_res_units=1).double()
    actual, expected, run = call_both(model, in_process, x, split=split)
    assert (run.remote_fraction, run.on_master) == (1, {})
    assert (
        run.jobs == check(model.zero_grad() or model, in_process, x.as_tensor(), split=split).jobs
    )
    assert (actual.meta["name"], actual.is_batch) == (["scan0", "scan1"], True)
    assert vars(actual).keys() == vars(expected).keys()
    assert torch.equal(actual.affine, expected.affine)


def test_forward_sees_the_metadata_of_a_tensor_that_is_not_computed_yet(in_process):
    monai = model_zoo.library("monai")

    def forward(self, x):
        y = self.a(x)[1]
        assert isinstance(y, monai.data.MetaTensor)
        return self.a(y * y.meta["scale"])

    samples = [monai.data.MetaTensor(randn(3, 8, 8), meta={"scale": i + 2}) for i in range(2)]
    x = monai.data.list_data_collate(samples)
    actual, _, run = call_both(Net(forward, a=conv()), in_process, x, split="space")
    assert (actual.meta["scale"], actual.is_batch, run.remote_fraction) == (3, False, 1)


def test_a_torchvision_image_gives_a_plain_tensor(in_process):
    x = model_zoo.library("torchvision.tv_tensors").Image(randn(2, 3, 8, 8))
    actual, _, run = call_both(small_cnn(), in_process, x, split="space")
    assert (type(actual), run.remote_fraction) == (torch.Tensor, 1)


@pytest.mark.parametrize("kind", [Tagged, Doubling])
@pytest.mark.parametrize("split", ["space", "auto"])
def test_a_subclass_sees_each_op(in_process, kind, split):
    x = randn(2, 3, 8, 8).as_subclass(kind)
    x.tags = ()
    actual, expected, run = call_both(small_cnn(norm=True), in_process, x, split=split)
    assert vars(actual) == vars(expected)
    assert run.remote_fraction == (split == "space")


@pytest.mark.parametrize("kind", [Constructing, Particular])
def test_a_subclass_that_needs_real_tensors_gets_them_and_no_op_runs_twice(in_process, kind):
    model, x = nn.Sequential(nn.Dropout(), conv(), conv()), randn(2, 3, 8, 8).as_subclass(kind)
    _, _, run = call_both(model, in_process, x, split="space")
    assert f"{kind.__name__}, which needs real tensors" in run.on_master["conv2d"]


def test_a_subclass_of_parameter_is_a_weight(in_process):
    model = conv()
    model.weight = OwnParameter(model.weight.detach())
    check(model, in_process, randn(2, 3, 8, 8), split="space")


@pytest.mark.parametrize("split", ["space", "auto"])
def test_two_classes_of_one_tensor_share_its_memory(in_process, split):
    def forward(self, x):
        y = self.a(x)
        tagged = y.as_subclass(Tagged)
        y.mul_(2)
        return self.a(tagged), y, tagged, (z := self.a(y)), z.as_subclass(Tagged)

    model, x = Net(forward, a=conv()), randn(2, 3, 8, 8)
    check(model, in_process, x, split=split, remote=None)
    *_, z, tagged = ap.distribute(model, in_process, split=split)(x)
    assert z.data_ptr() == tagged.data_ptr()
