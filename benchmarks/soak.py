"""100,000 tasks and 200 training steps at once, under random faults. Not part of CI.

Workers are killed, frozen and cut from Redis, and Redis is killed. Every result is checked, and
each must arrive once. It prints time and memory for each tenth of the tasks, then the idle load.
"""

import argparse
import contextlib
import copy
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import nn

import add_package as ap
from add_package.broker.connection import RedisConnection

_DEADLINE_SECONDS = 1800


class Processes:
    def __init__(self, cluster: ap.Cluster) -> None:
        self._cluster = cluster
        self.keeper = psutil.Process(cluster.workers()[0].pid).parent()

    def named(self) -> dict[str, list[psutil.Process]]:
        children = self.keeper.children()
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
            return
        victim = chance.choice(self.named()[fault.split()[0]])
        if fault.endswith("killed"):
            victim.kill()
        else:
            victim.suspend()
            time.sleep(chance.uniform(0.5, 3))
            victim.resume()


def make_trouble(processes: Processes, stop: threading.Event, seed: int) -> Counter[str]:
    chance, fired = random.Random(seed), Counter[str]()
    faults = [
        "worker killed",
        "worker frozen",
        "Redis killed",
        "Redis frozen",
        "connections broken",
    ]
    while not stop.wait(chance.uniform(1, 5)):
        with contextlib.suppress(psutil.Error, IndexError, ap.Error):
            processes.harm(fault := chance.choice(faults), chance)
            fired[fault] += 1
    return fired


def run_tasks(cluster: ap.Cluster, processes: Processes, count: int) -> None:
    def task(number: int) -> tuple[int, bytes]:
        return number * number, bytes([number % 256]) * (300_000 if number % 500 == 0 else 8)

    started, seen = time.perf_counter(), 0
    for number, result in enumerate(
        cluster.map(task, iter(range(count)), timeout=_DEADLINE_SECONDS)
    ):
        assert result == task(number), number
        if (seen := number + 1) % (count // 10) == 0:
            each = (time.perf_counter() - started) / (count // 10)
            print(f"{seen:7} tasks: {each * 1e6:5.0f} µs each; {processes.megabytes()}", flush=True)
            started = time.perf_counter()
    assert seen == count


def train(cluster: ap.Cluster, processes: Processes, steps: int) -> None:
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3)
    plain = nn.Sequential(*layers).double()
    fast = ap.distribute(copy.deepcopy(plain), cluster, split="batch", tile=2)
    pairs = [(model, torch.optim.SGD(model.parameters(), 0.01)) for model in (plain, fast)]
    for step in range(1, steps + 1):
        x = torch.randn(8, 3, 16, 16, dtype=torch.float64)
        for model, optimizer in pairs:
            optimizer.zero_grad()
            (model(x) - 1).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=1e-6, atol=1e-9)
        assert fast.last_run.remote_fraction == 1
        if step % 50 == 0:
            print(f"{step:7} steps equal plain PyTorch's; {processes.megabytes()}", flush=True)


def idle_load(processes: Processes, seconds: float = 10) -> None:
    time.sleep(5)
    groups = {**processes.named(), "supervisor": [processes.keeper]}
    before = {p: sum(p.cpu_times()[:2]) for group in groups.values() for p in group}
    time.sleep(seconds)
    for name, group in groups.items():
        most = max(sum(p.cpu_times()[:2]) - before[p] for p in group)
        print(f"Idle {name}: {most / seconds:.1%} of a core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-faults", action="store_true")
    options, stop = parser.parse_args(), threading.Event()
    torch.set_num_threads(1)
    with ap.local(2, device="cpu") as cluster, ThreadPoolExecutor(2) as threads:
        processes = Processes(cluster)
        if options.no_faults:
            stop.set()
        trouble = threads.submit(make_trouble, processes, stop, options.seed)
        try:
            training = threads.submit(train, cluster, processes, options.steps)
            run_tasks(cluster, processes, options.tasks)
            training.result(_DEADLINE_SECONDS)
        finally:
            stop.set()
        print("Nothing was lost, doubled or wrong. Faults:", dict(trouble.result()))
        idle_load(processes)


if __name__ == "__main__":
    main()
