"""A U-Net of base width 8 on images that are far larger than its tiles, on two local workers.

Inference goes from one memmap to another, and is checked on crops. A training step, with BatchNorm
in eval mode, is checked at 1024x1024. Memory is each process's peak resident size.

It also compares the master's CPU time for a compressed file with that for loading it whole first,
and `infer_into` with an ordinary call for a deep network on an image that fits in memory.
"""

import tempfile
import threading
import time
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

import add_package as ap
from add_package.bench.models import UNet, upscaler

# Beyond the receptive field, and on the pooling grid.
_MARGIN, _CROP = 128, 256


def unet() -> UNet:
    torch.manual_seed(0)
    return UNet(8).eval()


def measure(title: str, work: Callable[[ap.Cluster], int]) -> None:
    with ap.local(2, device="cpu") as cluster:
        workers = [psutil.Process(worker.pid) for worker in cluster.workers()]
        servers = [child for child in workers[0].parent().children() if child not in workers]
        groups = {"worker": workers, "Redis": servers, "master": [psutil.Process()]}
        peaks, done = dict.fromkeys(groups, 0), threading.Event()

        def watch() -> None:
            while not done.wait(0.02):
                for name, group in groups.items():
                    peaks[name] = max(peaks[name], *(p.memory_info().rss for p in group))

        watcher, started = threading.Thread(target=watch), time.perf_counter()
        watcher.start()
        try:
            jobs = work(cluster)
        finally:
            done.set()
            watcher.join()
    sizes = ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in peaks.items())
    print(f"{title}: {time.perf_counter() - started:.1f} s, {jobs} jobs; {sizes}", flush=True)


def inference(side: int, folder: Path) -> None:
    model = unet()

    def open_both(mode: str) -> list[np.memmap]:
        return [np.memmap(folder / name, "f4", mode, shape=(side, side)) for name in ("in", "out")]

    source, _ = open_both("w+")
    for row in range(0, side, 256):
        source[row : row + 256] = np.random.default_rng(row).random((256, side), np.float32)
    source, out = open_both("r+")

    def work(cluster: ap.Cluster) -> int:
        ap.infer_into(fast := ap.distribute(model, cluster), source, out)
        return fast.last_run.jobs

    measure(f"Inference, {side}x{side}", work)
    for at in range(0, side - _CROP + 1, (side - _CROP) // 8 // 16 * 16):
        start = max(at - _MARGIN, 0)
        around, inner = slice(start, at + _CROP + _MARGIN), slice(at - start, at - start + _CROP)
        with torch.no_grad():
            expected = model(torch.tensor(source[around, around])[None, None])[0, 0, inner, inner]
        torch.testing.assert_close(torch.tensor(out[at : at + _CROP, at : at + _CROP]), expected)


def training(side: int) -> None:
    model, twin, x = unet(), unet(), torch.rand(1, 1, side, side)

    def work(cluster: ap.Cluster) -> int:
        fast = ap.distribute(twin, cluster, split="space" if side == 1024 else "auto")
        (fast(x) - x).square().mean().backward()
        return fast.last_run.jobs

    measure(f"Training step, {side}x{side}", work)
    if side == 1024:
        (model(x) - x).square().mean().backward()
        gradients = ([weight.grad for weight in net.parameters()] for net in (twin, model))
        torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-4)


def compressed(folder: Path) -> None:
    """One light layer, so that reading is a large part of the master's work."""
    # They are imported here, or they would count towards the other masters' memory.
    import nibabel
    import zarr

    random = np.random.default_rng(0)
    volume = random.integers(0, 999, (192, 192, 192), np.int16)
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), folder / "volume.nii.gz")
    image = random.integers(0, 64, (3072, 3072), np.uint8)
    sharded = zarr.create_array(
        folder / "image.zarr", data=image, chunks=(128, 128), shards=(1024, 1024)
    )
    cases = {
        ".nii.gz": (nibabel.load(folder / "volume.nii.gz").dataobj, torch.nn.Conv3d, 48),
        "Sharded zarr": (sharded, torch.nn.Conv2d, 200),
    }
    with ap.local(2, device="cpu") as cluster:
        for title, (source, layer, tile) in cases.items():
            fast = ap.distribute(layer(1, 1, 3, padding=1), cluster, split="space", tile=tile)
            outs = {way: np.empty(source.shape, np.float32) for way in ("whole", "direct")}
            seconds: dict[str, list[float]] = {way: [] for way in outs}
            for way in 5 * [*outs]:
                started = time.process_time()
                ap.infer_into(fast, source[...] if way == "whole" else source, outs[way])
                seconds[way].append(time.process_time() - started)
            np.testing.assert_allclose(*outs.values(), rtol=1e-4, atol=1e-2)
            whole, direct = map(np.median, seconds.values())
            print(f"{title}: {direct:.2f} s of CPU, against {whole:.2f} s if it is loaded whole")


def deep_network(side: int) -> None:
    """The two ways take turns. The first call of each plans, and is not counted."""
    torch.manual_seed(0)
    model, x = upscaler().eval(), torch.rand(1, 3, side, side)
    out = np.empty((3, 4 * side, 4 * side), np.float32)
    with ap.local(2, device="cpu") as cluster, torch.no_grad():
        fast = ap.distribute(model, cluster)
        ways = [lambda: ap.infer_into(fast, x[0].numpy(), out), lambda: fast(x)]
        rounds = [[timeit.timeit(way, number=1) for way in ways] for _ in range(4)]
        torch.testing.assert_close(torch.from_numpy(out), model(x)[0], rtol=1e-3, atol=1e-4)
    into, called = np.median(rounds[1:], axis=0)
    print(f"Upscaler, {side}x{side}: {into:.2f} s by infer_into, against {called:.2f} s for a call")


def main() -> None:
    """Each in a fresh master, so that its memory is its own."""
    with (
        ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh,
        tempfile.TemporaryDirectory() as folder,
    ):
        for side in (4096, 8192):
            fresh.submit(inference, side, Path(folder)).result()
        fresh.submit(compressed, Path(folder)).result()
        fresh.submit(deep_network, 192).result()
        for side in (1024, 2048, 4096):
            fresh.submit(training, side).result()
    print("The crops, and the gradients at 1024x1024, equal plain PyTorch's.")


if __name__ == "__main__":
    main()
