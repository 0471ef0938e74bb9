"""The files of release 0.1.0 still open, and those that we write still have its fields."""

import csv
import hashlib
import json
import socket
import socketserver
import threading
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest

from .user import FILES, PROGRAMS, assert_has_form, free_port

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-16-be-bom"]
ENCODINGS += ["utf-32", "utf-32-be-bom", "cp1252"]


def test_the_files_are_as_they_were_written():
    digest = hashlib.sha256()
    for name in sorted(p.relative_to(FILES).as_posix() for p in FILES.glob("*/[!.]*")):
        digest.update(name.encode() + (FILES / name).read_bytes())
    assert digest.hexdigest()[:16] == "69e47fbef79bbaed"


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_host_list_opens_in_each_encoding(user, encoding):
    """The list is read to its end, and refused for its missing key before any host is called."""
    error = user.json("up", "--hosts", FILES / "hosts" / f"{encoding}.txt", code=2)["error"]
    assert str(FILES / "hosts" / "clés" / "Zoë's key") in error


@pytest.mark.parametrize(
    ("other", "listed"),
    [
        ("laptop3.invalid:2222 user=other", "ada"),
        ("laptop4.invalid python=other", r"C:\Program Files\Zoë\python.exe"),
        ("laptop4.invalid devices=cpu", "cuda:0"),
        ("desktop.invalid workers=9", "37"),
        ("laptop5.invalid:2200 user=other", "Ada Lovelace"),
        ("laptop5.invalid:2200 workers=9", "41"),
    ],
)
def test_each_setting_of_a_host_list_is_read(user, other, listed):
    """A second value for a setting is refused, with the first."""
    hosts = FILES / "hosts" / "cp1252.txt"
    error = user.json("up", other, "--hosts", hosts, code=2)["error"]
    assert listed in error.replace(str(hosts), "")


def test_up_calls_the_hosts_of_an_old_cluster_json(user):
    calls = []
    with socketserver.TCPServer(("127.0.0.1", 0), lambda *call: calls.append(call)) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        # Its ports may be anybody's by now. They become that of a host which only hangs up.
        text = (FILES / "center" / "cluster.json").read_text()
        old = json.loads(text)
        (name, member), port = *old["members"].items(), host.server_address[1]
        for stored in (urlsplit(old["url"]).port, old["control_port"], member["spec"]["port"]):
            text = text.replace(str(stored), str(port))
        (user.home / "cluster.json").write_text(text)
        try:
            assert user.json("status", code=1)["error"]
            answer = user.json(
                "up", "--no-center-worker", "--link", "tunnel", "--port", free_port(), code=1
            )
            assert list(answer["failed"]) == [name] and calls
        finally:
            host.shutdown()


def test_saved_wrappers_load_with_their_weights_and_options(owner):
    owner.run(PROGRAMS / "saved_wrappers.py", FILES / "wrappers")


def test_a_host_with_the_old_cache_is_not_sent_its_contents_again(owner, redis_url):
    server, seen = urlsplit(redis_url), bytearray()
    log_in = f"AUTH {server.password}\r\n".encode()
    with socket.create_connection((server.hostname, server.port), 120) as monitor:
        monitor.sendall(log_in + b"MONITOR\r\n")
        owner.run(PROGRAMS / "cached_training.py")
        with socket.create_connection((server.hostname, server.port), 120) as other:
            other.sendall(log_in + b"ECHO the-last-command\r\n")
            for line in monitor.makefile("rb"):
                seen += line
                if b"the-last-command" in line:
                    break
    sent = {
        (name, what): f"the-{name}-{what}".encode() in seen
        for name in ("cached", "new")
        for what in ("data-set", "frozen-weights")
    }
    assert sent == {(name, what): name == "new" for name, what in sent}


def test_bench_writes_the_fields_that_it_wrote(owner):
    options = "--split", "batch", "--rounds", 1, "--quick", "--out", "bench"
    printed = owner.json("bench", "lenet", *options)
    new, old = owner.folder / "bench", FILES / "bench"
    assert printed == json.loads((new / "results.json").read_text())
    assert_has_form(printed, json.loads((old / "results.json").read_text()))
    assert {row["split"] for row in printed["rows"]} == {"batch"}
    rows, old_rows = (
        [*csv.DictReader((f / "results.csv").read_text().splitlines())] for f in (new, old)
    )
    assert_has_form(rows, old_rows)
    assert [row["version"] for row in rows] == ["1"] * len(printed["rows"])
    assert ElementTree.parse(new / "speedup.svg").getroot().tag.endswith("svg")
