"""Plain PyTorch as the oracle, and other things that many tests need."""

import contextlib
import copy
import subprocess
import sys
import textwrap
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import redis
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import add_package as ap
from add_package import system
from add_package.broker.server import RedisServer, new_address

EXACT = {"rtol": 1e-6, "atol": 1e-9, "equal_nan": True}
SPLITS = ["batch", "space", "channel"]


class Net(nn.Module):
    """`Net(lambda self, x: self.conv(x).relu(), conv=nn.Conv2d(...))`"""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Tagged(torch.Tensor):
    """A subclass with metadata: the names of the convolutions and activations behind it."""

    tags = ()

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if func.__name__ in ("conv2d", "relu", "tanh") and isinstance(result, cls):
            result.tags = (*getattr(args[0], "tags", ()), func.__name__)
        return result


def conv(before=3, after=3, kernel=3, **options):
    return nn.Conv2d(before, after, kernel, **{"padding": kernel // 2, **options}).double()


def small_cnn(norm=False):
    middle = [nn.BatchNorm2d(4)] if norm else []
    return nn.Sequential(conv(3, 4), *middle, nn.ReLU(), nn.MaxPool2d(2), conv(4, 2)).double()


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def randomize(model):
    """Fresh norm layers are all ones and zeros, which would hide mistakes."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() == 1:
                tensor.add_(torch.rand_like(tensor) * (1 if "var" in name else 0.3))
    return model


def outcome(model, call, args):
    """The outputs, the gradients of inputs and parameters, and the buffers."""
    args = tree_map_only(
        torch.Tensor, lambda x: x.detach().requires_grad_(x.is_floating_point()), args
    )
    torch.manual_seed(1)
    outputs = [x for x in tree_leaves(call(*args)) if isinstance(x, torch.Tensor)]
    if ends := [x for x in outputs if x.requires_grad]:
        generator = torch.Generator().manual_seed(2)
        torch.autograd.backward(
            ends, [torch.randn(x.shape, generator=generator).to(x) for x in ends]
        )
    return {
        "outputs": outputs,
        "input gradients": [x.grad for x in tree_leaves(args) if isinstance(x, torch.Tensor)],
        "weight gradients": {name: p.grad for name, p in model.named_parameters()},
        "buffers": dict(model.named_buffers()),
    }


def layout(tensor):
    strides = [
        stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1
    ]
    return type(tensor), tensor.requires_grad, strides if tensor.numel() else None


def check(model, cluster, *args, remote=1.0, tolerance=EXACT, **options):
    """Asserts that every element equals plain PyTorch's, and that the workers did the work."""
    twin = copy.deepcopy(model)
    fast = ap.distribute(twin, cluster, **options)
    expected, actual = outcome(model, model, args), outcome(twin, fast, args)
    torch.testing.assert_close(actual, expected, **tolerance)
    assert list(map(layout, actual["outputs"])) == list(map(layout, expected["outputs"]))
    if remote is not None:
        assert fast.last_run.jobs > 0
        assert fast.last_run.remote_fraction >= remote, fast.last_run
    return fast.last_run


@contextlib.contextmanager
def traced_memory():
    """Gives a function that returns the most bytes that Python has had allocated within this.

    pathlib interns each name. Now and then that rebuilds the process's table of interned strings,
    whose size (15 MB, say) depends on what other tests have imported. So nothing is interned here.
    """
    with mock.patch("sys.intern", str):
        tracemalloc.start()
        try:
            yield lambda: tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return result


def wait_for_workers(cluster, count):
    """Until that many are alive, and the planner, which learns it from a heartbeat, knows them."""

    def are_there():
        live = {worker.id for worker in cluster.workers() if psutil.pid_exists(worker.pid)}
        return len(live) == count and live == {w.id for w in cluster._queue.workers if w.ready}

    wait_until(are_there)


def for_each(processes, action):
    """The results for those processes that have not ended meanwhile."""
    results = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            results.append(action(process))
    return results


def visible_text(processes):
    """Their arguments and variables, as one text."""
    return " ".join(for_each(processes, lambda p: " ".join([*p.cmdline(), *p.environ().values()])))


def kill(pid):
    process = psutil.Process(pid)
    process.kill()
    wait_until(lambda: not system.is_running(process))


def client(address):
    return redis.Redis(address.host, address.port, password=address.password, protocol=2)


def master_key(cluster, name):
    return f"add-package:{cluster._address.cluster}:master:{cluster._queue.id}:{name}"


def python(code, **options):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


class OwnRedis(RedisServer):
    """A server that the user started."""

    def __init__(self, folder):
        self.address = new_address()
        self.url = f"redis://:{self.address.password}@{self.address}"
        self.client = client(self.address)
        # A server ends with the thread that started it.
        self._starter = ThreadPoolExecutor(1)
        super().__init__(self.address, folder)

    def start(self):
        self._starter.submit(super().start).result()
