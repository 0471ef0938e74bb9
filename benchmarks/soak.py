"""Every kind of job at once, on three hosts in a Wi-Fi cell, under random faults. Needs root.

Workers are killed, frozen and cut off, and Redis is killed. The link stalls, loses 2% of its
frames, and drops to a tenth of its rate. Every exact result is checked, and each must arrive once.
It prints time and memory as it goes, and then the idle load.
"""

import argparse
import contextlib
import copy
import itertools
import os
import random
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import add_package as ap
from add_package.bench.models import upscaler
from add_package.broker.connection import RedisConnection
from add_package.broker.data_plane.stream import hang_up
from emulated_hosts import EmulatedHosts

_DEADLINE_SECONDS, _TASKS_A_LINE = 1800, 50_000
_FAULTS = "worker killed", "worker frozen", "Redis killed", "Redis frozen", "connections broken"
_EXACT = {"rtol": 1e-6, "atol": 1e-9}


class Processes:
    def __init__(self, cluster: ap.Cluster) -> None:
        self._cluster = cluster
        self.keepers = [psutil.Process(worker.pid).parent() for worker in cluster.workers()]

    def named(self) -> dict[str, list[psutil.Process]]:
        children = [child for keeper in self.keepers for child in keeper.children()]
        servers = [child for child in children if "server" in child.name()]
        workers = [child for child in children if child not in servers]
        return {"Redis": servers, "master": [psutil.Process()], "worker": workers}

    def megabytes(self) -> str:
        with contextlib.suppress(psutil.Error):
            largest = {
                name: max((process.memory_info().rss for process in group), default=0)
                for name, group in self.named().items()
            }
            return ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in largest.items())
        return "a process has just been killed"

    def harm(self, fault: str, chance: random.Random) -> None:
        if fault == "connections broken":
            with contextlib.closing(RedisConnection(self._cluster._address)) as link:
                link.call("CLIENT", "KILL", "TYPE", "normal")
            for connection in list(self._cluster._queue.data_server._sockets):
                if not connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    hang_up(connection)
            return
        victim = chance.choice(self.named()[fault.split()[0]])
        if fault.endswith("killed"):
            victim.kill()
        else:
            victim.suspend()
            time.sleep(chance.uniform(0.5, 3))
            victim.resume()


def make_trouble(
    processes: Processes, stop: threading.Event, seed: int, times: int
) -> Counter[str]:
    """Causes each fault so many times. One whose victim is just restarting is tried again."""
    chance, fired = random.Random(seed), Counter[str]()
    while (due := [fault for fault in _FAULTS if fired[fault] < times]) and not stop.wait(
        chance.uniform(2, 8)
    ):
        with contextlib.suppress(psutil.Error, IndexError, OSError, ap.Error):
            processes.harm(fault := chance.choice(due), chance)
            fired[fault] += 1
    return fired


def count_until(least: int, is_over: Callable[[], bool]) -> Iterator[int]:
    """Counts to `least`, and on for as long as the faults last."""
    return itertools.takewhile(lambda number: number < least or not is_over(), itertools.count())


def run_tasks(cluster: ap.Cluster, processes: Processes, numbers: Iterator[int]) -> int:
    def task(number: int) -> tuple[int, bytes]:
        return number * number, bytes([number % 256]) * (300_000 if number % 500 == 0 else 8)

    def noted() -> Iterator[int]:
        nonlocal sent
        for number in numbers:
            sent += 1
            yield number

    started, sent, seen = time.perf_counter(), 0, 0
    for number, result in enumerate(cluster.map(task, noted(), timeout=_DEADLINE_SECONDS)):
        assert result == task(number), number
        if (seen := number + 1) % _TASKS_A_LINE == 0:
            each = (time.perf_counter() - started) / _TASKS_A_LINE
            print(f"{seen:7} tasks: {each * 1e6:5.0f} µs each; {processes.megabytes()}", flush=True)
            started = time.perf_counter()
    assert seen == sent
    return seen


def train(cluster: ap.Cluster, processes: Processes, steps: Iterator[int]) -> int:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)
    plain = nn.Sequential(*layers).double()
    fast = ap.distribute(copy.deepcopy(plain), cluster, split="batch", tile=2)
    pairs = [(model, torch.optim.SGD(model.parameters(), 0.01)) for model in (plain, fast)]
    for step in (number + 1 for number in steps):
        x = torch.randn(8, 3, 48, 48, dtype=torch.float64)
        for model, optimizer in pairs:
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), **_EXACT)
        assert fast.last_run.remote_fraction == 1
        if step % 200 == 0:
            print(f"{step:7} steps equal plain PyTorch's; {processes.megabytes()}", flush=True)
    return step


