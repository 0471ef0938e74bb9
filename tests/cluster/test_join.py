"""Codes, pairing and `join`, over loopback. test_join_network.py has what needs a network."""

import contextlib
import os
import random
import re
import shlex
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import psutil
import pytest

from add_package import cli
from add_package.broker.address import Address
from add_package.broker.keys import PROTOCOL
from add_package.cluster import state
from add_package.cluster.center import control
from add_package.cluster.commands import center_search
from add_package.cluster.pairing import client, messages, server
from add_package.cluster.pairing.code import ALPHABET, Code
from add_package.cluster.pairing.keys import KeyExchange, SessionKey
from add_package.cluster.pairing.messages import (
    Admission,
    Channel,
    Inquiry,
    KeyShare,
    Proof,
    Refusal,
    Status,
    Welcome,
)
from add_package.cluster.pairing.server import TRIES, PairingServer
from add_package.cluster.ports import REDIS_PORTS
from add_package.errors import BadOption
from add_package.wire.packing import pack
from center_fixture import COMMAND, NO_DISCOVERY, hosts_that_compute
from support import for_each, visible_text, wait_until

ADDRESS = Address("127.0.0.1", 6390, "password", tls=True, pin="ab" * 32)


class Inviting:
    """A center's end of pairing, on loopback, with an open code."""

    def __init__(self):
        self.server = PairingServer(ADDRESS.cluster)
        self.invite(600)

    def invite(self, seconds):
        self.code, self.port = self.server.open(ADDRESS, seconds, public=False)
        return self.code

    @property
    def wrong(self):
        return Code(self.code.symbols[:-1] + ("A" if self.code.symbols[-1] != "A" else "C"))

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), 60)

    def prove(self, code):
        return client.prove("127.0.0.1", self.port, code)

    def begin(self, code, cleanup):
        """Exchanges shares. Returns the channel, and the key that the code gives."""
        channel = Channel(cleanup.enter_context(self.connect()), 60)
        exchange = KeyExchange(code, is_center=False)
        channel.send(exchange.share)
        return channel, exchange.finish(channel.receive(KeyShare))


@pytest.fixture(autouse=True)
def no_discovery(monkeypatch):
    for name, value in NO_DISCOVERY.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def inviting():
    inviting = Inviting()
    yield inviting
    inviting.server.close()


@pytest.fixture
def refusal(capsys):
    """Runs a `join` that must fail, and returns its message."""

    def join(code, port, exit_code=1):
        assert cli.main(["join", str(code), "--address", f"127.0.0.1:{port}"]) == exit_code
        return capsys.readouterr().err

    return join


@contextlib.contextmanager
def impostor(*replies):
    """Answers each connection by the next function, which is given its socket. Gives the port."""

    def serve():
        for reply in replies:
            with listener.accept()[0] as connection:
                reply(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]


def claims_the_code(connection):
    channel = Channel(connection, 60)
    channel.receive(Inquiry)
    channel.send(Status("open", "0" * 8, "impostor", "0.1.0", PROTOCOL))


def frame(body, version=messages.VERSION):
    return struct.pack("!6sBH", b"APJOIN", version, len(body)) + body


@pytest.mark.skipif(os.name == "nt", reason="needs a pty")
def test_a_terminal_shows_the_long_line_only_on_request(center):
    import pexpect

    def shown(*options):
        command = shlex.join([*COMMAND, "invite", "--address", "127.0.0.1", *options])
        return pexpect.run(command, env=os.environ | center.env, timeout=120).decode()

    center.up()
    invitation = center.json("invite", "--address", "127.0.0.1")
    short, long = shown(), shown("--line")
    assert all(f"add-package join {invitation['code']}" in text for text in (short, long))
    assert "invite --line" in short and "python -c" not in short
    assert invitation["line"] in long


def test_status_and_doctor_name_a_joined_computer_that_has_died(center):
    center.up()
    url = center.json("invite", "--address", "127.0.0.1")["url"]

    def join():
        laptop = center.start("worker", url, "--workers", 1, "--device", "cpu", "--name", "ada")
        wait_until(lambda: "ada" in {w["host"] for w in center.json("status")["workers"]}, 180)
        return laptop

    with join() as laptop:
        laptop.kill()
    wait_until(lambda: center.json("status")["lost"].keys() == {"ada"}, 60)
    assert re.search("ada is lost: .* run `add-package join` there again", center.run("status")[0])
    assert "its window was closed" in " ".join(center.run("doctor")[0].split())
    with join() as laptop:
        lost = center.json("status")["lost"]
        center.run("down")
        laptop.communicate(timeout=60)
    assert lost == {}


