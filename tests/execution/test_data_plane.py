"""Tiles, tasks and faults with real workers, whose master serves them past Redis."""

import copy
import gc
import socket
import threading
import time
import weakref
from itertools import pairwise

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.broker.blob_store import BlobStore
from add_package.broker.data_plane import server
from add_package.broker.data_plane.follow_ups import FollowUps
from add_package.broker.data_plane.stream import hang_up
from add_package.execution import stage_runner
from add_package.execution.lineage import Lineage
from add_package.planning.profiler import Profiler
from faults import at_phase, before
from fixed_profiler import FixedProfiler
from support import EXACT, SPLITS, check, conv, kill, randn, randomize, wait_until


@pytest.fixture
def plane(cluster, monkeypatch, dealt):
    """A master whose data plane listens on loopback. Older ones, which tests share, do not."""
    older = set(threading.enumerate()) - {threading.current_thread()}

    def listen(workers):
        return (
            None if threading.current_thread() in older else socket.create_server(("127.0.0.1", 0))
        )

    monkeypatch.setattr(server, "listen_for", listen)
    with ap.connect(cluster._address.url()) as master:
        yield master
    assert not cluster._queue.data_server


@pytest.fixture
def traffic(monkeypatch):
    """Lists the blobs that are uploaded to Redis, and the follow-ups that are answered."""
    seen = {"uploads": [], "follow-ups": []}
    before(monkeypatch, BlobStore, "_add", None, lambda *a: seen["uploads"].append(a[1]))
    before(monkeypatch, FollowUps, "_receive", None, lambda *a: seen["follow-ups"].append(a[1]))
    return seen


def normalised_network():
    """It has three barriers, and weights that are worth jobs of their own."""
    widths, layers = (3, 8, 160, 160), []
    for inputs, outputs in pairwise(widths):
        layers += [conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU()]
    return randomize(nn.Sequential(*layers, conv(160, 2)).double())


def connected(master):
    """Makes calls until both workers take follow-ups."""

    def call():
        check(normalised_network(), master, randn(2, 3, 4, 4), split="batch")
        return len(streams(master)) == 2

    wait_until(call)
    return master


def streams(master):
    return master._queue._follow_ups._streams


@pytest.mark.parametrize("split", SPLITS)
def test_training_is_exact_and_no_blob_goes_through_redis(plane, traffic, split, fused):
    model, x = normalised_network(), randn(4, 3, 32, 32)
    twin = copy.deepcopy(model)
    fast = ap.distribute(twin, connected(plane), split=split)
    for each in (model, fast):
        optimizer = torch.optim.SGD(each.parameters(), 0.01)
        for _ in range(3):  # From the second step on, the weights have no hashes.
            optimizer.zero_grad()
            each(x).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), **EXACT)
    assert [p.grad.stride() for p in twin.parameters()] == [p.stride() for p in model.parameters()]
    assert fast.last_run.remote_fraction == 1 and len(fast.last_run.jobs_by_worker) == 2
    assert traffic["follow-ups"] and not traffic["uploads"]


def test_the_weights_of_earlier_steps_go_without_the_garbage_collector(master, dealt, monkeypatch):
    model, copies = normalised_network(), []
    fast, optimizer = (
        ap.distribute(model, master, split="batch"),
        torch.optim.SGD(model.parameters()),
    )
    before(
        monkeypatch,
        Lineage,
        "preload_job",
        None,
        lambda lineage, _, tile, __: copies.extend(
            map(weakref.ref, lineage.weights[tile].blobs.values())
        ),
    )

    def step():
        fast(randn(4, 3, 8, 8)).square().mean().backward()
        optimizer.step()

    gc.disable()
    try:
        step()
        first = [blob for blob in copies if blob() and blob().size > 10_000]
        step()
        assert first
        wait_until(lambda: not any(blob() for blob in first))
    finally:
        gc.enable()


def test_large_arguments_results_and_stored_values_of_tasks_take_it_too(plane, traffic):
    x = np.random.default_rng(0).random(500_000)
    stored = plane.put(x * 2)
    results = list(plane.map(np.add, [x, x + 1], [stored] * 2))
    np.testing.assert_array_equal(results, [x + x * 2, x + 1 + x * 2])
    # These are quick enough to be claimed in batches, whose values travel together.
    rows = x[:, None][:3000] + np.arange(300)
    np.testing.assert_array_equal(list(plane.map(np.negative, rows.T)), -rows.T)
    assert not traffic["uploads"]


@pytest.mark.parametrize("phase", [1, 3, 4, 6])
@pytest.mark.parametrize("fault", ["connections broken", "server gone", "worker killed"])
def test_a_fault_at_any_phase_changes_no_number(plane, monkeypatch, traffic, fault, phase):
    data_server = connected(plane)._queue.data_server

    def harm():
        if fault == "worker killed":
            kill(plane.workers()[0].pid)
        elif fault == "server gone":
            data_server.close()
        for connection in list(data_server._sockets) if fault == "connections broken" else ():
            if not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                hang_up(connection)

    fired = at_phase(monkeypatch, phase, harm)
    check(normalised_network(), plane, randn(4, 3, 32, 32), split="batch")
    assert fired
    if fault == "server gone":  # The master has learnt that it must upload again.
        check(normalised_network(), plane, randn(4, 3, 32, 32), split="batch")
        assert traffic["uploads"]


def test_a_follow_up_that_a_frozen_worker_holds_goes_to_another(plane, monkeypatch):
    frozen = psutil.Process(connected(plane).workers()[0].pid)
    monkeypatch.setattr(FixedProfiler, "straggler_seconds", Profiler.straggler_seconds)
    monkeypatch.setattr(stage_runner, "_LONGEST_PHASE_SECONDS", 0.1)
    fired = at_phase(monkeypatch, 2, frozen.suspend)
    try:
        assert check(normalised_network(), plane, randn(4, 3, 16, 16), split="batch").retries
    finally:
        kill(frozen.pid)
    assert fired


def test_a_follow_up_does_not_wait_behind_a_task(plane, monkeypatch, tmp_path):
    def hold(started, end):
        started.touch()
        while not end.exists():
            time.sleep(0.01)

    def start_task():
        future = plane.submit(hold, tmp_path / "started", tmp_path / "end")
        wait_until((tmp_path / "started").exists)
        return future

    connected(plane)
    fired = at_phase(monkeypatch, 2, start_task)
    try:
        check(normalised_network(), plane, randn(4, 3, 16, 16), split="batch")
        assert not fired[0].done()
    finally:
        (tmp_path / "end").touch()
    fired[0].result()


def test_closing_the_master_closes_its_port(plane):
    port = plane._queue.data_server.endpoint.port
    connected(plane).shutdown()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port), 5)


def test_a_switch_that_is_neither_on_nor_off_is_refused(cluster, monkeypatch):
    monkeypatch.setenv("ADD_PACKAGE_DATA_PLANE", "0")
    with pytest.raises(ap.Error, match=r"ADD_PACKAGE_DATA_PLANE is '0'.*Set it to on or off"):
        ap.connect(cluster._address.url())
