"""How a host's connections follow a center that moves. Loopback addresses stand for networks."""

import contextlib
import hashlib
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest

from add_package import system
from add_package.broker import discovery, hosts, route
from add_package.broker.address import Address
from add_package.broker.connection import RedisConnection, open_socket
from add_package.broker.keys import LEASE_MS
from add_package.broker.route import Route, read_route, write_route
from add_package.cluster.center.attendance import Attendance
from add_package.cluster.center.redis_endpoint import write_certificate
from add_package.worker import center_tracker
from add_package.worker.center_tracker import CenterTracker, can_follow
from support import wait_until


class TlsServer:
    def __init__(self, file, host="127.0.0.1", port=0):
        pin, self._context = write_certificate(file), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(file)
        self.listener = socket.create_server((host, port))
        self.listener.settimeout(60)
        self.address = Address(host, self.listener.getsockname()[1], tls=True, pin=pin)

    def accept(self):
        return self._context.wrap_socket(self.listener.accept()[0], server_side=True)


@pytest.fixture
def link(tmp_path, monkeypatch):
    """A socket that follows a route file, the other end of it, and that file."""
    monkeypatch.setattr(route, "_LOOK_SECONDS", 0.002)
    server, file = TlsServer(tmp_path / "certificate"), str(tmp_path / "route.json")
    with server.listener, ThreadPoolExecutor(1) as pool:
        accepted = pool.submit(server.accept)
        address = replace(server.address, route_file=file)
        with open_socket(address, 200) as near, accepted.result() as far:
            yield near, far, file


def test_waiting_in_turns_loses_no_byte_and_keeps_the_timeout(link, monkeypatch):
    (near, far, _), looks = link, []
    monkeypatch.setattr(route, "read_route", looks.append)
    data = hashlib.shake_128().digest(32 << 20)
    with ThreadPoolExecutor(1) as pool, far.makefile("rb") as stream:
        sent = pool.submit(near.sendall, data)
        wait_until(lambda: len(looks) > 5)
        assert stream.read(len(data)) == data
        sent.result()
    near.settimeout(0.05)
    with pytest.raises(TimeoutError):
        near.recv(1)


@pytest.mark.parametrize("wait", [lambda s: s.recv(1), lambda s: s.sendall(bytes(64 << 20))])
def test_a_new_route_ends_a_wait_long_before_its_timeout(link, wait):
    near, _, file = link
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(wait, near)
        write_route(file, Route("127.0.0.9", "127.0.0.9", "127.0.0.1"))
        assert isinstance(waiting.exception(60), route.RouteChanged)


@pytest.mark.skipif(sys.platform != "linux", reason="needs several loopback addresses")
def test_an_announcement_counts_only_where_the_pinned_certificate_answers(tmp_path, monkeypatch):
    center = TlsServer(tmp_path / "center", "127.0.0.2")
    impostor = TlsServer(tmp_path / "impostor", "127.0.0.3", center.address.port)
    file = str(tmp_path / "route.json")
    address = replace(center.address, host="127.0.0.4", route_file=file)

    def find(seconds, is_wanted):
        for host in ("127.0.0.3", "127.0.0.2"):
            yield discovery.Announcement(address.cluster, (host,), 0)

    monkeypatch.setattr(discovery, "find", find)
    monkeypatch.setattr(center_tracker, "_SILENCE_SECONDS", 0)
    monkeypatch.setattr(center_tracker, "_CONNECT_SECONDS", 60)
    with center.listener, impostor.listener, contextlib.closing(tracker := CenterTracker(address)):
        with contextlib.suppress(OSError), impostor.accept() as connection:
            assert connection.recv(1) == b""
        assert read_route(file) is None
        with contextlib.suppress(OSError):
            center.accept().close()
        assert wait_until(lambda: read_route(file)).host == "127.0.0.2"
    wait_until(lambda: not tracker._thread.is_alive())  # It must not outlive the stand-in for mDNS.


def test_a_center_on_this_computer_or_without_a_pin_is_never_looked_for():
    pinned = Address("192.0.2.77", 6390, tls=True, pin="ab" * 32)
    assert can_follow(pinned)
    assert not can_follow(replace(pinned, pin=None))
    for host in ("localhost", "127.0.1.1", *system.own_addresses()):
        assert not can_follow(replace(pinned, host=host))


def test_a_silent_host_still_belongs_and_one_that_left_does_not(own_redis):
    connection = RedisConnection(own_redis.address)
    attendance = Attendance(connection)

    def belongs(host, **options):
        hosts.heartbeat(connection, host, [], **options)
        attendance.update()
        return attendance.has_followers

    laptop = hosts.Host("laptop", "1" * 16, "direct", follows_center=True)
    assert not belongs(hosts.Host("same-computer", "0" * 16, "direct"))
    assert belongs(laptop)
    now, ends = hosts.read_leases(connection)
    assert 0 < ends[laptop.id] - now <= LEASE_MS / 1000
    connection.call("ZREM", connection.keys("hosts"), laptop.id)
    for silence, missed in ((1, True), (4000, False)):
        with mock.patch.object(hosts, "read_leases", return_value=(ends[laptop.id] + silence, {})):
            attendance.update()
        assert attendance.has_followers and ("laptop" in attendance.missed) == missed

    restarted = replace(laptop, id="2" * 16)
    assert belongs(restarted)
    assert not belongs(restarted, leaving=True)
    assert "laptop" not in attendance.missed
