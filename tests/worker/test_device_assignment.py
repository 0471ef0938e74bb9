import pytest

from add_package.worker.device_assignment import Hardware, assign


@pytest.mark.parametrize(
    ("gpus", "cores", "gigabytes", "count", "devices", "expected"),
    [
        (["cuda:0", "cuda:1"], 8, 16, None, [], [("cuda:0", 4), ("cuda:1", 4)]),
        (["cuda:0", "cuda:1"], 2, 16, 3, ["cuda"], [("cuda:0", 1), ("cuda:1", 1), ("cuda:0", 1)]),
        (["cuda:0", "cuda:1"], 8, 16, None, ["cuda:1"], [("cuda:1", 8)]),
        (["mps"], 8, 16, None, [], [("mps", 8)]),
        (["mps"], 2, 16, None, ["cpu"], [("cpu", 1), ("cpu", 1)]),
        ([], 5, 16, 2, [], [("cpu", 3), ("cpu", 2)]),
        ([], 4, 4, None, [], [("cpu", 2), ("cpu", 2)]),
        ([], 32, 64, None, [], [("cpu", 4)] * 8),
    ],
)
def test_workers_share_a_hosts_devices_and_cores(gpus, cores, gigabytes, count, devices, expected):
    assert assign(Hardware(gpus, cores, gigabytes << 30), count, devices) == expected


@pytest.mark.parametrize(
    ("text", "count", "threads"),
    [
        ("1", 2, [1, 1]),
        ("4", None, [4, 4]),
        (" 3,1", None, [3, 3]),
        ("32", None, [32]),
        *((unusable, 2, [4, 4]) for unusable in ("", "0", "-2", "many")),
    ],
)
def test_workers_honour_omp_num_threads(monkeypatch, text, count, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert [each.threads for each in assign(Hardware([], 8, 1 << 40), count, [])] == threads
