"""Workers and Redis fail before, during and after an exchange of borders, and no number changes."""

import os
import signal
import threading
from functools import partial

import psutil
import pytest
import torch

import add_package as ap
from add_package.broker.border_queue import BorderChunk
from add_package.execution.exchange.band_runner import BandRunner
from add_package.execution.exchange.border_post import Inbox, Stream
from add_package.execution.exchange.messages import Attempt
from add_package.wire.blob import CHUNK_BYTES
from add_package.wire.tensors import decode, encode
from exchange_fixtures import deep_net, exchanging
from faults import before, kill_all
from in_process_cluster import Borders, InProcessCluster
from support import EXACT, check, client, kill, randn, wait_for_workers, wait_until

PASSES = pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
MOMENTS = pytest.mark.parametrize("moment", ["before", "during", "after"])


def run_deep(cluster):
    with exchanging(tiles=2):
        return check(deep_net(3, norm=True), cluster, randn(1, 3, 40, 24), split="space")


def at(monkeypatch, cluster, moment, is_backward, fault):
    """Calls `fault` with a worker's process, at a moment of one pass. The list says if it has.

    For "during", the other worker is held. This one then sends its first borders and waits for
    those that it lacks, and the fault comes once the master hears that it does.
    """
    processes = {worker.id: psutil.Process(worker.pid) for worker in cluster.workers()}
    victim, other = processes

    def in_pass(runner, this_pass, *_):
        return this_pass == is_backward

    def is_waiting(runner, submission, reply):
        is_its = submission.job.is_backward == is_backward and reply.worker_id == victim
        return is_its and reply.result.is_blocked and not submission.job.has_more

    def has_all_borders(runner, submission, reply):
        return submission.job.is_backward == is_backward and reply.result.is_done

    def strike():
        try:
            fault(processes[victim])
        finally:
            processes[other].resume()

    if moment == "before":
        return before(monkeypatch, BandRunner, "run", strike, in_pass)
    if moment == "after":  # Its reply is dropped with it.
        return drop_a_reply(monkeypatch, has_all_borders, lambda worker: fault(processes[worker]))
    before(monkeypatch, BandRunner, "run", processes[other].suspend, in_pass)
    return before(monkeypatch, BandRunner, "_note", strike, is_waiting)


def drop_a_reply(monkeypatch, when, fault):
    """Has one job seem never to have been answered, because of `fault` in its worker."""
    note, fired = BandRunner._note, []

    def dropping(runner, submission, reply):
        if fired or not when(runner, submission, reply):
            return note(runner, submission, reply)
        fired.append(fault(reply.worker_id))
        band = runner._bands[submission.job.band]
        band.in_flight.discard(submission)
        runner._submit(band)
        return iter(())

    monkeypatch.setattr(BandRunner, "_note", dropping)
    return fired


@PASSES
@MOMENTS
def test_a_killed_worker_changes_no_number(cluster, monkeypatch, pinned, moment, is_backward):
    fired = at(monkeypatch, cluster, moment, is_backward, lambda process: kill(process.pid))
    assert run_deep(cluster).retries > 0
    assert fired


@PASSES
@MOMENTS
def test_a_frozen_worker_changes_no_number(cluster, monkeypatch, moment, is_backward):
    frozen = []

    def freeze(process):
        frozen.append(process)
        process.suspend()

    fired = at(monkeypatch, cluster, moment, is_backward, freeze)
    try:
        assert run_deep(cluster).retries > 0
    finally:
        for process in frozen:
            if process.is_running():
                process.resume()
    assert fired
    run_deep(cluster)  # What it still had to do disturbs nothing.


def test_all_workers_can_die_between_the_passes(cluster, monkeypatch, pinned):
    fault = partial(kill_all, cluster)
    fired = before(monkeypatch, BandRunner, "run", fault, lambda _, is_backward, *rest: is_backward)
    assert run_deep(cluster).retries >= 2
    assert fired


@PASSES
def test_a_restart_of_redis_during_an_exchange_changes_no_number(
    own_redis, monkeypatch, pinned, is_backward
):
    def restart(_):
        own_redis.stop()
        own_redis.start()

    with ap.local(2, device="cpu", redis_url=own_redis.url) as cluster:
        wait_for_workers(cluster, 2)
        fired = at(monkeypatch, cluster, "during", is_backward, restart)
        run_deep(cluster)
    assert fired
    assert not own_redis.client.keys("*borders*")


@pytest.mark.parametrize("lost", [1, 7, 30, 55])
def test_a_lost_border_is_noticed(monkeypatch, pinned, lost):
    push, chunks = Borders.push, []

    def losing(queue, new):
        kept = [x for x in new if not x[1].data or chunks.append(x) or len(chunks) != lost]
        push(queue, kept)
        return [0] * len(new)

    monkeypatch.setattr(Borders, "push", losing)
    with InProcessCluster() as cluster:
        assert run_deep(cluster).retries > 0


@pytest.mark.skipif(os.name == "nt", reason="a signal to one thread is POSIX")
def test_ctrl_c_during_an_exchange_leaves_the_cluster_usable(
    cluster, ctrl_c_raises, monkeypatch, pinned
):
    main = threading.main_thread().ident
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        at(patch, cluster, "during", False, lambda _: signal.pthread_kill(main, signal.SIGINT))
        run_deep(cluster)
    assert run_deep(cluster).retries == 0


def test_a_forged_border_is_dropped(cluster, pinned):
    server = client(cluster._address)
    lists = [f"add-package:{cluster._address.cluster}:borders:{w.id}" for w in cluster.workers()]
    for name in lists:
        server.rpush(name, b"", b"\xc1 not msgpack")
    assert run_deep(cluster).retries == 0
    wait_until(lambda: not server.exists(*lists))


def test_a_stream_arrives_once_and_whole_however_often_its_chunks_do():
    stream, inbox = Stream(BorderChunk("m", b"r", "", "s", 4, 0, b""), memory=1000), Inbox()
    messages = [torch.randn(size) for size in (3, CHUNK_BYTES // 3, 0, 5)]
    stream.address(Attempt("worker", "attempt"))
    for message in messages:
        stream.append(encode(message))
    while found := stream.next_chunk():
        inbox.add(found[1])
        inbox.add(found[1])
        stream.note_sent(found[1])
    torch.testing.assert_close([decode(data) for _, data in inbox.messages], messages, **EXACT)
    assert not inbox.broken
