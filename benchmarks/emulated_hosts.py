"""Hosts on one Linux machine: a network namespace, a shaped link, a CPU quota and sshd each.

    sudo python benchmarks/emulated_hosts.py --rate 100mbit -- python my_script.py

starts a cluster on three of them, or on as many as `--hosts` says, with `add-package up`. It runs
the command on the center, and removes it all.
The links meet at a bridge in a fourth namespace, so nothing routes out. The hosts share this
machine's name and its file system, except one folder that only the center sees.

With `--rate wifi`, the hosts share one Wi-Fi cell instead (wifi_cell.py). It has 200 Mbit/s of
airtime, which is 100 between two hosts. `wifi:4mbit` gives it another airtime.
"""

import argparse
import contextlib
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from sshd import Sshd, make_key

_ALL_ADDRESSES = tuple(f"10.77.0.{number}" for number in range(1, 255))
ADDRESSES = _ALL_ADDRESSES[:3]
# All hosts together get at most this share of the machine's cores. The rest is for the network.
_MACHINE_SHARE = 0.9
_PERIOD_US = 10_000
# The kernel refuses a smaller quota, so a host with under a tenth of a core gets a longer period.
_LEAST_QUOTA_US = 1_000
_WIFI = "wifi:200mbit"
_VISION_SITE = Path(__file__).resolve().with_name("vision_site")
# From this airtime on, the hosts send frames of up to 64 kB. Crossing once then takes one at most
# 5 ms, which is about as long as Wi-Fi lets an aggregate of frames last.
_AGGREGATING_AIRTIME = 100e6
_CALIBRATION = """
import time, torch
from add_package.bench.models import resnet18
model, x = resnet18(), torch.randn(96, 3, 128, 128)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(2):
    started = time.perf_counter()
    model(x).square().mean().backward()
    optimizer.step()
print(time.perf_counter() - started)
"""


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def most_quota(count: int) -> float:
    """Returns the cores that each of so many hosts may have, which is 0.6 at most."""
    return min(0.6, _MACHINE_SHARE * len(os.sched_getaffinity(0)) / count)


class Rate(NamedTuple):
    """The speed of each cable, or the airtime of the Wi-Fi cell."""

    bits_per_second: float
    is_wifi: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        spelled_out = _WIFI if text.lower() == "wifi" else text.lower()
        match = re.fullmatch(r"(wifi:)?(\d*\.?\d+)([kmg])bit", spelled_out)
        if not match or not float(match[2]):
            raise ValueError(
                f"{text!r} is no rate. Give one like 10mbit, 1gbit, wifi or wifi:4mbit."
            )
        return cls(float(match[2]) * {"k": 1e3, "m": 1e6, "g": 1e9}[match[3]], bool(match[1]))


