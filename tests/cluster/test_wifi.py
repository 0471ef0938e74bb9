"""Three emulated hosts on a Wi-Fi link that stalls, loses frames and slows down."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from center_fixture import needs_root, needs_sshd
from network_fixtures import drop_incoming, three_hosts

pytestmark = [needs_root, needs_sshd]

# For each line of its input it trains a step, checks it, and says how its values have travelled.
SCRIPT = """
import copy, functools, json, sys, torch, add_package as ap
from add_package.bench.models import resnet18
from add_package.planning.profiler import profiled_by, profiler_of
sys.path.append(sys.argv[1])
from fixed_profiler import FixedProfiler
from support import EXACT, outcome
with ap.connect() as cluster:
    (profiler := profiler_of(cluster._queue)).probe()
    profiler.probe_medium()
    remote = [p for p in profiler.profiles() if p.is_remote]
    print(json.dumps([[p.bytes_per_second, p.is_half_duplex] for p in remote]), flush=True)
    model = resnet18(width=4).double()
    twin = copy.deepcopy(model)
    with profiled_by(functools.partial(FixedProfiler, share_a_list=False)):
        fast = ap.distribute(twin, cluster, split="batch")
        for _ in sys.stdin:
            x = torch.randn(6, 3, 48, 48).double()
            ours, plain = outcome(twin, fast, [x]), outcome(model, model, [x])
            torch.testing.assert_close(ours, plain, **EXACT)
            assert list(cluster.map(abs, range(-50, 0))) == list(range(50, 0, -1))
            unreached = cluster._queue.data_server.unreached
            print(json.dumps([len(fast.last_run.jobs_by_worker), len(unreached)]), flush=True)
"""


def test_a_bad_link_and_a_firewall_before_the_data_plane_cost_time_and_nothing_else():
    if not Path("/dev/net/tun").exists():
        pytest.skip("needs /dev/net/tun")
    with three_hosts() as hosts:
        hosts.up("--workers-per-host=1")
        hosts.set_rate("wifi:40mbit")
        command = [sys.executable, "-c", SCRIPT, str(Path(__file__).parents[1])]
        master = hosts.start(0, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        # A busy machine can only make the link look slower.
        links = json.loads(master.stdout.readline())
        assert len(links) == 2 and all(rate < 3.5e6 for rate, _ in links)

        def step(meanwhile=lambda: None):
            """Returns how many workers took part, and how many of them had to use Redis."""
            print(file=master.stdin, flush=True)
            meanwhile()
            return json.loads(master.stdout.readline())

        def stall():
            time.sleep(0.3)
            hosts.set_air(loss=1)
            time.sleep(3)
            hosts.set_air(loss=0.02)

        def step_of_all():
            """An idle worker steals the tiles that a delayed one has not claimed, so it retries."""
            return next((found for found in (step() for _ in range(4)) if found[0] == 3), None)

        assert step_of_all() == [3, 0]
        # The script checks every number, whoever has computed it. Nobody is lost for good.
        step(stall)
        assert step_of_all()
        hosts.set_air(loss=0, bits_per_second=200e6)
        step(lambda: (time.sleep(0.3), hosts.set_air(bits_per_second=20e6)))
        assert step_of_all()
        master.communicate()
        assert master.returncode == 0

        hosts.set_rate("1gbit")
        drop_incoming(hosts, 0, "tcp dport 6391-6394")
        master = hosts.start(0, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        master.stdout.readline()
        assert step_of_all() == [3, 2]
        master.communicate()
        assert master.returncode == 0
        doctor = hosts.output(0, sys.executable, "-m", "add_package", "doctor")
        assert doctor.count("cannot reach port 6391") == 2
