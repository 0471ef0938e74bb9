"""The dashboard's server and its command."""

import json
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from add_package.cli import main
from center_fixture import COMMAND
from dashboard_fixtures import request, serving
from support import python


def test_it_only_answers_gets_that_name_this_computer(dashboard):
    status, page, headers = request(dashboard.port)
    assert status == 200 and "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"] and "src=" not in page
    for name in ("localhost:9000", "[::1]:9000"):
        assert request(dashboard.port, "/state", Host=name)[0] == 200
    for name in ("rebound.test", "127.0.0.1.rebound.test", "[", ""):
        assert request(dashboard.port, "/state", Host=name)[0] == 403
    for method in ("POST", "PUT", "DELETE"):
        assert request(dashboard.port, "/state", method)[0] == 501
    assert request(dashboard.port, "/../server.py")[0] == 404


def test_beyond_loopback_everything_needs_the_token():
    with serving("0.0.0.0") as server:
        assert server.url.endswith(f"/?token={server.token}")
        for path in ("/", "/state"):
            for query in ("", "?token=", "?token=%FF%C3%A9", f"?token={server.token[:-1]}"):
                status, text, _ = request(server.port, path + query)
                assert status == 403 and server.token not in text
            assert request(server.port, f"{path}?token={server.token}", Host="desk")[0] == 200


def test_the_command_prints_its_url_and_waits_for_a_cluster():
    command = [*COMMAND, "dashboard", "--port", "0", "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    try:
        url = urlsplit(json.loads(process.stdout.readline())["url"])
        assert (url.hostname, url.query) == ("127.0.0.1", "")
        assert "No cluster is running" in json.loads(request(url.port, "/state")[1])["error"]
    finally:
        process.kill()
    notes = process.communicate()[1]
    assert "No cluster is running. The page will show one once it runs." in notes


def test_the_dashboard_needs_no_torch():
    script = "import sys, add_package.cli, add_package.dashboard.server; print(*sys.modules)"
    modules = python(script).communicate()[0].split()
    assert "add_package.dashboard.bottleneck" in modules and "torch" not in modules


def test_a_taken_port_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert main(["dashboard", "--port", str(port), "--json"]) == 1
    assert f"Port {port} on 127.0.0.1 is taken" in json.loads(capsys.readouterr().out)["error"]


@pytest.mark.parametrize("option", [("--port", "70000"), ("--port", "-1"), ("--host", "a..b")])
def test_a_place_that_cannot_be_is_wrong_usage(option, capsys):
    assert main(["dashboard", *option]) == 2
    assert capsys.readouterr().err.startswith(f"{option[0]} is ")
