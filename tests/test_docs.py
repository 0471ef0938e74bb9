"""The manual's code runs, and what it quotes of the product is still so."""

import ast
import contextlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import add_package as ap
from add_package.broker.keys import KEYS, PROTOCOL
from folder_fixtures import write_pictures

ROOT = Path(__file__).parents[1]
PAGES = {page.relative_to(ROOT / "docs").as_posix(): page for page in ROOT.glob("docs/**/*.md")}
PAGES = dict(sorted(PAGES.items())) | {"README.md": ROOT / "README.md"}
# The pages whose code is a whole script: the libraries that it needs, and what it must print.
SCRIPTS = {
    "tutorial.md": ([], ["24 jobs in", "The same as plain PyTorch: True"]),
    "guides/folder.md": (["torchvision"], ["Epoch 3: loss"]),
    "guides/keras.md": (["keras"], ["val_accuracy", "workers did 100%"]),
    "guides/large-images.md": ([], ["workers did 100%"] * 2),
    "guides/sweeps.md": ([], ["rate 0.1: loss 0.0000"]),
    "guides/trainers.md": (["lightning", "transformers", "ultralytics"], ["workers did 100%"] * 3),
}

# The names that a fragment may take for granted, beside `cluster`.
PREAMBLE = """
import numpy as np, torch, add_package as ap
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model = nn.Sequential(
    nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
)
x, y = torch.randn(8, 3, 32, 32), torch.randint(10, (8,))
loader = DataLoader(TensorDataset(x, y), batch_size=2)
criterion = loss_fn = nn.CrossEntropyLoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
fast = ap.distribute(model, cluster, split="batch")
train_and_score = lambda rate: 1 - rate
"""
PRINTED = {
    "api.md": ["Matches plain PyTorch"],
    "dashboard.md": ["workers did 100%"],
    "tasks.md": ["0.6633", "{'C': 10}"],
}


def read(name):
    return PAGES[name].read_text("utf-8")


def blocks(name, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", read(name), re.DOTALL)


def quoted_in_first_column(text):
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]


@pytest.mark.parametrize(
    "name", [name for name in PAGES if blocks(name) and name not in {*SCRIPTS, "contributing.md"}]
)
def test_the_code_of_a_page_runs_from_top_to_bottom(master, monkeypatch, tmp_path, capsys, name):
    """Whichever way it gets a cluster, it gets the tests' own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("add_package.cluster.connect._default", master)
    with contextlib.ExitStack() as opened:

        def connect(*args, real=ap.connect, **kwargs):
            return opened.enter_context(real(master._address.url()))

        monkeypatch.setattr(ap, "connect", connect)
        monkeypatch.setattr(ap, "local", connect)
        names = {"__name__": "__main__", "cluster": master}
        for number, code in enumerate([PREAMBLE, *blocks(name)]):
            exec(compile(code, f"block {number} of {name}", "exec"), names)
    printed = capsys.readouterr().out
    assert [text for text in PRINTED.get(name, []) if text not in printed] == []


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_scripts_of_the_tutorial_and_the_guides_run_as_they_stand(cluster, tmp_path, name):
    libraries, expected = SCRIPTS[name]
    if missing := [library for library in libraries if not importlib.util.find_spec(library)]:
        pytest.skip(f"no {missing[0]}")
    write_pictures(tmp_path / "photos", 64)
    (tmp_path / "script.py").write_text("\n".join(blocks(name)))
    env = {**os.environ, "ADD_PACKAGE_URL": cluster._address.url(), "HF_HUB_OFFLINE": "1"}
    env |= {"YOLO_CONFIG_DIR": str(tmp_path), "YOLO_OFFLINE": "true"}
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(done.stdout.count(text) >= expected.count(text) for text in expected), done.stdout


def test_the_manual_has_one_spelling_for_starting_a_cluster():
    assert sum(read(name).count("init_compute") for name in PAGES) == 1
    assert not [name for name in PAGES if re.search(r"run\.py (up|invite|join)\b", read(name))]


def test_an_op_can_be_added_as_contributing_says(tmp_path):
    for folder in ("add_package", "tests", "benchmarks"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__py*"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (rule,), (row,) = blocks("contributing.md"), blocks("contributing.md", "text")
    rules, table = tmp_path / "add_package/tiling/rules", tmp_path / "tests/op_cases.py"
    (rules / "triangle.py").write_text(rule)
    with (rules / "__init__.py").open("a") as file:
        file.write("from add_package.tiling.rules import triangle\n")
    table.write_text(table.read_text().replace("\nOPS = {\n", f"\nOPS = {{\n{row}"))

    tests = ["tests/tiling/test_ops.py", "-k", "tril", "-m", "not gpu"]
    command = [sys.executable, "-m", "pytest", "--basetemp", tmp_path / "temp", *tests]
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " 5 passed" in done.stdout


def test_links_lead_to_files_and_headings():
    for page in [*PAGES.values(), ROOT / "examples/README.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page, file, anchor)


def test_the_modules_that_are_named_exist():
    folders = (ROOT, ROOT / "add_package", ROOT / "add_package/training")
    for name in ("architecture.md", "contributing.md"):
        for module in re.findall(r"`((?!add_package)\w+/[\w/]+\.(?:py|lua))`", read(name)):
            assert any((folder / module).exists() for folder in folders), module


def test_every_redis_key_is_described():
    section = read("architecture.md").split("## Redis keys")[1].split("\n## ")[0]
    described = [
        key.replace("{protocol}", str(PROTOCOL)) for key in quoted_in_first_column(section)
    ]
    assert sorted(described) == sorted(KEYS.values())


def test_troubleshooting_quotes_messages_that_exist():
    modules = (ast.parse(file.read_text("utf-8")) for file in ROOT.glob("add_package/**/*.py"))
    nodes = (node for module in modules for node in ast.walk(module))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = quoted_in_first_column(read("troubleshooting.md"))
    assert quotes
    assert [
        part for quote in quotes for part in quote.split("...") if part.strip() not in texts
    ] == []
