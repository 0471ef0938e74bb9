"""Functions, values and exceptions reach the other side as they were."""

import collections
import dataclasses
import datetime
import enum
import errno
import fractions
import hashlib
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import add_package as ap
from add_package.wire import pickling
from support import client, conv, traced_memory, wait_until
from task_fixtures import identity, meet, square

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED")


class Tagged(torch.Tensor):
    pass


def bytes_through(cluster):
    stats = client(cluster._address).info("stats")
    return np.array([stats["total_net_input_bytes"], stats["total_net_output_bytes"]])


@pytest.fixture(params=["through files", "through Redis"])
def either(request, cluster, master):
    return cluster if request.param == "through files" else master


def test_values_keep_their_types(either):
    values = [
        (1, [2, {3: {4}}], frozenset("a"), 1 << 100, 1j, "é\ud800", range(3)),
        Point(1, 2),
        Colour.RED,
        fractions.Fraction(1, 3),
        datetime.datetime.now(datetime.UTC),
        Path("x"),
        collections.OrderedDict(a=1),
        np.float32(1.5),
        os.urandom(1 << 20),
        bytearray(os.urandom(1 << 20)),
    ]
    back = list(either.map(identity, values))
    assert back == values
    assert list(map(type, back)) == list(map(type, values))


@pytest.mark.parametrize("side", [3, 300])
def test_arrays_and_tensors_arrive_equal_and_writable_at_any_depth(either, side):
    array, tensor = np.random.rand(side, side), torch.randn(2, 3, side, side)
    frozen = array.copy()
    frozen.flags.writeable = False
    parameter = torch.nn.Parameter(tensor)
    parameter.note = "kept"
    arrays = [array, array.T, array[::2, ::-1], frozen, array.astype(">i4"), array[:0]]
    arrays += [np.broadcast_to(1.0, (side, side)), array.astype("M8[s]"), array.astype(object)]
    tensors = [tensor, tensor[:, 1, ::2], tensor.bfloat16(), tensor > 0, tensor[:0], tensor.sum()]
    tensors += [tensor.to(memory_format=torch.channels_last), parameter, parameter * 2]
    tensors += [tensor.as_subclass(Tagged)[0], torch.eye(3).to_sparse(), (tensor * 1j).conj()]

    def check(nested):
        ((got_arrays, got_tensors),) = nested["deep"]
        assert all(x.flags.writeable for x in got_arrays)
        return got_arrays, got_tensors

    got_arrays, got_tensors = either.submit(check, {"deep": [(arrays, tensors)]}).result()
    for got, sent in zip(got_arrays, arrays, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable
    for got, sent in zip(got_tensors, tensors, strict=True):
        torch.testing.assert_close(got, sent, rtol=0, atol=0)
        assert (type(got), got.requires_grad) == (type(sent), sent.requires_grad)
    assert got_tensors[6].stride() == tensors[6].stride()
    assert got_tensors[7].note == "kept"


def test_large_arrays_are_not_copied_and_a_view_leaves_its_base_behind():
    array, tensor = np.ones(4 << 20), torch.ones(8 << 20)
    with traced_memory() as peak:
        pickled = pickling.dumps({"a": [array], "t": (tensor,)})
        assert peak() < 1 << 20
    back = pickling.loads(data := pickled.snapshot().join())
    assert np.shares_memory(back["a"][0], np.asarray(data))
    assert np.shares_memory(back["t"][0].numpy(), np.asarray(data))
    assert pickling.dumps([array[:9], tensor[:9], array[::100_000], tensor[::100_000]]).size < 2000


def test_a_task_gets_the_values_of_the_moment_of_submit_and_shares_none(either):
    small, large, seen = [0], np.zeros(1 << 16), []
    stored = either.put(large)

    def spoil(small, large, stored):
        seen.append(1)
        stored += 1
        return small[0], large[0], stored[0], len(seen)

    pending = []
    for number in range(8):
        small[0] = large[:] = number
        pending.append(either.submit(spoil, small, large, stored))
    assert [future.result() for future in pending] == [(n, n, 1, 1) for n in range(8)]


def test_only_a_private_clusters_large_arguments_bypass_redis(cluster, master):
    array = np.random.rand(1 << 20)
    for executor, passes_redis in ((cluster, False), (master, True)):
        before = bytes_through(cluster)
        assert executor.submit(np.sum, array).result() == array.sum()
        assert ((bytes_through(cluster) - before)[0] > array.nbytes) == passes_redis


def test_a_stored_value_and_a_large_function_cross_once_per_host_and_are_freed(master, tmp_path):
    value, captured = np.random.rand(1 << 20), np.random.rand(1 << 20)
    stored = master.put(value)
    nested = master.put({"inner": [stored]})

    def total(direct, within):
        meet(tmp_path, 2)
        return os.getpid(), direct.sum() + within[0]["inner"][0].sum() + captured.sum()

    before = bytes_through(master)
    answers = [f.result() for f in [master.submit(total, stored, [nested]) for _ in range(30)]]
    assert {answer for _, answer in answers} == {2 * value.sum() + captured.sum()}
    assert len({pid for pid, _ in answers}) == 2
    assert all(bytes_through(master) - before < 1.3 * (value.nbytes + captured.nbytes))
    name = f"add-package-*/*-{stored._blob.ref.digest.hex()}"
    (file,) = Path(tempfile.gettempdir()).glob(name)
    stored = nested = None
    wait_until(lambda: not file.exists())
    assert master._queue._jobs.blobs.stored < 1.3 * captured.nbytes
    with pytest.raises(pickle.PicklingError, match="only go to a task"):
        pickle.dumps(master.put(1))


def test_a_result_of_600_mb_arrives(master):
    def make():
        return np.arange(75_000_000)

    result = master.submit(make).result()
    assert result.nbytes == 600_000_000
    assert hashlib.sha1(result).digest() == hashlib.sha1(make()).digest()


class Picky(Exception):
    def __init__(self, code, *, detail):
        super().__init__(f"code {code}")
        self.detail = detail


class Missing(FileNotFoundError):
    def __init__(self, path):
        super().__init__(errno.ENOENT, "gone", path)


@dataclasses.dataclass
class Slotted(Exception):
    __slots__ = ["count"]
    count: int


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("k"),
        lambda: SystemExit(3),
        lambda: KeyboardInterrupt(),
        lambda: StopIteration(1),
        lambda: Picky(7, detail=[1]),
        lambda: Missing("file"),
        lambda: Slotted(2),
        lambda: subprocess.CalledProcessError(2, "ls"),
        lambda: ExceptionGroup("both", [ValueError(1), Picky(1, detail=2)]),
    ],
)
def test_an_exception_comes_back_as_itself_with_the_remote_traceback(cluster, make):
    def failing_task():
        raise make()

    error, expected = cluster.submit(failing_task).exception(), make()
    assert (type(error), str(error), vars(error)) == (type(expected), str(expected), vars(expected))
    assert "on worker " in str(error.__cause__)
    assert re.search(r"in failing_task\n[ |]+raise make", str(error.__cause__))


