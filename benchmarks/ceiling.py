"""The most that one master and one Redis can move, and the workers that this can feed.

Tiles that compute nothing give the CPU time of each job and each byte, in the master and in Redis.
Each of the two uses about one core, so the dearer one sets the ceiling, unless the link is slower.
"""

import socket
import time
from unittest import mock

import psutil
import torch

import add_package as ap
from add_package.broker.data_plane import server
from peers.task_systems import own_redis

LINKS = {"100 Mbit/s": 12.5e6, "1 Gbit/s": 125e6, "10 Gbit/s": 1250e6}
WORKERS = (3, 10, 30, 100)
WORKER_FLOPS = {"CPU, 100 GFLOP/s": 1e11, "GPU, 4 TFLOP/s": 4e12}
# Of one tile: its FLOP, and the bytes out and back.
TILES = {
    "denoiser, 128x128 pixels": (8.3e9, 249e3, 197e3),
    "ResNet-18, 2 samples": (7.3e9, 1204e3, 80),
}


@torch.no_grad()
def cpu_seconds_per_job(cluster: ap.Cluster, floats: int, jobs: int) -> dict[str, float]:
    (redis,) = (child for child in psutil.Process().children() if "server" in child.name())
    processes = {"master": psutil.Process(), "Redis": redis}
    fast = ap.distribute(torch.nn.ReLU(), cluster, split="batch", tile=1)
    x = torch.randn(jobs, floats)
    fast(x)
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    started = time.perf_counter()
    assert all(torch.equal(out, x.relu()) for out in [fast(x) for _ in range(3)][-1:])
    seconds = (time.perf_counter() - started) / 3
    print(f"{jobs / seconds:6.0f} jobs/s of {4 * floats:,} bytes each way, here")
    return {n: (sum(p.cpu_times()[:2]) - before[n]) / jobs / 3 for n, p in processes.items()}


def cpu_costs(way: str) -> dict[str, tuple[float, float]]:
    """Returns each process's seconds for a job, and for a byte."""
    # With a Redis of the user's, nothing takes the short cut through files.
    with own_redis() as url, ap.local(2, device="cpu", redis_url=url) as cluster:
        small, large = (
            cpu_seconds_per_job(cluster, 8192, 1000),
            cpu_seconds_per_job(cluster, 1 << 18, 200),
        )
    costs = {
        name: (small[name], max(large[name] - small[name], 0) / (8 * ((1 << 18) - 8192)))
        for name in small
    }
    for name, (per_job, per_byte) in costs.items():
        print(f"{way}, {name}: {per_job * 1e3:.2f} ms a job, and {per_byte * 1e9:.2f} ms a MB")
    return costs


def main() -> None:
    torch.set_num_threads(1)
    cpu_costs("Through Redis")
    # A master opens its data plane only for other computers.
    with mock.patch.object(server, "listen_for", lambda _: socket.create_server(("127.0.0.1", 0))):
        costs = cpu_costs("On the data plane")
    print(f"Predicted speed-up over one worker, with {WORKERS} workers:")
    for tile, (flops, out, back) in TILES.items():
        center = max(per_job + per_byte * (out + back) for per_job, per_byte in costs.values())
        for kind, speed in WORKER_FLOPS.items():
            for link, rate in LINKS.items():
                most = flops / speed / max(center, max(out, back) / rate)
                print(
                    f"  {tile:<26}{kind:<18}{link:<12}", *(f"{min(n, most):6.1f}" for n in WORKERS)
                )


if __name__ == "__main__":
    main()
