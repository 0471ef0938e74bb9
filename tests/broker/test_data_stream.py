"""The data plane's encryption, and what its server tells strangers."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from add_package.broker.address import Address
from add_package.broker.data_plane import client, server
from add_package.broker.data_plane.follow_ups import FollowUps
from add_package.broker.data_plane.messages import Endpoint, Hello
from add_package.broker.data_plane.stream import SecureStream
from add_package.broker.roster import Worker
from add_package.broker.submission import Submission
from add_package.broker.worker_queue import Claim, WorkerQueue
from add_package.wire.blob import CHUNK_BYTES, Blob
from add_package.wire.signing import check_chunk, sign_chunk
from add_package.worker.probe import ProbeJob

SECRET = b"a recognisable text " * 50


@pytest.fixture
def tapped():
    """A sender, a reader, what the first has written since, and a way to feed the second."""
    (near, tap_in), (tap_out, far) = socket.socketpair(), socket.socketpair()
    with near, tap_in, tap_out, far, ThreadPoolExecutor(2) as threads:
        far.settimeout(10)
        ends = [
            threads.submit(SecureStream, end, b"key", is_server=end is far) for end in (near, far)
        ]
        tap_out.sendall(tap_in.recv(32))
        tap_in.sendall(tap_out.recv(32))
        yield *(end.result() for end in ends), lambda: tap_in.recv(1 << 16), tap_out.sendall


def test_a_watcher_reads_nothing_and_the_reader_everything(tapped):
    sender, reader, written, feed = tapped
    sender.send(Hello("worker"), [memoryview(SECRET), memoryview(b"!")])
    feed(data := written())
    assert b"recognisable" not in data and b"worker" not in data
    assert reader.read(Hello) == Hello("worker")
    reader.read_into(room := memoryview(bytearray(len(SECRET) + 1)))
    assert room == SECRET + b"!"


@pytest.mark.parametrize("harm", ["flipped", "replayed", "dropped", "reflected", "huge"])
def test_a_frame_that_was_tampered_with_ends_the_connection(tapped, harm):
    sender, reader, written, feed = tapped
    frames = []
    for _ in range(2):
        sender.send(Hello("worker"))
        frames.append(written())
    if harm == "replayed":
        feed(frames[0])
        reader.read(Hello)
    if harm == "reflected":  # The reader's own direction has another key.
        reader._sealer, reader._opener = reader._opener, reader._sealer
    flipped = frames[0][:6] + bytes([frames[0][6] ^ 1]) + frames[0][7:]
    feed({"flipped": flipped, "dropped": frames[1], "huge": b"\xff" * 9}.get(harm, frames[0]))
    with pytest.raises(ConnectionError):
        reader.read(Hello)


@pytest.fixture
def served():
    """A server on loopback with one open job, that job, and the cluster's address."""
    address, blob = Address("127.0.0.1", 1), Blob([os.urandom(CHUNK_BYTES), b"", b"end"])
    job = Submission(ProbeJob(blob.ref, False), [blob], shared=[Blob([b"x" * 9]).unhashed()])
    listener = socket.create_server(("127.0.0.1", 0))
    plane = server.DataServer(listener, address.key, {job.id: job}, FollowUps(None, None))
    yield plane, job, address
    plane.close()


def test_a_worker_gets_the_blobs_of_an_open_job_and_no_others(served):
    plane, job, address = served
    worker, refs = client.DataClient(address, "worker"), [blob.ref for blob in job.blobs]
    assert worker.get(plane.endpoint, job.id, refs) == {b.ref: b.join() for b in job.blobs}
    assert job.bytes_sent == sum(ref.size for ref in refs)
    assert worker.get(plane.endpoint, job.id, [Blob([b"another"]).ref]) == {}
    assert worker.get(plane.endpoint, "0" * 16 + "1", refs) == {}
    assert not worker.put(plane.endpoint, [("0" * 16 + "1", "token", job.inputs[0])])
    assert worker.put(plane.endpoint, [(job.id, "token", Blob([b"result"]))])
    assert (plane.take(job.id, "token"), plane.take(job.id, "token")) == (b"result", None)


def test_both_the_cluster_key_and_the_masters_secret_are_needed(served):
    plane, job, address = served
    other_secret = plane.endpoint._replace(secret=bytes(32))
    for known, endpoint in ((Address("127.0.0.1", 1), plane.endpoint), (address, other_secret)):
        stranger = client.DataClient(known, "stranger")
        assert stranger.get(endpoint, job.id, [job.inputs[0].ref]) == {}
        assert not stranger.put(endpoint, [(job.id, "token", Blob([b"forged"]))])
    assert job.bytes_sent == 0 and plane.take(job.id, "token") is None


