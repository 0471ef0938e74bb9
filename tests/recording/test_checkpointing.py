"""A call's result and its saved tensors never depend on what the planner has decided."""

import copy
import itertools
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import add_package as ap
from add_package.tiling.rule import RULES
from support import EXACT, Net, check, conv, outcome, randn, small_cnn

DECISIONS = ["local", "spread", "as before"]
KEEPING_CONVOLUTIONS = partial(
    create_selective_checkpoint_contexts,
    lambda context, op, *args, **kwargs: (
        CheckpointPolicy.MUST_SAVE
        if op == torch.ops.aten.convolution.default
        else CheckpointPolicy.PREFER_RECOMPUTE
    ),
)


def compare(model, fast, around, x):
    for net in (model, fast):
        net.zero_grad()
    expected, actual = (outcome(net, partial(around, net), [x]) for net in (model, fast))
    torch.testing.assert_close(actual, expected, **EXACT)


def test_a_checkpoint_around_a_call_that_stays_local_gives_plain_gradients(in_process):
    model = conv(padding=0)
    fast = ap.distribute(copy.deepcopy(model), in_process)
    for size in (5, 5, 5, 7):
        compare(
            model,
            fast,
            lambda net, x: checkpoint(lambda t: net(t).tanh(), x, use_reentrant=False),
            randn(3, 3, size, size),
        )


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("first", "again"), list(itertools.product(DECISIONS, repeat=2)))
def test_the_decision_may_change_before_the_recomputation(
    in_process, decide, first, again, reentrant
):
    model, x = small_cnn(norm=True).append(nn.Dropout()), randn(4, 3, 8, 8)
    fast, jobs = ap.distribute(copy.deepcopy(model), in_process), []
    compare(model, fast, lambda net, x: net(x), x)  # It is now remembered as staying local.

    def around(net, x):
        decide(first) if net is fast else None
        y = checkpoint(lambda t: net(t).tanh(), x, use_reentrant=reentrant)
        if net is fast:
            jobs.append(fast.last_run.jobs)
            decide(again)
        return y

    compare(model, fast, around, x)
    assert (jobs[0] > 0) == (first == "spread")
    is_spread_again = (first if again == "as before" else again) == "spread"
    # A reentrant checkpoint's second run is a call of its own. Any other adds to the first.
    assert (fast.last_run.jobs > 0) == (is_spread_again or (jobs[0] > 0 and not reentrant))


@pytest.mark.parametrize("split", ["auto", "batch"])
def test_running_statistics_are_updated_as_often_as_in_a_plain_checkpoint(in_process, split):
    model = small_cnn(norm=True)
    fast = ap.distribute(copy.deepcopy(model), in_process, split=split)

    def around(net, x):
        y = checkpoint(net, x, use_reentrant=False)
        y.sum().backward(retain_graph=True)
        return y

    compare(model, fast, around, randn(4, 3, 8, 8))
    assert fast[1].num_batches_tracked == 3


@pytest.mark.parametrize("split", ["auto", "batch"])
def test_other_state_changes_as_often_as_in_a_plain_checkpoint(in_process, split):
    def forward(self, x):
        self.calls = self.calls + 1
        return self.head(torch.fft.fft(self.stem(x.detach())).real)

    model = Net(forward, stem=small_cnn(norm=True).requires_grad_(False), head=conv(2, 2))
    model.register_buffer("calls", torch.tensor(0))
    fast = ap.distribute(copy.deepcopy(model), in_process, split=split)
    compare(model, fast, partial(checkpoint, use_reentrant=False), randn(4, 3, 8, 8))
    assert fast.calls == fast.stem[1].num_batches_tracked == 2


@pytest.mark.parametrize(("first", "again"), list(itertools.product(DECISIONS[:2], repeat=2)))
def test_a_gradient_penalty_may_be_inside_a_checkpoint(in_process, decide, first, again):
    model = nn.Sequential(conv(), nn.Tanh(), conv())
    fast = ap.distribute(copy.deepcopy(model), in_process)

    def around(net, x):
        def penalty(t):
            (slope,) = torch.autograd.grad((y := net(t)).square().sum(), t, create_graph=True)
            return y + slope.square()

        decide(first)
        y = checkpoint(penalty, x, use_reentrant=False)
        decide(again)
        return y

    compare(model, fast, around, randn(2, 3, 6, 6))
    assert (fast.last_run.jobs > 0) == ("spread" in (first, again))


def test_a_checkpointed_call_that_stays_local_keeps_no_activation(in_process, monkeypatch):
    activations, run = [], RULES["pointwise"].run

    def watched(*args):
        activations.append(StorageWeakRef((result := run(*args)).untyped_storage()))
        return result

    monkeypatch.setattr(RULES["pointwise"], "run", watched)
    fast = ap.distribute(nn.Sequential(conv(), nn.Tanh(), conv()), in_process)
    y = checkpoint(fast, randn(2, 3, 8, 8), use_reentrant=False)
    assert y.requires_grad
    assert [ref.expired() for ref in activations] == [True]


@pytest.mark.parametrize("split", ["auto", "space"])
def test_other_saved_tensor_hooks_change_no_number(in_process, split):
    model = small_cnn(norm=True)
    fast = ap.distribute(copy.deepcopy(model), in_process, split=split)

    def around(net, x):
        with torch.autograd.graph.save_on_cpu():
            return net(x)

    for _ in range(2):
        compare(model, fast, around, randn(4, 3, 8, 8))
    assert (fast.last_run.jobs > 0) == (split == "space")


@pytest.mark.parametrize("split", ["auto", "space"])
def test_a_selective_checkpoint_replays_only_its_own_ops(in_process, split):
    selective = partial(checkpoint, use_reentrant=False, context_fn=KEEPING_CONVOLUTIONS)
    inside = Net(lambda self, x: selective(self.b, self.a(x)), a=conv(), b=small_cnn())
    check(
        inside, in_process, randn(2, 3, 8, 8), split=split, remote=None if split == "auto" else 0.1
    )
    model = small_cnn()
    fast = ap.distribute(copy.deepcopy(model), in_process, split=split)
    compare(model, fast, selective, randn(2, 3, 8, 8))
    assert "selective checkpoint" in fast.last_run.on_master["forward"]


def test_one_seed_gives_one_mask_on_every_path(in_process, decide):
    model, x = nn.Sequential(conv(), nn.Dropout(), conv()), randn(4, 3, 8, 8)
    fast = ap.distribute(copy.deepcopy(model), in_process)
    for decision in ("local", "as before", "as before", "spread", "local"):
        decide(decision)
        compare(model, fast, lambda net, x: (net(x), torch.rand(3)), x)
        assert (fast.last_run.jobs > 0) == (decision == "spread")
