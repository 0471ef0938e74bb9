import csv
import json
import signal
import sys
from functools import partial
from xml.etree import ElementTree

import pytest
import torch

import add_package as ap
from add_package.bench import workloads
from add_package.cli import main
from support import wait_until


@pytest.mark.usefixtures("dealt")
def test_bench_prints_and_writes_checked_rows(cluster, center, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ADD_PACKAGE_URL", cluster._address.url())
    command = "bench denoiser resnet-training --quick --rounds 1 --split batch --split space --json"
    out = tmp_path / "out"
    assert main([*command.split(), "--out", str(out)]) == 0
    printed, table = capsys.readouterr()
    document = json.loads((out / "results.json").read_text())
    assert json.loads(printed) == document
    assert document["version"] == 1
    cases = [(row["split"], row["workers"], row["workers_used"]) for row in document["rows"]]
    assert cases[3:] == [("batch", 1, 1), ("batch", 2, 2), ("space", 2, 2)]
    for row in document["rows"]:
        assert row["compute"] + row["transfer"] + row["waiting"] == pytest.approx(1)
        assert f"{row['speedup']:.2f}x" in table
    assert len(list(csv.DictReader((out / "results.csv").read_text().splitlines()))) == 6
    assert len(ElementTree.parse(out / "speedup.svg").findall("{*}rect")) == 1 + 6
    assert "no work 'alexnet'" in center.run("bench", "alexnet", code=2)[1]


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_an_interrupted_benchmark_keeps_its_rows(cluster, center, tmp_path):
    env, file = {"ADD_PACKAGE_URL": cluster._address.url()}, tmp_path / "results.json"
    # A background job would ignore the signal.
    allow_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    arguments = "bench", *["lenet"] * 999, "--out", tmp_path
    process = center.start(*arguments, env=env, preexec_fn=allow_ctrl_c)
    wait_until(file.exists)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    assert json.loads(file.read_text())["rows"]


@pytest.mark.parametrize("shape", [(1, 3, 131, 260), (5, 3, 9, 9)], ids=["image", "batch"])
@torch.no_grad()
def test_the_tuned_baseline_computes_what_the_model_does(shape):
    model, x = workloads.WORKS["denoiser"].model(), torch.randn(shape)
    expected = model(x)
    torch.testing.assert_close(workloads.tuned(model)(x), expected, rtol=0, atol=1e-6)


def test_a_wrong_result_fails_the_benchmark():
    for wrong in (1.01, float("nan")):
        gap = workloads.difference([torch.ones(2), torch.tensor([1, wrong])], [torch.ones(2)] * 2)
        with pytest.raises(ap.Error, match="differs from plain PyTorch"):
            workloads.check("ours", workloads.WORKS["denoiser"], gap)
