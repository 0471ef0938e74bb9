"""Whoever can write to Redis, but lacks the cluster key, runs no code; and no decoder trips."""

import contextlib
import struct
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from msgspec import Raw, structs

import add_package as ap
from add_package.broker import roster
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection
from add_package.broker.keys import PROTOCOL, chunk_field
from add_package.broker.messages import (
    PART,
    PART_HEADER,
    Done,
    JobRecord,
    Times,
    WorkerMessage,
    to_master,
    to_worker,
)
from add_package.cluster import host_list
from add_package.errors import BadOption, Malformed
from add_package.tasks.messages import TaskJob, TaskResult
from add_package.tiling.exchange.stages import Exchange
from add_package.tiling.program import Program
from add_package.wire import pickling
from add_package.wire.limits import RECORD_BYTES
from add_package.wire.packing import pack, unpack
from add_package.wire.signing import new_id, seal, unseal
from add_package.wire.tensors import decode, encode
from support import client, master_key, wait_until
from task_fixtures import hold, note, release, runs, unheard_of


class Trap:
    """Unpickling it leaves a trace."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return note, (self.folder, "trap")


def test_forged_jobs_results_and_payloads_run_nothing(cluster, master, tmp_path):
    server, queue = client(master._address), master._queue
    held = [master.submit(unheard_of(hold), tmp_path, name) for name in "ab"]
    wait_until(lambda: runs(tmp_path, "a") and runs(tmp_path, "b"))
    # An earlier test's master may still hold Redis's budget. Without a share, nothing is stored.
    wait_until(lambda: queue._jobs.blobs.granted > 1 << 20)
    queued = master.submit(len, bytes(50_000))
    wait_until(lambda: len(queue._jobs.sent) == 3)
    running, _, waiting = queue._jobs.by_id.values()
    lane, key = master_key(master, waiting.lane), master._address.key
    (record,) = wait_until(lambda: server.lrange(lane, 0, -1))

    trap = pickling.dumps(((Trap(tmp_path),), {})).snapshot()
    digest, size = waiting.inputs[0].ref
    # Zero means that the chunk was there, and has been replaced.
    chunk = trap.chunk(0).ljust(size)
    assert server.hset(master_key(master, "blobs"), chunk_field(digest, 0), chunk) == 0
    real = unseal(key, to_worker(queue.id), record, JobRecord)[1]
    job = unpack(real.job, TaskJob)
    job = structs.replace(job, arguments=trap.ref, own=[trap.ref, job.function])
    forged = JobRecord(Raw(pack(job)), real.inline | {trap.ref.digest: trap.chunk(0)})
    _, _, signature, _ = unpack(record)
    forgeries = [
        seal(b"a guess", to_worker(queue.id), new_id(), forged),
        pack([1, waiting.id, signature, pack(forged)]),
        seal(key, to_worker(cluster._queue.id), new_id(), forged),
    ]
    server.lpush(lane, *forgeries)
    done = Done(Raw(pack(TaskResult(None, None))), Times(*[0.0] * 6), trap.chunk(0))
    answer = WorkerMessage(new_id(), "x", new_id(), done)
    server.rpush(
        master_key(master, "inbox"),
        seal(b"a guess", to_master(queue.id), running.id, answer),
        record,
        PART_HEADER.pack(PART, new_id().encode(), 0) + trap.chunk(0),
    )
    release(tmp_path)
    assert [future.result() for future in (*held, queued)] == ["a", "b", 50_000]
    assert runs(tmp_path, "trap") == []
    rejected = f"add-package:{master._address.cluster}:rejected"
    assert len(server.lrange(rejected, 0, -1)) >= 1


def test_a_wrong_key_and_another_protocol_are_named(own_redis, monkeypatch):
    address = own_redis.address
    with pytest.raises(ap.Error, match="is not the key of the cluster"):
        ap.connect(address.url().replace(address.key.hex(), bytes(24).hex()))
    stranger = roster.Worker("old-0", "old", 1, "cpu", new_id(), ready=True, protocol=PROTOCOL - 1)
    with contextlib.closing(RedisConnection(address)) as connection:
        roster.heartbeat(connection, [stranger])
    monkeypatch.setenv("ADD_PACKAGE_WAIT", "0")
    with ap.connect(address.url()) as cluster, pytest.raises(ap.NoWorkers, match="old-0 speaks"):
        cluster.submit(int).result()


def test_what_is_beyond_the_limits_is_refused(cluster, monkeypatch):
    for record in (bytes(RECORD_BYTES + 1), b"\x91" * 100_000, b"\xdd\x00\x10\x00\x00" * 500_000):
        with pytest.raises(Malformed):
            unseal(b"key", "context", record)
    with pytest.raises(ap.Error, match="over 4096 characters"):
        ap.connect("redis://" + "a" * 5000)
    monkeypatch.setattr(pickling, "PAYLOAD_BYTES", 1 << 20)
    with pytest.raises(ap.Error, match=r"Argument 1 of len.* beyond the limit"):
        cluster.submit(len, np.ones(1 << 20)).result()


@st.composite
def damaged(draw, whole):
    data = bytearray(whole)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 4))] = draw(st.binary(max_size=4))
    return bytes(data)


RECORD = seal(b"key", "context", "0" * 16, {"kind": "tile", "body": {"a": [1, 2]}})
TENSORS = bytes(encode({1: torch.ones(2, 3), 2: [torch.float64, torch.ones(0)]}).join())
URL = replace(Address("host", 1, "secret", key=b"k"), tls=True, pin="ab").url()
HOSTS = b"ada@one:22 workers=2 devices=cuda:0 python='/a b/python'\n[::1]:2 slots=4 # c\n"
PLAIN = st.recursive(
    st.none() | st.integers(-2, 2**40) | st.sampled_from(["conv", "input", torch.float32]),
    lambda inner: st.lists(inner, max_size=6).map(tuple),
)


@given(damaged(RECORD))
def test_a_damaged_record_is_malformed(data):
    with contextlib.suppress(Malformed):
        assert unseal(b"key", "context", data) == unseal(b"key", "context", RECORD)


def payload(header):
    return struct.pack("<I", len(header)) + header + bytes(200)


@given(damaged(TENSORS))
@example(payload(b"\x81\x80\x01"))
def test_damaged_tensors_decode_or_are_malformed(data):
    with contextlib.suppress(Malformed):
        repr(decode(memoryview(bytearray(data))))


@given(PLAIN | st.tuples(st.lists(st.tuples(*[PLAIN] * 6)).map(tuple), *[PLAIN] * 5))
def test_any_data_is_a_program_or_malformed(data):
    with contextlib.suppress(Malformed):
        assert Program.from_data(data).stages


@given(PLAIN | st.tuples(PLAIN, st.lists(st.tuples(*[PLAIN] * 3)).map(tuple), PLAIN))
def test_any_data_is_a_run_in_stages_or_malformed(data):
    with contextlib.suppress(Malformed):
        assert Exchange.from_data(data).stages


@given(damaged(URL.encode()))
@example(URL.encode().replace(b"secret", b"\xd8"))
def test_a_damaged_invitation_is_refused_without_showing_its_secrets(data):
    try:
        address = Address.of_cluster(data.decode(errors="surrogateescape"))
    except BadOption as error:
        assert ":secret@" not in str(error)
    else:
        assert Address.of_cluster(address.url()).key == b"k"


@given(damaged(HOSTS))
@example(b"one key=~nobody-here/key")
def test_a_damaged_host_list_is_read_or_refused(tmp_path_factory, data):
    file = tmp_path_factory.getbasetemp() / "hosts.txt"
    file.write_bytes(data)
    with contextlib.suppress(BadOption):
        assert all(host.host for host in host_list.read_hosts([], file))
