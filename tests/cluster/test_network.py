"""Three emulated hosts, with a network between them that can be watched, blocked and changed."""

import json
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from add_package.broker.address import Address
from add_package.broker.server import find_program
from center_fixture import COMMAND, needs_root, needs_sshd
from emulated_hosts import ADDRESSES
from network_fixtures import capturing, drop_incoming, set_names, status, three_hosts
from support import wait_until

pytestmark = [needs_root, needs_sshd]

# Every host gets tiles, as with the fixture `dealt`, and each tile holds recognisable bytes.
SCRIPT = """
import functools, sys, torch, add_package as ap
from add_package.bench.models import resnet18
from add_package.planning.profiler import profiled_by
sys.path.append(sys.argv[1])
from fixed_profiler import FixedProfiler
torch.manual_seed(0)
x = torch.randn(12, 3, 48, 48).double()
x[:, 0, 0] = 1.2345678
dealt = profiled_by(functools.partial(FixedProfiler, share_a_list=False))
with dealt, ap.connect() as cluster:
    fast = ap.distribute(resnet18(width=4).double().eval(), cluster, split="batch", tile=1)
    report = ap.verify(fast, x.requires_grad_())
    assert report.output_difference + report.gradient_difference < 1e-9, report
    print(len({w.host for w in cluster.workers() if w.name in fast.last_run.jobs_by_worker}))
"""


@pytest.fixture
def hosts():
    with three_hosts() as hosts:
        yield hosts


@pytest.fixture
def hosts_without_zeroconf(tmp_path):
    (tmp_path / "zeroconf.py").write_text("raise ModuleNotFoundError(name='zeroconf')")
    with three_hosts(PYTHONPATH=str(tmp_path)) as hosts:
        yield hosts


def up(hosts, *options):
    return json.loads(hosts.up("--workers-per-host=1", "--json", *options))


def hosts_that_work(hosts):
    return int(hosts.output(0, sys.executable, "-c", SCRIPT, str(Path(__file__).parents[1])))


@pytest.mark.parametrize("link", ["direct", "tunnel"])
def test_all_hosts_work_and_the_link_shows_no_secret_and_no_tensor(hosts, tmp_path, link):
    with capturing(hosts, 1, tmp_path / "capture"):
        if link == "tunnel":
            drop_incoming(hosts, 0, "tcp dport 6390")
        report = up(hosts)
        assert hosts_that_work(hosts) == 3
    assert [host["link"] for host in status(hosts)["hosts"]] == ["local", link, link]
    assert ("Open TCP port 6390" in " ".join(report["notes"])) == (link == "tunnel")

    state = json.loads((hosts.sshds[0].home / "state" / "cluster.json").read_text())
    address, captured = Address.of_cluster(state["url"]), (tmp_path / "capture").read_bytes()
    assert len(captured) > 500_000
    for secret in (
        address.password.encode(),
        address.key.hex().encode(),
        struct.pack("d", 1.2345678),
        b"EVALSHA",
    ):
        assert secret not in captured
    hosts.down()
    wait_until(lambda: not hosts.pids())


def test_without_zeroconf_a_center_that_moves_loses_its_hosts_until_up(hosts_without_zeroconf):
    hosts = hosts_without_zeroconf
    set_names(hosts, f"127.0.1.1 {socket.gethostname()}")  # As on Debian.
    assert [host["link"] for host in up(hosts, "--no-center-worker")["hosts"][1:]] == ["direct"] * 2
    processes = len(hosts.pids())

    hosts.set_address(0, "10.77.0.9")
    wait_until(lambda: len(status(hosts)["lost"]) == 2)
    assert (
        "no longer its address. Run `add-package up` again" in status(hosts)["lost"][ADDRESSES[1]]
    )
    hosts.output(0, *COMMAND, "up", "--no-center-worker")
    assert hosts_that_work(hosts) == 2
    wait_until(lambda: len(hosts.pids()) <= processes)


def test_unknown_and_unreachable_hosts_are_explained(hosts):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        hosts.output(
            0, *COMMAND, "up", "--no-center-worker", "--json", "laptop9.invalid", "10.77.0.77"
        )
    failed = json.loads(failure.value.output)["failed"]
    assert "is unknown on this network" in failed["laptop9.invalid"]
    assert "keep their clients apart" in failed["10.77.0.77"]


def test_an_unconfigured_redis_is_mentioned_and_can_be_used(hosts, tmp_path):
    with hosts.start(
        0, [find_program(), "--protected-mode", "no"], cwd=tmp_path, stdout=subprocess.PIPE
    ) as server:
        try:
            wait_until(lambda: "Ready to accept" in server.stdout.readline())
            notes = json.loads(hosts.output(0, *COMMAND, "up", "--no-center-worker", "--json"))[
                "notes"
            ]
            assert "is unused" in notes[0]
            hosts.down()
            report = up(hosts, *notes[0].split()[-2:])
            assert "open to the network without a password" in report["notes"][0]
            assert hosts_that_work(hosts) == 3
            hosts.down()
        finally:
            server.kill()
