"""What training scripts do."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap
from support import EXACT, SPLITS, Net, check, conv, randn, small_cnn


def both_ways(cluster, model, script, **options):
    """Runs `script(net)` on the model and on a distributed twin, and compares all that results."""
    twin = copy.deepcopy(model)
    fast = ap.distribute(twin, cluster, **{"split": "space", "tile": 6, **options})
    outcomes = []
    for net in (fast, model):
        torch.manual_seed(3)
        outcomes.append([script(net), [p.grad for p in net.parameters()], net.state_dict()])
    torch.testing.assert_close(*outcomes, **EXACT)
    assert fast.last_run.remote_fraction == 1
    return fast.last_run


@pytest.mark.parametrize("split", SPLITS)
def test_twenty_steps_follow_the_plain_loss_curve(cluster, split):
    model = nn.Sequential(*small_cnn(norm=True), nn.Flatten(), nn.Linear(72, 3)).double()

    def train(net):
        x, labels, losses = randn(8, 3, 12, 12), torch.randint(3, (8,)), []
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(net(x), labels))
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0] / 4
        return losses

    both_ways(cluster, model, train, split=split, tile=None)


def test_several_forwards_before_one_backward(in_process):
    def script(net):
        sum(net(randn(2, 3, size, 12)).square().sum() for size in (12, 12, 9)).backward()

    both_ways(in_process, small_cnn(norm=True), script)


def test_retain_graph_accumulation_and_clipping(cluster, pinned):
    def script(net):
        for _ in range(2):
            y = net(randn(2, 3, 12, 12))
            y.sum().backward(retain_graph=True)
            y.square().sum().backward()
        return nn.utils.clip_grad_norm_(net.parameters(), 0.5)

    assert both_ways(cluster, small_cnn(norm=True), script).retries == 0


def test_frozen_layers_get_no_gradient(in_process):
    model = small_cnn(norm=True)
    model[:2].requires_grad_(False)
    both_ways(in_process, model, lambda net: net(randn(2, 3, 12, 12)).square().sum().backward())
    assert model[0].weight.grad is None


def test_a_gradient_penalty_takes_its_second_derivative_on_the_master(in_process):
    def script(net):
        x = randn(2, 3, 12, 12).requires_grad_()
        y = net(x).tanh()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (slope.square().sum() + y.sum()).backward()
        return x.grad

    assert (
        "second derivative"
        in both_ways(in_process, small_cnn(norm=True), script).on_master["backward"]
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode_nothing_requires_a_gradient(in_process, mode):
    @mode()
    def script(net):
        y = net(randn(2, 3, 12, 12))
        return y, y.requires_grad, y.is_inference()

    both_ways(in_process, small_cnn(norm=True), script)


@pytest.mark.parametrize("split", SPLITS)
def test_autocast_gives_pytorchs_dtypes(in_process, split):
    head = [nn.AvgPool2d(2), nn.ReflectionPad2d(1), nn.Flatten(), nn.Linear(50, 3), nn.Softmax(1)]
    model = nn.Sequential(*small_cnn(norm=True), *head).float()
    with torch.autocast("cpu", torch.bfloat16):
        close = {"rtol": 0.05, "atol": 0.05}
        run = check(model, in_process, torch.randn(4, 3, 12, 12), split=split, tolerance=close)
    assert run.on_master == {}


def test_a_wrapped_layer_works_inside_a_plain_or_a_wrapped_model(in_process, pinned):
    model, x = small_cnn(norm=True), randn(2, 3, 12, 12)
    mixed = copy.deepcopy(model)
    mixed[4] = ap.distribute(mixed[4], in_process, split="channel")
    model(x).square().sum().backward()
    for net in (mixed, ap.distribute(mixed, in_process, split="batch")):
        net.zero_grad()
        net(x).square().sum().backward()
        gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (net, model)]
        torch.testing.assert_close(*gradients, **EXACT)
        assert mixed[4].last_run.jobs == 4
    assert list(mixed.state_dict()) == list(model.state_dict())
    mixed.load_state_dict(model.state_dict())


def test_mistakes_in_backward_raise_what_pytorch_raises(in_process):
    model, x = nn.Sequential(conv(), conv()), randn(2, 3, 8, 8)
    for net in (model, ap.distribute(model, in_process, split="batch")):
        loss = net(x).sum()
        loss.backward()
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            loss.backward()
        loss = net(x).sum()
        torch.optim.SGD(net.parameters(), lr=0.1).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_batched_gradients_are_refused_by_name(in_process):
    x = randn(2, 3, 4, 4).requires_grad_()
    y = ap.distribute(conv(), in_process, split="batch")(x)
    with pytest.raises(ap.Error, match="is_grads_batched"):
        torch.autograd.grad(y, x, randn(5, *y.shape), is_grads_batched=True)


def test_the_output_and_the_input_may_be_changed_in_place_before_backward(in_process):
    def script(net):
        return net(randn(2, 3, 12, 12)).mul_(2).relu_().sum().backward()

    both_ways(in_process, small_cnn(), script)
    check(
        nn.Sequential(conv(), nn.ReLU(inplace=True)), in_process, randn(2, 3, 6, 6), split="batch"
    )


def test_backward_frees_a_run_even_if_one_of_its_outputs_is_unused(cluster):
    model = Net(lambda self, x: (self.b(y := self.a(x)), self.b(y * 2)), a=conv(), b=conv())
    main, _ = ap.distribute(model, cluster, split="batch")(randn(2, 3, 6, 6))
    passes = weakref.ref(main.grad_fn.segment._passes)
    main.sum().backward()
    assert passes() is None