def test_what_cannot_travel_fails_its_own_task_and_is_named(cluster):
    class Unloadable:
        def __reduce__(self):
            return int, ("x",)

    def raise_with_a_lock():
        raise Picky(7, detail=threading.Lock())

    lock, deep = threading.Lock(), []
    for _ in range(100_000):
        deep = [deep]
    failures = {
        "Argument 2 of max, of type lock": cluster.submit(max, 1, lock),
        "Argument 'key' of max, of type generator": cluster.submit(max, key=(x for x in "a")),
        "The function <lambda> of line .* '_thread.lock'": cluster.submit(lambda: lock),
        "Flatten it": cluster.submit(len, deep),
        r"result, of type lock, cannot be pickled on \S+-\d": cluster.submit(threading.Lock),
        r"Worker \S+ cannot unpickle a task: ValueError": cluster.submit(id, Unloadable()),
        "its result cannot be unpickled here: ValueError": cluster.submit(Unloadable),
    }
    for message, future in failures.items():
        with pytest.raises(ap.Error, match=message):
            future.result()
    with pytest.raises(Picky, match="code 7"):
        cluster.submit(raise_with_a_lock).result()
    with pytest.raises(TypeError, match=r"Write submit\(f, x\)"):
        cluster.submit(square(2))
    assert cluster.submit(square, 3).result() == 9


def test_another_python_runs_tiles_and_modules_but_is_refused_bytecode(
    cluster, master, monkeypatch
):
    monkeypatch.setattr("add_package.tasks.task_codec.PYTHON", "3.99")
    ours = "{}.{}".format(*sys.version_info)
    with pytest.raises(ap.Error, match=f"bytecode of Python 3.99, and .* has Python {ours}"):
        master.submit(lambda: 1).result()
    with pytest.raises(ap.Error, match=f"bytecode of Python {ours}, and this is Python 3.99"):
        master.submit(eval, "lambda: 1").result()
    assert master.submit(square, 3).result() == 9
    assert ap.verify(ap.distribute(conv(), master, split="batch"), torch.ones(2, 3, 4, 4).double())


def test_what_a_task_prints_reaches_the_logs(center):
    center.run("up", "--workers-per-host", 1)
    with ap.connect() as cluster:
        cluster.submit(print, "a word from a task: é", end="\n").result()
        cluster.submit(os.write, 2, b"and one from C\n").result()
    wait_until(lambda: "and one from C" in center.run("logs")[0])
    assert "-0: a word from a task: é" in center.run("logs")[0]