class EmulatedHosts:
    """Host 0 is the center. `quota` is in cores; None leaves the CPU unlimited.

    `env` has variables for all that runs on the hosts.
    """

    def __init__(
        self,
        rate: str = "1gbit",
        quota: float | None = None,
        env: Mapping[str, str] | None = None,
        count: int = 3,
    ) -> None:
        if not 2 <= count <= len(_ALL_ADDRESSES):
            raise ValueError(f"There can be 2 to {len(_ALL_ADDRESSES)} hosts, not {count}.")
        self.addresses = _ALL_ADDRESSES[:count]
        self._rate, self._quota = rate, quota
        # Nothing that is sent here leaves these hosts, so they may use mDNS whatever others may.
        self.env = {"OMP_NUM_THREADS": "1", "ADD_PACKAGE_DISCOVERY": "on"}
        self.env |= {"PYTHONPATH": str(_VISION_SITE), **(env or {})}
        self._name = f"ap{secrets.token_hex(3)}"
        self.namespaces = [f"{self._name}-{index}" for index in range(count)]
        self._switch = f"{self._name}-switch"
        self._cell: subprocess.Popen[str] | None = None
        self._cleanup = contextlib.ExitStack()
        self._groups: list[Path] = []

    def __enter__(self) -> Self:
        with self._cleanup as cleanup:
            self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            # Only the center sees what is in this folder.
            self.private = self.folder / "private"
            self.private.mkdir()
            self._connect(cleanup)
            if self._quota:
                self._limit(cleanup)
            cleanup.callback(self._end_processes)
            self.key, self.known_hosts = make_key(self.folder / "key"), self.folder / "known_hosts"
            self.sshds = [
                Sshd(
                    self.folder / str(i),
                    self.key,
                    address=a,
                    port=22,
                    prefix=self.prefix(i),
                    env=self.env,
                )
                for i, a in enumerate(self.addresses)
            ]
            for sshd in self.sshds:
                cleanup.callback(sshd.stop)
            self.known_hosts.write_text("".join(sshd.known_hosts_line for sshd in self.sshds))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def prefix(self, host: int) -> list[str]:
        """Put before a command, it runs that on the host."""
        # Not `ip netns exec`, which hides the cgroups, and so the quota, from the workers.
        enter = ["nsenter", f"--net=/run/netns/{self.namespaces[host]}"]
        if host:
            hide = f'mount -t tmpfs none {self.private} && exec "$@"'
            enter += ["unshare", "--mount", "sh", "-c", hide, "sh"]
        if not self._groups:
            return enter
        return [
            "sh",
            "-c",
            f'echo $$ > {self._groups[host]}/cgroup.procs && exec "$@"',
            "sh",
            *enter,
        ]

    def start(self, host: int, command: Sequence[Any], **options: Any) -> subprocess.Popen[str]:
        home = self.sshds[host].home
        env = {**os.environ, **self.env, "HOME": str(home), "ADD_PACKAGE_HOME": str(home / "state")}
        return subprocess.Popen([*self.prefix(host), *command], env=env, text=True, **options)

    def output(self, host: int, *command: Any) -> str:
        process = self.start(host, command, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL)
        text = process.communicate()[0]
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command, text)
        return text

    def up(self, *options: str) -> str:
        login = ["-i", self.key, "--known-hosts", self.known_hosts, "--python", sys.executable]
        return self.output(
            0, sys.executable, "-m", "init_compute", *self.addresses[1:], *login, *options
        )

    def down(self) -> None:
        self.output(0, sys.executable, "-m", "add_package", "down")

    def pids(self) -> set[int]:
        """Of all that runs on the hosts, their sshds apart."""
        listings = (
            subprocess.check_output(["ip", "netns", "pids", name]) for name in self.namespaces
        )
        own = {sshd.process.pid for sshd in getattr(self, "sshds", ())}
        return {int(pid) for listing in listings for pid in listing.split()} - own

    def bytes_received(self, host: int) -> int:
        """Counts all that has reached the host over its link, headers included."""
        command = ["ip", "-n", self.namespaces[host], "-j", "-s", "link", "show", "eth0"]
        return json.loads(subprocess.check_output(command))[0]["stats64"]["rx"]["bytes"]

    def set_address(self, host: int, address: str) -> None:
        """Gives a host a new address, as DHCP would. Nobody tells its open connections."""
        _run(f"ip -n {self.namespaces[host]} -4 address flush dev eth0")
        _run(f"ip -n {self.namespaces[host]} address add {address}/24 dev eth0")

    def block_multicast(self) -> None:
        """Makes the switch drop multicast between cabled hosts, as many access points do."""
        self._set_ports("mcast_flood off")

    def isolate_clients(self) -> None:
        """Makes the switch drop everything between cabled hosts, as guest Wi-Fi does."""
        self._set_ports("isolated on")
        for name in self.namespaces:
            _run(f"ip -n {name} neighbour flush all")

    def _set_ports(self, setting: str) -> None:
        for index in range(len(self.namespaces)):
            _run(f"ip -n {self._switch} link set port{index} type bridge_slave {setting}")

    def set_quota(self, host: int, cores: float) -> None:
        period = max(_PERIOD_US, round(_LEAST_QUOTA_US / cores))
        group, microseconds = self._groups[host], round(cores * period)
        if (group / "cpu.max").exists():
            (group / "cpu.max").write_text(f"{microseconds} {period}")
        else:
            (group / "cpu.cfs_period_us").write_text(str(period))
            (group / "cpu.cfs_quota_us").write_text(str(microseconds))

    def calibrate(self) -> tuple[float, float]:
        """Finds the quota at which a plain ResNet-18 step takes 10 to 13 seconds.

        Machines differ twofold in speed; after this, their hosts do not, unless the machine is too
        small for them all. Returns the quota and the time.
        """
        assert self._quota
        for _ in range(4):
            quota, seconds = self._quota, float(self.output(0, sys.executable, "-c", _CALIBRATION))
            self._quota = min(most_quota(len(self.addresses)), max(0.1, quota * seconds / 11.5))
            if 10 <= seconds <= 13 or self._quota == quota:
                break
            for host in range(len(self.addresses)):
                self.set_quota(host, self._quota)
        return quota, seconds

    def _connect(self, cleanup: contextlib.ExitStack) -> None:
        switch = self._switch
        for name in (switch, *self.namespaces):
            _run(f"ip netns add {name}")
            cleanup.callback(_run, f"ip netns delete {name}")
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        for index, (name, address) in enumerate(zip(self.namespaces, self.addresses, strict=True)):
            _run(f"ip -n {switch} link add port{index} type veth peer name eth0 netns {name}")
            _run(f"ip -n {switch} link set port{index} up")
            _run(f"ip -n {name} address add {address}/24 dev eth0")
            _run(f"ip -n {name} link set eth0 up")
            _run(f"ip -n {name} link set lo up")
        self.set_rate(self._rate)

    def set_rate(self, rate: str) -> None:
        """Changes the links' speed, or between cable and Wi-Fi. Open connections stay open."""
        bits_per_second, is_wifi = Rate.parse(rate)
        if is_wifi:
            self.set_air(bits_per_second=bits_per_second)
        burst = int(min(max(bits_per_second / 8 / 50, 4 << 10), 256 << 10))
        cable = f"tbf rate {bits_per_second:.0f}bit burst {burst} latency 50ms"
        for index, name in enumerate(self.namespaces):
            bridge, shaping = (f"radio{index}", "noqueue") if is_wifi else ("bridge0", cable)
            _run(f"ip -n {self._switch} link set port{index} master {bridge}")
            for side, device in ((self._switch, f"port{index}"), (name, "eth0")):
                _run(f"tc -n {side} qdisc replace dev {device} root {shaping}")
        self._set_aggregation(is_wifi and bits_per_second >= _AGGREGATING_AIRTIME)

    def _set_aggregation(self, is_on: bool) -> None:
        """Makes TCP send large frames, since the cell's CPU time goes by the frame.

        Linux sends them where round trips take under 2**tcp_tso_rtt_log microseconds; its default
        is 9. A kernel before 5.18 lacks the setting, and the cell then needs more CPU.
        """
        setting = "/proc/sys/net/ipv4/tcp_tso_rtt_log"
        script = f"test ! -e {setting} || echo {20 if is_on else 9} > {setting}"
        for name in self.namespaces:
            subprocess.run(["nsenter", f"--net=/run/netns/{name}", "sh", "-c", script], check=True)

    def set_air(self, **settings: float) -> None:
        """Changes the Wi-Fi cell's `delay` and `jitter`, in seconds each way, or its `loss`."""
        self._cell = self._cell or self._start_cell()
        print(json.dumps(settings), file=self._cell.stdin, flush=True)
        if not self._cell.stdout.readline():
            raise RuntimeError("The Wi-Fi cell has ended. Its error is printed above.")

    def _start_cell(self) -> subprocess.Popen[str]:
        """Gives each host a bridge of its own to a tap device, and starts the cell on those."""
        if not Path("/dev/net/tun").exists():
            raise RuntimeError("Wi-Fi needs /dev/net/tun. Run `modprobe tun`, or choose a cable.")
        taps = [f"tap{index}" for index in range(len(self.namespaces))]
        for index, tap in enumerate(taps):
            _run(f"ip -n {self._switch} link add radio{index} up type bridge")
            _run(f"ip -n {self._switch} tuntap add {tap} mode tap")
            _run(f"ip -n {self._switch} link set {tap} up master radio{index}")
        # It is outside the quotas, and goes first, so that busy hosts do not add to its delay.
        enter = ["nice", "-n", "-15", "nsenter", f"--net=/run/netns/{self._switch}"]
        command = [*enter, sys.executable, Path(__file__).with_name("wifi_cell.py"), *taps]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        cell = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        return self._cleanup.enter_context(cell)

    def _limit(self, cleanup: contextlib.ExitStack) -> None:
        assert self._quota
        root = next(
            path for path in map(Path, ("/sys/fs/cgroup/cpu", "/sys/fs/cgroup")) if path.exists()
        )
        for host, name in enumerate(self.namespaces):
            self._groups.append(root / name)
            self._groups[host].mkdir()
            cleanup.callback(self._groups[host].rmdir)
            self.set_quota(host, self._quota)

    def _has_members(self) -> bool:
        """A process leaves its cgroup a moment after its namespace."""
        return any((group / "cgroup.procs").read_text() for group in self._groups)

    def _end_processes(self) -> None:
        """Only we start anything in these namespaces."""
        deadline = time.monotonic() + 10
        while (self.pids() or self._has_members()) and time.monotonic() < deadline:
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, 9)
            time.sleep(0.05)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--rate", default="1gbit", help="such as 10mbit, 1gbit, wifi or wifi:4mbit")
    parser.add_argument("--hosts", type=int, default=3, help="how many, the center included")
    parser.add_argument("--quota", type=float, help="cores per host; default: calibrate")
    parser.add_argument("--link", choices=["direct", "tunnel"], default="direct")
    parser.add_argument("command", nargs="+")
    options = parser.parse_args()
    try:
        Rate.parse(options.rate)
        quota = options.quota or min(0.35, most_quota(max(options.hosts, 1)))
        hosts = EmulatedHosts(options.rate, quota, count=options.hosts)
    except ValueError as error:
        parser.error(str(error))
    if sys.platform != "linux" or os.geteuid() != 0:
        sys.exit("The emulated hosts need Linux and root.")
    with hosts:
        if not options.quota:
            print(
                "Quota {:.2f} core: a plain ResNet-18 step takes {:.1f} s".format(
                    *hosts.calibrate()
                )
            )
        print(hosts.up("--link", options.link), end="", flush=True)
        code = hosts.start(0, options.command).wait()
        hosts.down()
    return code


if __name__ == "__main__":
    sys.exit(main())