def test_one_command_on_the_center_and_one_on_each_laptop_make_a_cluster(center, dealt):
    line, shown = center.run("invite", "--address", "127.0.0.1")
    assert re.fullmatch('python -c ".*"\n', line) and "has started one" in shown
    code = re.search(r"add-package join (\S+)", shown)[1]
    again = center.json("invite", "--address", "127.0.0.1")
    assert (again["code"], again["line"], again["notes"]) == (code, line.strip(), [])

    # Whatever else listens on this machine is left alone, so the port is named.
    listening = [s.laddr for s in control.processes()[0].net_connections() if s.status == "LISTEN"]
    ((host, port),) = [
        place for place in listening if place.ip == "127.0.0.1" and place.port in REDIS_PORTS
    ]
    options = "--address", f"{host}:{port}", "--workers", 1, "--device", "cpu", "--name"
    laptops = [
        center.start("join", code, *options, "ada"),
        center.start("join", *code.lower().split("-"), *options, "bob"),
    ]
    wait_until(lambda: {"ada", "bob"} < {w["host"] for w in center.json("status")["workers"]}, 180)
    assert {"ada", "bob"} < hosts_that_compute()
    assert not [
        connection
        for connection in chain(*for_each(center.processes(), psutil.Process.net_connections))
        if connection.type == socket.SOCK_DGRAM
    ]

    secrets = code, Code.parse(code).symbols, center.address.password, center.address.key.hex()
    started_by_us = filter(
        None, for_each(center.processes(), lambda p: "join" not in p.cmdline() and p)
    )
    texts = [visible_text(started_by_us), center.run("logs")[0], control.log_file().read_text()]
    assert code not in state.path().read_text()
    center.run("down")
    texts += [laptop.communicate(timeout=60)[1] for laptop in laptops]
    assert [laptop.returncode for laptop in laptops] == [0, 0]
    assert not [secret for secret in secrets for text in texts if secret in text]
    center.assert_nothing_is_left()


@pytest.mark.parametrize(
    "typed",
    [
        "7K4-M0X-21V",
        "7k4m0x21v",
        " 7K4 M0X 21V.\r\n",
        "7k4-mox-2lu",
        "7K4-MDX-ZIV",
        "\N{LEFT DOUBLE QUOTATION MARK}7K4\N{EN DASH}M0X\N{NO-BREAK SPACE}21V\N{ZERO WIDTH SPACE}",
        "".join(chr(ord(symbol) + 0xFEE0) for symbol in "7K4-M0X-21V"),  # In full width.
    ],
)
def test_a_code_is_read_as_people_type_it(typed):
    assert str(Code.parse(typed)) == "7K4-M0X-21V"


def test_every_code_is_read_back_and_every_letter_means_a_symbol():
    codes = [Code.random() for _ in range(200)]
    assert [Code.parse(str(code)) for code in codes] == codes
    assert {symbol for code in codes for symbol in code.symbols} == set(ALPHABET)
    assert all(Code.parse(chr(letter) * 9) for letter in range(ord("a"), ord("z") + 1))
    assert codes[0].symbols not in repr(codes[0])


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("", "it has 0 letters"),
        ("7K4-M9X", "it has 6 letters"),
        ("7K4-M9X-2TAA", "it has 10 letters"),
        ("7K4-M9X-2T\N{CYRILLIC CAPITAL LETTER ZHE}", r"it holds '\u0416'"),
        (ADDRESS.url(), "add-package worker URL"),
    ],
)
def test_a_malformed_code_is_wrong_usage_and_is_not_repeated(inviting, refusal, typed, problem):
    message = refusal(typed, inviting.port, exit_code=2)
    assert problem in message and "password" not in message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (" laptop1.local ", ("laptop1.local", None)),
        ("10.0.0.7:6398", ("10.0.0.7", 6398)),
        ("fe80::1%eth0", ("fe80::1%eth0", None)),
        ("[::1]:6398", ("::1", 6398)),
        *((text, None) for text in ("", "a b", "host:0", "host:70000", "host:x", "http://host")),
    ],
)
def test_the_forms_of_an_address(typed, meant):
    if meant:
        assert center_search.parse_address(typed) == meant
    else:
        with pytest.raises(BadOption, match="is not an address"):
            center_search.parse_address(typed)


