"""What a task changes in its process reaches no task that should not see it."""

import multiprocessing
import os
import random
import sys
import threading

import numpy as np
import torch

from task_fixtures import meet, unheard_of


def on_both_workers(cluster, folder, function):
    """Returns what `function` gives on each of the two workers."""

    def task():
        meet(folder, 2)
        return function()

    folder.mkdir()
    pending = [cluster.submit(unheard_of(task)) for _ in range(2)]
    return [future.result() for future in pending]


def test_what_a_task_changes_in_torch_reaches_no_other(cluster, tmp_path):
    def meddle():
        torch.set_default_dtype(torch.float16)
        torch.set_default_device("meta")
        torch.set_grad_enabled(False)
        (thread := threading.Thread(target=lambda: 1 / 0)).start()  # The worker must survive it.
        thread.join()
        os.chdir(tmp_path)
        sys.stdout.close()
        return os.getpid(), sys.stdin.read()

    def look():
        print(end="", flush=True)
        assert not os.path.samefile(".", tmp_path)  # noqa: PTH121
        return os.getpid(), torch.ones(1).dtype, torch.ones(1).device.type, torch.is_grad_enabled()

    pids = [worker.pid for worker in cluster.workers()]
    assert set(on_both_workers(cluster, tmp_path / "meddle", meddle)) == {(pid, "") for pid in pids}
    seen = on_both_workers(cluster, tmp_path / "look", look)
    assert set(seen) == {(pid, torch.float32, "cpu", True) for pid in pids}


def test_a_master_inherits_no_seed_variable_or_start_method_of_another(cluster, master, tmp_path):
    def meddle():
        os.environ["LEFT_BEHIND"] = "1"
        multiprocessing.set_start_method("spawn", force=True)
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return os.getpid()

    def draw():
        assert "LEFT_BEHIND" not in os.environ
        multiprocessing.set_start_method("spawn")  # It raises if one is set.
        return os.getpid(), random.random(), np.random.rand(), torch.rand(1).item()

    pids = on_both_workers(cluster, tmp_path / "meddle", meddle)
    first, second = on_both_workers(master, tmp_path / "draw", draw)
    assert {first[0], second[0]} == set(pids)
    assert all(one != other for one, other in zip(first, second, strict=True))