def test_a_value_that_changes_after_it_was_hashed_is_not_taken(served):
    plane, job, address = served
    job.inputs = [blob := Blob([data := bytearray(100)])]
    ref, data[7] = blob.ref, 1
    worker = client.DataClient(address, "worker")
    assert worker.get(plane.endpoint, job.id, [ref]) == {}
    assert not worker.put(plane.endpoint, [(job.id, "token", blob)])


def test_a_port_that_a_firewall_drops_is_named_once_and_left_alone(served, monkeypatch, caplog):
    plane, job, address = served
    tries = []

    def connect(*place):
        tries.append(place)
        raise TimeoutError("timed out")

    monkeypatch.setattr(client.system, "connect", connect)
    worker = client.DataClient(address, "worker")
    assert not any(worker.put(plane.endpoint, [(job.id, "token", Blob([b"x"]))]) for _ in range(3))
    assert len(tries) == 1 and caplog.text.count(f"open TCP port {plane.endpoint.port}") == 1


def test_the_silence_of_a_master_that_has_ended_is_not_held_against_the_next(
    served, monkeypatch, caplog
):
    plane, job, address = served
    worker, result = client.DataClient(address, "worker"), [(job.id, "token", Blob([b"x"]))]
    assert worker.put(plane.endpoint, result)
    monkeypatch.setattr(client, "_IDLE_SECONDS", -1)
    connect = mock.Mock(side_effect=TimeoutError("timed out"))
    monkeypatch.setattr(client.system, "connect", connect)
    assert not any(worker.put(plane.endpoint, result) for _ in range(2))
    assert connect.call_count == 1 and "firewall" not in caplog.text
    worker.put(Endpoint(plane.endpoint.port, os.urandom(32)), result)
    assert connect.call_count == 2


@pytest.mark.parametrize("stalls_in", ["_greet", "_take_in"])
def test_a_port_that_accepts_and_then_stalls_is_left_alone_too(
    served, monkeypatch, caplog, stalls_in
):
    plane, job, address = served
    over, tries, connect = threading.Event(), [], client.system.connect
    monkeypatch.setattr(client, "_STALL_SECONDS", 0.3)
    monkeypatch.setattr(client.system, "connect", lambda *to: tries.append(to) or connect(*to))
    monkeypatch.setattr(plane, stalls_in, lambda *arguments: over.wait(60))
    worker = client.DataClient(address, "worker")
    assert not any(worker.put(plane.endpoint, [(job.id, "token", Blob([b"x"]))]) for _ in range(3))
    over.set()
    assert len(tries) == 1 and caplog.text.count("does not answer") == 1


def test_a_master_listens_only_for_another_computer_and_unless_it_is_told_not_to(monkeypatch):
    monkeypatch.setattr(server.system, "listen_to_network", lambda port: port)
    here, tunnelled, direct = (
        Worker("w", "h", 0, "cpu", "0", is_at_center=is_here, has_data_plane=can)
        for is_here, can in ((True, True), (False, False), (False, True))
    )
    assert server.listen_for([here, tunnelled]) is None
    assert server.listen_for([here, direct]) == 6391
    monkeypatch.setenv("ADD_PACKAGE_DATA_PLANE", "off")
    assert server.listen_for([here, direct]) is None


def test_in_redis_a_blob_without_a_hash_is_signed_chunk_by_chunk():
    blob, other = (Blob([bytes(CHUNK_BYTES) * 2]).unhashed() for _ in range(2))
    chunk = sign_chunk(b"key", blob, 0)
    assert check_chunk(b"key", blob.ref, 0, chunk) == blob.chunk(0)
    for key, ref, index, data in (
        (b"another", blob.ref, 0, chunk),
        (b"key", other.ref, 0, chunk),
        (b"key", blob.ref, 1, chunk),
        (b"key", blob.ref, 0, b"\1" + chunk[1:]),
        (b"key", blob.ref, 0, b""),
    ):
        assert not check_chunk(key, ref, index, data)


def test_a_result_that_goes_through_redis_is_always_named_by_its_hash():
    queue, data = mock.Mock(), os.urandom(CHUNK_BYTES)
    queue.connection.send.return_value = [0]
    claim = Claim("master", "abcd000000000001", "token")
    parts = WorkerQueue.upload(queue, claim, Blob([data]).unhashed())
    assert parts.ref == Blob([data]).ref
