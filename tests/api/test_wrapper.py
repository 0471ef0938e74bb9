"""The module that `distribute` returns, and its options."""

import copy
import io
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import add_package as ap
from support import EXACT, Net, conv, randn, small_cnn


class Classifier(nn.Module):
    classes = ("cat", "dog")

    def __init__(self):
        super().__init__()
        self.body, self.threshold = small_cnn(norm=True), 0.5
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x):
        return self.body(x).mean((2, 3)) * self.scale

    def predict(self, x):
        return self(x).softmax(1).gt(self.threshold).tolist()

    def stream(self, x):
        yield from map(self, x.split(2))

    def fit(self, x):
        def blur(samples):
            return F.conv2d(torch.stack(samples), torch.ones(3, 3, 1, 1).double())

        loader = DataLoader(
            x, 2, num_workers=1, collate_fn=blur, timeout=60, multiprocessing_context="fork"
        )
        return [self(batch) for batch in loader]

    def features(self, x):
        return self.body(x)

    def train(self, mode=True):
        super().train(mode)
        self.body[1].eval()
        return self

    def compile(self, loss):
        self.loss = loss


def test_the_wrapper_shares_the_models_state(in_process):
    model = Classifier()
    fast = ap.distribute(model, in_process)
    assert isinstance(fast, nn.Module)
    assert list(fast.state_dict()) == list(model.state_dict())
    assert list(map(id, fast.parameters())) == list(map(id, model.parameters()))
    assert list(map(id, fast.buffers())) == list(map(id, model.buffers()))
    assert fast.eval() is fast
    assert not model.training
    assert model.train().training == fast.training
    assert fast.float() is fast
    assert model.body[0].weight.dtype == torch.float32
    fast.load_state_dict({name: x + 1 for name, x in model.state_dict().items()})
    assert model.scale == 3


def test_the_models_own_attributes_and_methods_work_through_it(in_process, pinned):
    model, x = Classifier().eval(), randn(4, 3, 8, 8)
    fast = ap.distribute(model, in_process, split="batch")
    fast.threshold = 0.4
    fast.compile(loss="mine")
    assert (model.threshold, model.loss, fast.classes) == (0.4, "mine", ("cat", "dog"))
    assert not fast.train().body[1].training
    assert fast.predict(x) == model.predict(x)
    assert fast.last_run.remote_fraction == 1
    torch.testing.assert_close(fast.features(x[:1]), model.features(x[:1]), **EXACT)
    assert fast.last_run.jobs == 1
    with pytest.raises(AttributeError, match="nothing"):
        _ = fast.nothing
    layers = ap.distribute(model.body, in_process)
    assert (len(layers), layers[0], list(layers)) == (5, model.body[0], list(model.body))


def test_hooks_on_the_wrapper_and_on_the_model_run_once(in_process):
    model, seen = small_cnn(), []
    fast = ap.distribute(model, in_process, split="space", tile=4)
    fast.register_forward_pre_hook(lambda module, args: seen.append("before"))
    model[0].register_forward_hook(lambda module, args, y: seen.append(tuple(y.shape)))
    fast.register_forward_hook(lambda module, args, y: y * 0)
    assert not fast(randn(1, 3, 12, 12)).any()
    assert seen == ["before", (1, 4, 12, 12)]


def test_a_copy_and_a_saved_wrapper_are_independent_and_distributed(cluster, pinned, monkeypatch):
    model, x = small_cnn(), randn(2, 3, 8, 8)
    fast, file, expected = ap.distribute(model, cluster, split="batch"), io.BytesIO(), model(x)
    fast(x)
    torch.save(fast, file)
    assert cluster._address.password.encode() not in file.getvalue()
    monkeypatch.setattr("add_package.cluster.connect._default", cluster)
    others = copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model[0].weight.data.zero_()
    for other in others:
        torch.testing.assert_close(other(x), expected, **EXACT)
        assert other.last_run.jobs == 2


def test_split_none_needs_no_cluster():
    model, x = small_cnn(), randn(2, 3, 8, 8)
    fast = ap.distribute(model, split="none")
    assert torch.equal(fast(x), model(x))
    assert (fast.last_run.jobs, fast.last_run.remote_fraction) == (0, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "rows"}, "Choose one of 'auto'"),
        ({"split": "batch", "tile": 0}, "at least 1"),
        ({"split": "space", "tile": 2.5}, "whole number"),
        ({"split": "space", "tile": "64"}, "whole number"),
        ({"split": "batch", "tile": (2, 2)}, "Only split='space'"),
        ({"tile": 64}, "Add split='space'"),
        ({"norm": "fast"}, "Choose 'exact' or 'tile'"),
        ({"norm": "tile", "split": "space"}, "is a batch split"),
        ({"wire": torch.int8}, "Choose None"),
    ],
)
def test_a_wrong_option_says_what_would_work(in_process, options, message):
    with pytest.raises(ap.Error, match=message):
        ap.distribute(conv(), in_process, **options)


