"""Folders of pictures, data sets that read them, and a host that cannot see them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import Dataset

from support import wait_until


def write_pictures(folder, count=96, size=8, seed=0):
    """Four classes of noisy pictures, in a folder each. Returns their paths."""
    means = np.random.default_rng(0).integers(40, 216, (4, size, size, 3))
    generator, paths = np.random.default_rng(seed), []
    for number in range(count):
        paths.append(Path(folder, f"class {number % 4}", f"{number:04}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        pixels = means[number % 4] + generator.normal(0, 30, (size, size, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(paths[-1])
    return sorted(paths)


def to_tensor(picture):
    return torch.tensor(np.array(picture)).permute(2, 0, 1).double() / 128 - 1


class Pictures(Dataset):
    """Sample i is a picture, its class and its path. `read` takes the path as text."""

    def __init__(self, paths, read=Image.open):
        self.paths, self.read = list(paths), read

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = str(self.paths[index])
        return to_tensor(self.read(path)), int(Path(path).stem) % 4, path


class Laptop:
    """`add-package worker` in a mount namespace, in which the folder `hidden` is empty."""

    def __init__(self, cluster, folder, name, *, disk=None, **env):
        """`disk` is the size of a file system for its cache."""
        self.name, self.hidden, self.home = name, folder / "hidden", folder / name
        for path in (self.hidden, self.home):
            path.mkdir(exist_ok=True)
        mounts = 'mount -t tmpfs none "$1"' + f' && mount -t tmpfs -o size={disk} none "$2"' * bool(
            disk
        )
        inside = ["unshare", "--mount", "sh", "-c", f'{mounts} && shift 2 && exec "$@"', "sh"]
        worker = [sys.executable, "-m", "add_package", "worker", "--workers=1", "--device=cpu"]
        env = os.environ | env | {"ADD_PACKAGE_URL": cluster._address.url(), "OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            [*inside, self.hidden, self.home, *worker, "--name", name],
            env=env | {"ADD_PACKAGE_WORKER_HOME": str(self.home)},
            cwd=self.home,
        )
        self._cluster = cluster

    def wait(self):
        """Returns its worker, once the master knows that too."""
        workers = lambda: (w for w in self._cluster._queue.workers if w.ready)  # noqa: E731
        is_ours = lambda w: w.host == self.name and psutil.pid_exists(w.pid)  # noqa: E731
        return wait_until(lambda: next(filter(is_ours, workers()), None))

    def files(self, folder):
        """The names of the files that its mirror of a folder holds, with their inodes."""
        roots = self.home.glob(f"files-1/*/{folder.relative_to(folder.anchor)}")
        found = ((path, root) for root in roots for path in root.rglob("*") if path.is_file())
        return {path.relative_to(root).as_posix(): path.stat().st_ino for path, root in found}

    def close(self):
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        self.process.kill()
        wait_until(lambda: all(w.host != self.name for w in self._cluster._queue.workers))