def test_wrong_codes_are_counted_and_end_the_code_until_the_next_invite(inviting, refusal):
    code = inviting.code
    other_nameplate = Code(("A" if code.symbols[0] != "A" else "C") + code.symbols[1:])
    assert "The code is wrong" in refusal(other_nameplate, inviting.port)
    for left in range(TRIES - 2, 0, -1):
        assert f"Tries left: {left}." in refusal(inviting.wrong, inviting.port)
        assert inviting.invite(600) == code  # That gives no tries back.
    assert inviting.prove(code).url == ADDRESS.url()
    assert "that was the last try" in refusal(inviting.wrong, inviting.port)
    assert f"was given {TRIES} wrong ones" in refusal(code, inviting.port)
    assert inviting.prove(code) == Refusal("guessed", 0)

    assert inviting.invite(600) != code
    assert inviting.prove(inviting.code).url == ADDRESS.url()


def test_an_expired_code_is_refused_even_in_mid_exchange(inviting, refusal):
    code = inviting.code
    with contextlib.ExitStack() as cleanup:
        channel, key = inviting.begin(code, cleanup)
        inviting.invite(-1)
        channel.send(key.proof())
        assert channel.receive(Refusal) == Refusal("expired", 0)
    assert "The code has expired. Run `add-package invite`" in refusal(code, inviting.port)
    unknown = ("A" if code.symbols[0] != "A" else "C") * 9
    assert "has none open" in refusal(unknown, inviting.port)


def test_guesses_in_parallel_get_no_more_verdicts_than_in_turn(inviting):
    def finish(attempt):
        channel, key = attempt
        channel.send(key.proof())
        return channel.receive(Refusal | Welcome)

    with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(2 * TRIES) as pool:
        wrong = [inviting.begin(inviting.wrong, cleanup) for _ in range(2 * TRIES)]
        right = inviting.begin(inviting.code, cleanup)
        states = [refusal.state for refusal in pool.map(finish, wrong)]
        assert sorted(states) == ["guessed"] * TRIES + ["open"] * TRIES
        assert finish(right) == Refusal("guessed", 0)


def test_a_guess_counts_even_if_nobody_waits_for_the_verdict(inviting):
    for _ in range(TRIES):
        with contextlib.ExitStack() as cleanup:
            channel, key = inviting.begin(inviting.wrong, cleanup)
            channel.send(key.proof())
    wait_until(lambda: client.inquire("127.0.0.1", inviting.port, inviting.code).state == "guessed")


def test_an_attempt_without_a_proof_is_told_nothing_that_a_guess_could_be_tested_on(inviting):
    for _ in range(TRIES + 1):
        with inviting.connect() as connection:
            channel = Channel(connection, 60)
            channel.send(KeyExchange(inviting.wrong, is_center=False).share)
            assert len(channel.receive(KeyShare).element) == 33
            connection.shutdown(socket.SHUT_WR)
            assert connection.recv(1) == b""
    assert inviting.prove(inviting.wrong) == Refusal("open", TRIES - 1)


def test_a_recorded_exchange_cannot_be_replayed(inviting):
    exchange, replies, proof = KeyExchange(inviting.code, is_center=False), [], None
    for _ in range(2):
        with inviting.connect() as connection:
            channel = Channel(connection, 60)
            channel.send(exchange.share)
            share = channel.receive(KeyShare)
            channel.send(proof := proof or exchange.finish(share).proof())
            replies.append(type(channel.receive(Welcome | Refusal)))
    assert replies == [Welcome, Refusal]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_garbage_and_idle_connections_harm_nothing(inviting):
    noise = random.Random(0)
    shares = [b"", b"A", b"A" + bytes(32), b"A\x01" + bytes(31), b"B" * 33, b"A" * 60_000]
    shares += [b"A" + noise.randbytes(32) for _ in range(8)]
    garbage = [b"", b"GET / HTTP/1.1\r\n\r\n", b"APJOIN", frame(b"x" * 99)[:20], frame(b"", 9)]
    garbage += [noise.randbytes(100_000), frame(noise.randbytes(500)), frame(b"\x91" * 60_000)]
    garbage += [frame(pack(m)) for m in (Proof(b""), Inquiry("\x1b"), *map(KeyShare, shares))]
    with contextlib.ExitStack() as idle:
        oldest, *_ = [idle.enter_context(inviting.connect()) for _ in range(100)]
        for data in garbage:
            with inviting.connect() as connection, contextlib.suppress(OSError):
                connection.sendall(data)
                connection.shutdown(socket.SHUT_WR)
                while connection.recv(1000):
                    pass
        assert oldest.recv(1) == b""
        assert inviting.prove(inviting.code).url == ADDRESS.url()
    assert inviting.prove(inviting.wrong) == Refusal("open", TRIES - 1)