def test_wrong_objects_are_named(in_process):
    with pytest.raises(ap.Error, match="got the class Classifier"):
        ap.distribute(Classifier, in_process)
    with pytest.raises(ap.Error, match="cluster is a str"):
        ap.distribute(conv(), "laptop2")
    with pytest.raises(ap.Error, match="has 2 spatial axes"):
        ap.distribute(conv(), in_process, split="space", tile=(4, 4, 4))(randn(1, 3, 8, 8))


MISTAKES = {
    "channels": (lambda: small_cnn(), (2, 4, 8, 8), torch.float64),
    "dtype": (lambda: small_cnn(), (2, 3, 8, 8), torch.float32),
    "integers": (lambda: small_cnn(), (2, 3, 8, 8), torch.int64),
    "rank": (lambda: small_cnn(), (8, 8), torch.float64),
    "too small, deep inside": (lambda: small_cnn(), (2, 3, 1, 1), torch.float64),
    "linear": (lambda: small_cnn().append(nn.Linear(9, 2).double()), (2, 3, 8, 8), torch.float64),
    "late dtype": (lambda: small_cnn().append(conv(2, 2).float()), (2, 3, 8, 8), torch.float64),
    "norm dtype": (lambda: small_cnn().append(nn.BatchNorm2d(2)), (2, 3, 8, 8), torch.float64),
    "norm size": (
        lambda: small_cnn().append(nn.BatchNorm2d(5).double()),
        (2, 3, 8, 8),
        torch.float64,
    ),
    "one value": (lambda: small_cnn(norm=True), (1, 3, 1, 1), torch.float64),
    "view": (lambda: Net(lambda s, x: s.a(x).view(7, -1), a=conv()), (2, 3, 8, 8), torch.float64),
    "sum": (lambda: Net(lambda s, x: s.a(x) + x[..., 1:], a=conv()), (2, 3, 8, 8), torch.float64),
    "pool": (
        lambda: Net(lambda s, x: F.max_pool2d(s.a(x), 2, 2, 3), a=conv()),
        (2, 3, 8, 8),
        torch.float64,
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_pytorchs_own_error_before_any_job(cluster, name):
    build, shape, dtype = MISTAKES[name]
    model, x = build(), torch.ones(shape, dtype=dtype)
    with pytest.raises((RuntimeError, ValueError)) as plain:
        model(x)
    fast = ap.distribute(model, cluster, split="space")
    with pytest.raises(plain.type) as ours:
        fast(x)
    assert str(ours.value) == str(plain.value)
    assert fast.last_run.bytes_sent == 0


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: x.sort().values, "sort: it is not among the ops that workers compute"),
        (lambda self, x: x, "no layer that the workers can compute"),
        (lambda self, x: checkpoint(self.a, x, use_reentrant=False), "inside a checkpoint"),
    ],
)
def test_a_named_split_that_runs_no_job_warns_once(in_process, caplog, forward, reason):
    model, x = Net(forward, a=conv()), randn(2, 3, 4, 4)
    ap.distribute(model, in_process)(x), ap.distribute(model.a, in_process, split="space")(x)
    assert not warnings_of(caplog)
    fast = ap.distribute(model, in_process, split="space")
    fast(x), fast(x), fast(x[:1])
    (warning,) = warnings_of(caplog)
    assert "split='space'" in warning and reason in warning


def test_a_batch_norm_that_cannot_get_its_groups_warns_once(in_process, caplog):
    def forward(self, x):
        return checkpoint(self.norm, self.a(x), use_reentrant=False)

    model = Net(forward, a=conv(), norm=nn.BatchNorm2d(3).double())
    fast = ap.distribute(model, in_process, split="batch", norm="tile", tile=2)
    fast(randn(4, 3, 4, 4)), fast(randn(4, 3, 4, 4))
    (warning,) = warnings_of(caplog)
    assert "norm='tile'" in warning and "inside a checkpoint" in warning


@pytest.mark.parametrize("method", ["stream", "fit"])
def test_generators_and_forked_loaders_work_in_the_models_methods(cluster, pinned, method):
    if method == "fit" and sys.platform != "linux":
        pytest.skip("no fork")
    model, x = Classifier().eval(), randn(4, 3, 8, 8)
    fast = ap.distribute(model, cluster, split="batch")
    actual, expected = (list(getattr(net, method)(x)) for net in (fast, model))
    torch.testing.assert_close(actual, expected, **EXACT)
    assert fast.last_run.jobs == 2


def test_the_wrapper_hides_no_name_of_the_model(in_process):
    fast = ap.distribute(Net(None, _model=(inner := conv()), _options=5), in_process)
    assert (fast._model, fast._options) == (inner, 5)
