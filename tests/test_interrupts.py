"""Ctrl-C at any moment of a call gives KeyboardInterrupt, and leaves PyTorch as it was."""

import gc
import signal
import sys
import time
import weakref

import pytest
import torch

import add_package as ap
from add_package.execution.dispatch import Dispatcher
from faults import before
from support import Net, check, conv, python, randn

SCRIPT = """
    import gc, random, signal, sys
    import torch
    from torch import nn
    import add_package as ap

    def state():
        return (
            torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(),
            torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE),
            torch._C._is_torch_function_enabled(), torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch._C._dispatch_tls_local_exclude_set().raw_repr(),
            torch._C._autograd._top_saved_tensors_default_hooks(True),
            sorted(vars(torch.Tensor)), signal.getsignal(signal.SIGINT),
        )

    def press_ctrl_c_after(steps):
        def count(frame, event, arg):
            nonlocal steps
            # Where a real signal is handled too: on entering a Python function.
            if event == "call" and (steps := steps - 1) == 0:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)
        sys.setprofile(count)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Between two calls Python may run a finalizer, and drop what that raises. A user presses again.
    sys.unraisablehook = lambda ignored: press_ctrl_c_after(50)
    random.seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 2, 1)
    model, caught = nn.Sequential(*layers).double(), 0
    with ap.connect(sys.stdin.readline().strip()) as cluster:
        wrappers = [ap.distribute(model, cluster, split=split) for split in ("auto", "space")]
        wrappers[1](torch.randn(2, 3, 5, 5).double())
        before = state()
        for trial in range(200):
            x = torch.randn(2, 3, 6 + trial % 20, 6 + trial // 20).double()
            try:
                press_ctrl_c_after(int(2 ** random.uniform(1, 12.5)))
                for _ in range(1000):
                    wrappers[trial % 2](x)
            except KeyboardInterrupt:
                caught += 1
            assert state() == before, (trial, state())
        gc.collect()
        assert state() == before
        torch.testing.assert_close(wrappers[1](x), model(x), rtol=1e-6, atol=1e-9)
        print(caught, wrappers[1].last_run.remote_fraction)
"""


def test_two_hundred_interrupts_in_calls_with_new_shapes_leave_no_trace(cluster):
    process = python(SCRIPT, stdin=-1)
    try:
        output, _ = process.communicate(cluster._address.url() + "\n", timeout=280)
    finally:
        process.kill()
    assert (process.returncode, output.split()) == (0, ["200", "1.0"])


def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def test_the_users_own_code_is_interrupted_at_once(in_process, ctrl_c_raises):
    def forward(self, x):
        y = self.a(x)
        press_ctrl_c()
        time.sleep(600)
        return y

    with pytest.raises(KeyboardInterrupt):
        ap.distribute(Net(forward, a=conv()), in_process, split="batch")(randn(2, 3, 4, 4))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_handler_that_forward_installs_stays(in_process, ctrl_c_raises):
    def forward(self, x):
        signal.signal(signal.SIGINT, sys.exit)
        return self.a(x)

    y = ap.distribute(Net(forward, a=conv()), in_process, split="batch")(randn(2, 3, 4, 4))
    assert (signal.getsignal(signal.SIGINT), type(y)) == (sys.exit, torch.Tensor)


def test_explain_restores_the_whole_model_before_it_is_interrupted(
    in_process, ctrl_c_raises, monkeypatch
):
    model = Net(lambda self, x: setattr(self, "calls", 1) or self.a(x), a=conv(), calls=0)
    monkeypatch.setattr("numpy.random.set_state", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        ap.explain(ap.distribute(model, in_process, split="batch"), randn(2, 3, 4, 4))
    assert model.calls == 0


def in_a_gc_callback():
    gc.callbacks.append(lambda phase, info: phase == "stop" and press_ctrl_c())
    try:
        gc.collect(0)
    finally:
        gc.callbacks.pop()


def in_a_weakref_callback():
    reference = weakref.ref(referent := set(), press_ctrl_c)
    del referent
    assert reference() is None


def in_a_generator_that_is_dropped():
    def generate():
        try:
            yield
        finally:
            press_ctrl_c()

    next(generate())


def in_a_finalizer():
    class Resource:
        def __del__(self):
            press_ctrl_c()
            torch.zeros(1)  # An op is where a held signal is delivered.

    Resource()


WHERE_PYTHON_DROPS_EXCEPTIONS = pytest.mark.parametrize(
    "press",
    [in_a_gc_callback, in_a_weakref_callback, in_a_generator_that_is_dropped, in_a_finalizer],
)


@WHERE_PYTHON_DROPS_EXCEPTIONS
def test_ctrl_c_in_a_callback_ends_forward_at_its_next_op(in_process, ctrl_c_raises, press):
    def forward(self, x):
        press()
        self.a(x)
        pytest.fail("Ctrl-C was lost.")

    hook = sys.unraisablehook
    with pytest.raises(KeyboardInterrupt):
        ap.distribute(Net(forward, a=conv()), in_process, split="batch")(randn(2, 3, 4, 4))
    assert sys.unraisablehook is hook


@WHERE_PYTHON_DROPS_EXCEPTIONS
def test_ctrl_c_in_a_callback_ends_the_wait_for_tiles(
    in_process, ctrl_c_raises, monkeypatch, press
):
    answers, receive = [], Dispatcher.receive

    def counted(dispatcher):
        for answer in receive(dispatcher):
            answers.append(answer)
            yield answer

    monkeypatch.setattr(Dispatcher, "receive", counted)
    before(monkeypatch, Dispatcher, "receive", press)
    with pytest.raises(KeyboardInterrupt):
        ap.distribute(conv(), in_process, split="batch", tile=1)(randn(4, 3, 4, 4))
    assert answers == []
    check(conv(), in_process, randn(4, 3, 4, 4), split="batch")


def test_a_finalizers_own_error_is_still_only_reported(in_process, ctrl_c_raises, monkeypatch):
    class Resource:
        def __del__(self):
            raise ValueError

    def forward(self, x):
        Resource()
        return self.a(x)

    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda dropped: reported.append(dropped.exc_type))
    ap.distribute(Net(forward, a=conv()), in_process, split="batch")(randn(2, 3, 4, 4))
    assert reported == [ValueError]