def test_an_impostor_cannot_make_a_laptop_join_it(refusal):
    def pretends_to_know_it(connection):
        channel = Channel(connection, 60)
        channel.receive(KeyShare)
        channel.send(KeyExchange(Code.random(), is_center=True).share)
        key = SessionKey(channel.receive(Proof).tag)
        channel.send(key.encrypt(Admission(ADDRESS.url(), "")))

    with impostor(claims_the_code, pretends_to_know_it) as port:
        assert "broke off (it does not know the code)" in refusal(Code.random(), port)


def test_a_port_that_is_no_center_is_named_and_nothing_hangs(refusal, monkeypatch):
    monkeypatch.setattr(client, "_INQUIRY_SECONDS", 0.2)

    def prints_escapes(connection):
        connection.recv(1000)
        connection.sendall(frame(pack(Status("open", "", "\x1b[2J", "", PROTOCOL))))

    def is_silent(connection):
        while connection.recv(1000):
            pass

    for reply in (prints_escapes, is_silent, lambda connection: connection.sendall(b"SSH-2.0-x\n")):
        with impostor(reply) as port:
            assert "No center is inviting at 127.0.0.1" in refusal(Code.random(), port)


def test_another_version_is_named_before_a_try_is_used(inviting, refusal, monkeypatch):
    monkeypatch.setattr(server, "PROTOCOL", PROTOCOL + 1)
    message = refusal(inviting.wrong, inviting.port)
    assert re.search(f"another version.*protocol {PROTOCOL + 1}.*protocol {PROTOCOL}", message)
    assert inviting.prove(inviting.wrong) == Refusal("open", TRIES - 1)

    with impostor(lambda c: (c.recv(1000), c.sendall(frame(b"new", version=2)))) as port:
        assert "another version of add_package (version 2" in refusal(inviting.code, port)
    with inviting.connect() as newer:
        newer.sendall(frame(b"new", version=2))
        assert Channel(newer, 60).receive(Status)


def test_without_discovery_join_asks_for_the_address(capsys):
    assert cli.main(["join", str(Code.random())]) == 1
    assert re.search("ADD_PACKAGE_DISCOVERY is off.*add --address", capsys.readouterr().err)


def test_a_loopback_cluster_binds_nothing_else(center, tmp_path):
    """Windows and macOS would ask about their firewall, even for a socket that only probes."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def note(event, arguments):\n"
        "    if event == 'socket.bind':\n"
        f"        with open({str(tmp_path / 'bound')!r}, 'a') as file:\n"
        "            print(arguments[1][0], file=file)\n"
        "sys.addaudithook(note)\n"
    )
    env = {"PYTHONPATH": str(tmp_path)}
    center.up(env=env)
    center.run("down", env=env)
    assert set((tmp_path / "bound").read_text().splitlines()) == {"127.0.0.1"}


def test_without_a_port_for_pairing_the_line_still_serves(center, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        (tmp_path / "sitecustomize.py").write_text(
            "from add_package.cluster import ports\n"
            f"ports.PAIRING_PORTS = [{taken.getsockname()[1]}]\n"
        )
        center.up(env={"PYTHONPATH": str(tmp_path)})
        invitation = center.json("invite", "--address", "127.0.0.1")
    assert invitation["code"] is None and invitation["line"]
    assert re.match("There is no code for `join`. Ports .* are taken", invitation["notes"][0])


def test_wrong_options_of_invite_start_nothing(center):
    assert "is not an address" in center.run("invite", "--address", "a b", code=2)[1]
    for minutes in ("0", "nan", "soon"):
        assert "give a number above 0" in center.run("invite", "--minutes", minutes, code=2)[1]
    center.assert_nothing_is_left(0)