def run_the_other_kinds(cluster: ap.Cluster, is_over: Callable[[], bool]) -> Counter[str]:
    """Runs bands, compressed tiles, `predict` and averaged training in turn, and counts them."""
    deep, counts = upscaler(2, 8, 4).double(), Counter[str]()
    bands = ap.distribute(deep, cluster, split="space")
    with torch.no_grad():
        expected = deep(strip := torch.rand(1, 3, 144, 96, dtype=torch.float64))
    layers = (
        nn.Conv2d(3, 64, 5),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(256, 2),
    )
    small = nn.Sequential(*layers).double()
    tiles, optimizer = (
        ap.distribute(small, cluster, split="batch"),
        torch.optim.Adam(small.parameters()),
    )
    labels = torch.arange(1200) % 2
    images = torch.randn(1200, 3, 32, 32).double() + labels.view(-1, 1, 1, 1)
    loader = DataLoader(TensorDataset(images, labels), 10)

    def step(batch: list[torch.Tensor]) -> float:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(small(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss.item()

    def score(batch: list[torch.Tensor]) -> tuple[torch.Tensor, int]:
        time.sleep(0.02)  # A quicker pass would stay on the master.
        return small(batch[0]), os.getpid()

    while not is_over():
        with torch.no_grad():
            x = torch.randint(256, (3, 3, 128, 128)).double() / 255
            torch.testing.assert_close(tiles(x), small(x), **_EXACT)
            torch.testing.assert_close(bands(strip), expected, **_EXACT)
            results, pids = zip(*ap.predict(score, loader, cluster), strict=True)
            torch.testing.assert_close(results, tuple(small(b[0]) for b in loader), **_EXACT)
        steps = ap.train_steps(lambda batch: (step(batch), os.getpid()), loader, cluster)
        assert len(steps) == len(loader) and steps[-1][0] < 1
        counts["calls of compressed tiles"] += tiles.last_run.bytes_sent < x.nbytes / 2
        counts["calls in bands"] += bands.last_run.bytes_between_workers > 0
        counts["batches of predict"] += sum(pid != os.getpid() for pid in pids)
        counts["batches of replicas"] += sum(pid != os.getpid() for _, pid in steps)
    return counts


def disturb_the_air(hosts: EmulatedHosts, is_over: Callable[[], bool], seed: int) -> Counter[str]:
    chance, fired = random.Random(seed), Counter[str]()
    faults = {"stall": {"loss": 1}, "loss": {"loss": 0.02}, "slow": {"bits_per_second": 20e6}}
    while not is_over():
        time.sleep(chance.uniform(3, 10))
        fired[name := chance.choice(list(faults))] += 1
        hosts.set_air(**faults[name])
        time.sleep(chance.uniform(1, 5))
        hosts.set_air(loss=0, bits_per_second=200e6)
    return fired


def idle_load(processes: Processes, seconds: float = 10) -> None:
    time.sleep(5)
    groups = {**processes.named(), "supervisor": processes.keepers}
    before = {p: sum(p.cpu_times()[:2]) for group in groups.values() for p in group}
    time.sleep(seconds)
    for name, group in groups.items():
        most = max(sum(p.cpu_times()[:2]) - before[p] for p in group)
        print(f"Idle {name}: {most / seconds:.1%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000, help="at least")
    parser.add_argument("--steps", type=int, default=200, help="at least")
    parser.add_argument("--faults", type=int, default=8, help="of each kind, to processes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        soak(options)
        return
    with EmulatedHosts("wifi") as hosts:
        hosts.up("--workers-per-host=1")
        # All three workers may be restarting at once, which on two cores takes a while.
        hosts.env["ADD_PACKAGE_WAIT"] = "60"
        master = hosts.start(0, [sys.executable, *sys.argv, "--inside"])
        fired = disturb_the_air(
            hosts, lambda: not options.faults or master.poll() is not None, options.seed
        )
        print("Faults of the link:", dict(fired))
        sys.exit(master.wait())


def soak(options: argparse.Namespace) -> None:
    stop = threading.Event()
    with ap.connect() as cluster, ThreadPoolExecutor(3) as threads:
        processes = Processes(cluster)
        trouble = threads.submit(make_trouble, processes, stop, options.seed, options.faults)
        try:
            steps = count_until(options.steps, trouble.done)
            training = threads.submit(train, cluster, processes, steps)
            others = threads.submit(run_the_other_kinds, cluster, training.done)
            tasks = run_tasks(cluster, processes, count_until(options.tasks, trouble.done))
            counts = {"tasks": tasks, "exact steps": training.result(_DEADLINE_SECONDS)}
            counts |= others.result(_DEADLINE_SECONDS)
            print("On workers:", counts)
            assert all(counts.values()), "Some kind of job never reached a worker."
        finally:
            stop.set()
        print("Nothing was lost, doubled or wrong. Faults:", dict(trouble.result()))
        idle_load(processes)


if __name__ == "__main__":
    main()
