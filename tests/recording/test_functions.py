"""Custom autograd Functions whose gradient nobody needs."""

import sys

import numpy as np
import pytest
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

import add_package as ap
from add_package.execution.evaluation import Evaluation
from forward_cases import (
    Calling,
    Doubled,
    Normalized,
    Reverse,
    Swish,
    calls_of,
    reverse,
    two_layers,
)
from support import EXACT, check, randn


def changed_in_place(self, y):
    assert Doubled.apply(y) is y
    return y


def returns_its_inputs(self, y):
    same, bias = Calling.apply(lambda *inputs: inputs, y, self.b.bias)
    assert same is not y
    assert not bias.requires_grad
    return same + bias[:, None, None]


RECORDED = {
    "saves for backward": lambda self, y: Normalized.apply(y, self.b.bias),
    "setup_context": lambda self, y: Swish.apply(y),
    "returns a view": lambda self, y: Reverse.apply(y),
    "mark_dirty": changed_in_place,
    "returns its inputs": returns_its_inputs,
}


def around(middle):
    return two_layers(lambda self, x: self.b(middle(self, self.a(x))))


@pytest.mark.parametrize("name", RECORDED)
def test_a_function_under_no_grad_joins_the_run(in_process, pinned, name):
    with torch.no_grad():
        run = check(around(RECORDED[name]), in_process, randn(4, 3, 6, 6), split="batch", tile=2)
    assert (run.on_master, run.jobs) == ({}, 2)
    assert sys.getprofile() is None


def test_a_function_of_frozen_values_is_recorded_while_later_layers_train(in_process, monkeypatch):
    graphs = calls_of(monkeypatch, Evaluation, "evaluate")
    model = around(lambda self, y: Swish.apply(y.detach()))
    assert check(model, in_process, randn(4, 3, 6, 6), split="batch").on_master == {}
    assert len(graphs) == 1


def test_infer_into_goes_through_a_function(in_process, monkeypatch):
    monkeypatch.setattr("add_package.api.arrays.views._SMALL_BYTES", 0)
    model, x = around(RECORDED["saves for backward"]), randn(1, 3, 12, 12)
    out = np.zeros(x.shape)
    ap.infer_into(ap.distribute(model, in_process, split="space", tile=6), x.numpy(), out)
    torch.testing.assert_close(torch.from_numpy(out), model(x), **EXACT)


NEED_MEMORY = {
    "NumPy": lambda y: torch.from_numpy(np.sin(y.numpy())),
    # As a C++ extension does, this reads the tensor's memory without telling the recorder.
    "compiled code": lambda y: from_dlpack(to_dlpack(y)) + from_dlpack(to_dlpack(y.sin())),
    "an apply that was bound early": reverse,
}


@pytest.mark.parametrize("name", NEED_MEMORY)
def test_a_function_may_call(in_process, name):
    model = around(lambda self, y: Calling.apply(NEED_MEMORY[name], y))
    with torch.no_grad():
        check(model, in_process, randn(4, 3, 6, 6), split="batch")


def test_a_profiler_keeps_its_hook(in_process):
    def hook(frame, event, argument):
        pass

    sys.setprofile(hook)
    try:
        with torch.no_grad():
            run = check(
                around(RECORDED["setup_context"]), in_process, randn(2, 3, 6, 6), split="batch"
            )
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert "Swish" in run.on_master


def test_an_error_in_a_function_leaves_no_hook(in_process):
    model = around(lambda self, y: Calling.apply(lambda y: {}["the user's own"], y))
    with torch.no_grad(), pytest.raises(KeyError, match="the user's own"):
        ap.distribute(model, in_process, split="batch")(randn(2, 3, 6, 6))
    assert sys.getprofile() is None
    assert torch.is_grad_enabled()
