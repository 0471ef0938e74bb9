"""PyTorch's private names are in one module, and a release that lacks one costs only speed."""

import ast
import copy
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import add_package as ap
import training_fixtures
from add_package import torch_compat
from support import EXACT, randn, small_cnn

PACKAGE = Path(ap.__file__).parent


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(path):
    """Those that are imported from torch, and the attributes that one of its classes has."""
    objects = torch.ones(1), torch.ones(1).untyped_storage(), nn.Linear(1, 1)
    objects += torch.optim.SGD(objects[-1].parameters()), iter(torch.utils.data.DataLoader([1]))
    of_torch = {name for item in objects for name in dir(item) if is_private(name)}
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if parts[0] == "torch" and any(map(is_private, parts)):
                    yield ".".join(parts)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            is_own = text.count(".") == 1 and text.startswith("self.")
            if text.startswith("torch.") or (node.attr in of_torch and not is_own):
                yield text


def test_no_other_module_uses_a_private_name_of_pytorch():
    found = {path.name: [*private_names(path)] for path in PACKAGE.rglob("*.py")}
    assert [name for name, names in found.items() if names] == ["torch_compat.py"], {
        name: names for name, names in found.items() if names
    }


@pytest.mark.parametrize("feature", torch_compat._NAMES)
def test_this_release_has_every_name(feature):
    assert torch_compat.lacking(feature) is None


def remove(monkeypatch, name):
    """Removes a name from torch, and has the names checked again, which happens once a process."""
    monkeypatch.setattr(torch_compat, "lacking", torch_compat.lacking.__wrapped__)
    owner, _, last = name.rpartition(".")
    monkeypatch.delattr(attrgetter(owner)(torch), last)


@pytest.mark.parametrize(
    "name",
    [
        "_C._autograd._top_saved_tensors_default_hooks",
        "_C._swap_tensor_impl",
        "_functorch.vmap._vmap_increment_nesting",
        "_subclasses.FakeTensorMode",
    ],
)
def test_without_one_the_call_is_plain_and_says_why(in_process, monkeypatch, caplog, name):
    model, x = small_cnn(), randn(2, 3, 8, 8)
    fast = ap.distribute(model, in_process, split="batch")
    remove(monkeypatch, name)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x), **EXACT)
    assert fast.last_run.jobs == 0
    assert f"lacks torch.{name}" in fast.last_run.on_master["forward"]
    assert [name in record.getMessage() for record in caplog.records] == [True]
    assert name in ap.explain(fast, x)
    with pytest.raises(ap.Error, match=name):
        ap.infer_into(fast, x.numpy(), np.zeros((2, 2, 4, 4)))


@pytest.mark.parametrize(
    "name", ["utils._pytree.tree_map", "utils.data._utils.worker._worker_info"]
)
def test_without_one_an_epoch_is_the_plain_loop_and_says_why(
    cluster, spread, monkeypatch, caplog, name
):
    model = training_fixtures.cnn()
    twin, batches = copy.deepcopy(model), training_fixtures.loader(shuffle=False)
    optimizer = training_fixtures.sgd(model)
    expected = [
        training_fixtures.plain_epoch(twin, batches, F.cross_entropy, o)
        for o in [training_fixtures.sgd(twin)] * 2
    ]
    monkeypatch.setattr("torch.utils.data.get_worker_info", lambda: None)
    remove(monkeypatch, name)
    losses = [ap.train_epoch(model, batches, F.cross_entropy, optimizer, cluster) for _ in range(2)]
    assert (losses, spread) == (pytest.approx(expected), [])
    assert [name in record.getMessage() for record in caplog.records] == [True]


def test_a_call_leaves_no_patch_behind(in_process):
    owners = [owner for owner, *_ in torch_compat._patches(None)]
    fast = ap.distribute(small_cnn(), in_process, split="batch")
    fast(randn(2, 3, 8, 8))
    before = [dict(vars(owner)) for owner in owners]
    fast(randn(2, 3, 8, 8))
    assert [dict(vars(owner)) for owner in owners] == before
    assert "as_subclass" not in vars(torch.Tensor)
