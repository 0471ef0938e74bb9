"""torch.compile, around a distributed model and inside one."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import add_package as ap
from support import EXACT, Net, conv, outcome, randn, small_cnn


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


class Backend:
    """Runs a graph as it is, and counts the runs."""

    def __init__(self):
        self.runs = 0

    def __call__(self, graph, inputs):
        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def in_place(net, part=lambda net: net):
    part(net).compile()
    return net


def with_compiled_layer(model, **options):
    model[0] = torch.compile(model[0], **options)
    return model


def in_a_function(fast):
    return torch.compile(lambda x: fast(x * 2 / 2).clone(), backend="aot_eager")


WAYS = {
    "compiled first": lambda model, spread: spread(torch.compile(model)),
    "with fullgraph": lambda model, spread: spread(torch.compile(model, fullgraph=True)),
    "model.compile()": lambda model, spread: spread(in_place(model)),
    "fast.compile()": lambda model, spread: in_place(spread(model)),
    "layer.compile()": lambda model, spread: spread(in_place(model, lambda net: net[0])),
    "compiled layer": lambda model, spread: spread(with_compiled_layer(model)),
    "compiled afterwards": lambda model, spread: torch.compile(spread(model), backend="aot_eager"),
    "called from compiled code": lambda model, spread: in_a_function(spread(model)),
}


def values(found):
    """Without the names, which torch.compile changes."""
    return [list(part.values()) if isinstance(part, dict) else part for part in found.values()]


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_runs_on_the_workers(in_process, way):
    model, wrappers = small_cnn(norm=True), []
    twin = copy.deepcopy(model)

    def spread(net):
        wrappers.append(ap.distribute(net, in_process, split="space", tile=4))
        return wrappers[0]

    call = WAYS[way](twin, spread)
    for size in (8, 8, 10):
        x = randn(2, 3, size, size)
        actual, expected = outcome(twin, call, [x]), outcome(model, model, [x])
        torch.testing.assert_close(values(actual), values(expected), **EXACT)
        assert wrappers[0].last_run.jobs > 0
        assert wrappers[0].last_run.remote_fraction == 1


def test_verify_and_explain_take_a_compiled_model(in_process):
    model = torch.compile(small_cnn(norm=True).append(nn.Dropout()), backend="aot_eager")
    fast, x = ap.distribute(model, in_process, split="batch"), randn(2, 3, 8, 8)
    report = ap.verify(fast, x)
    assert report and report.remote_fraction == 1
    assert "split by batch" in ap.explain(fast, x)


def test_a_call_that_stays_local_runs_compiled_as_the_user_asked(in_process):
    model, backend, x = small_cnn(), Backend(), randn(2, 3, 8, 8)
    fast = ap.distribute(torch.compile(model, backend=backend), in_process)
    for _ in range(3):
        torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert backend.runs == 2


def test_compiled_dropout_never_replaces_the_mask_of_the_recorded_call(in_process):
    model, backend, x = nn.Sequential(conv(), nn.Dropout(0)), Backend(), randn(2, 3, 8, 8)
    fast = ap.distribute(torch.compile(model, backend=backend), in_process)
    fast(x)
    model[1].p = 0.5
    assert ap.verify(fast, x)
    backend.runs = 0
    for _ in range(3):
        fast(x)
    assert backend.runs == 0


def test_a_compiled_checkpoint_updates_its_statistics_alike_in_every_call(in_process):
    def forward(self, x):
        return checkpoint(self.block, self.a(x), use_reentrant=False)

    model = Net(forward, a=conv(), block=small_cnn(norm=True))
    fast = ap.distribute(torch.compile(model, backend="aot_eager"), in_process)
    for _ in range(3):
        fast(randn(2, 3, 8, 8)).sum().backward()
    assert model.block[1].num_batches_tracked == 6


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint_a_compiled_layer_is_compiled_both_times(in_process, reentrant):
    def forward(self, x):
        return self.a(checkpoint(self.block, self.a(x), use_reentrant=reentrant))

    model = Net(forward, a=conv(), block=nn.Sequential(conv(), nn.Tanh(), conv(), nn.Mish()))
    twin, x = copy.deepcopy(model), randn(2, 3, 8, 8)
    twin.block.compile(backend="aot_eager")
    fast = ap.distribute(twin, in_process, split="batch")
    torch.testing.assert_close(outcome(twin, fast, [x]), outcome(model, model, [x]), **EXACT)
    assert fast.last_run.jobs > 0


def test_another_threads_compiled_code_stays_compiled_during_a_call(in_process):
    backend = Backend()
    thread = threading.Thread(target=torch.compile(torch.sin, backend=backend), args=[randn(3)])
    model = Net(lambda self, x: (y := self.a(x), thread.start(), thread.join(), y)[-1], a=conv())
    ap.distribute(model, in_process, split="batch")(randn(2, 3, 4, 4))
    assert backend.runs == 1


def test_an_exported_wrapper_is_the_plain_model(in_process):
    model, x = small_cnn(), randn(2, 3, 8, 8)
    exported = torch.export.export(ap.distribute(model, in_process), (x,))
    torch.testing.assert_close(exported.module()(x), model(x), **EXACT)
