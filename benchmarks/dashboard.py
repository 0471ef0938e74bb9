"""What an open dashboard costs, in percent of one core. Needs Chromium, its driver and selenium.

    python benchmarks/dashboard.py [--workers 3] [--seconds 20]

server    CPU time of `add-package dashboard`
Redis     the time of the dashboard's script, from the slow log
master    CPU time of noting results and writing reports, the stopwatch's own included
browser   CPU time of all of Chromium's processes, which here draw without a GPU
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time

import psutil
import redis
import torch

import add_package as ap
from add_package.broker.lua_scripts import scripts
from browser import open_chromium


def cpu_seconds(pid):
    total = 0.0
    for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Meters:
    """The CPU seconds that the server, Redis, the master and the browser have spent on the page."""

    def __init__(self, cluster, server, browser):
        self._server, self._browser = server.pid, browser.service.process.pid
        address, telemetry = cluster._address, cluster._queue._jobs.telemetry
        self._redis = redis.Redis(address.host, address.port, password=address.password, protocol=2)
        self._redis.config_set("slowlog-log-slower-than", 20)
        self._redis.config_set("slowlog-max-len", 1_000_000)
        self._in_redis = self._in_master = 0.0
        telemetry.note, telemetry.records = map(self._timed, (telemetry.note, telemetry.records))

    def _timed(self, method):
        def timed(*args, **kwargs):
            started = time.thread_time()
            result = method(*args, **kwargs)
            self._in_master += time.thread_time() - started
            return result

        return timed

    def read(self):
        entries = self._redis.slowlog_get(1_000_000)
        self._redis.slowlog_reset()
        sha = scripts()["watch"].sha.encode()
        self._in_redis += sum(e["duration"] for e in entries if sha in e["command"]) / 1e6
        return (
            cpu_seconds(self._server),
            self._in_redis,
            self._in_master,
            cpu_seconds(self._browser),
        )


def measure(meters, work, seconds):
    """Returns the jobs per second, and each meter's share of a core."""
    work()
    before, started, jobs = meters.read(), time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < seconds:
        jobs += work()
    return jobs / elapsed, [(b - a) / elapsed for a, b in zip(before, meters.read(), strict=True)]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    options = parser.parse_args()
    with ap.local(options.workers, device="cpu") as cluster, contextlib.ExitStack() as cleanup:
        server = subprocess.Popen(
            [sys.executable, "-m", "add_package", "dashboard", "--port", "0"],
            env={**os.environ, "ADD_PACKAGE_URL": cluster._address.url()},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        cleanup.callback(server.kill)
        browser = cleanup.enter_context(open_chromium())
        browser.get(server.stdout.readline().strip())
        time.sleep(20)  # Chromium is busy with itself at first.
        meters = Meters(cluster, server, browser)
        layers = (torch.nn.Conv2d(before, 32, 3, padding=1) for before in (3, 32, 32, 32))
        fast = ap.distribute(torch.nn.Sequential(*layers), cluster, split="space", tile=128)
        image = torch.randn(1, 3, 1024, 1024)

        @torch.no_grad()
        def tiles():
            fast(image)
            return fast.last_run.jobs

        def tasks():
            return len([future.result() for future in [cluster.submit(int) for _ in range(2000)]])

        def idle():
            time.sleep(1)
            return 0

        print(f"{'':<7}{'jobs/s':>8}{'server':>9}{'Redis':>9}{'master':>9}{'browser':>9}")
        for name, work in {"idle": idle, "tiles": tiles, "tasks": tasks, "closed": idle}.items():
            if name == "closed":
                browser.get("about:blank")
            rate, shares = measure(meters, work, options.seconds)
            cells = "".join(f"{share:9.2%}" for share in shares)
            print(f"{name:<7}{rate:8.0f}{cells}", flush=True)


if __name__ == "__main__":
    main()
