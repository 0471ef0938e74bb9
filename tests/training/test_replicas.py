"""A copy of the user's model, loss and optimizer trains as the original would, or we say so."""

import copy
import functools
import itertools
import logging
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import add_package as ap
import model_zoo
import training_fixtures
from add_package.replication import data_payload
from add_package.training.coordinator import round_builder
from support import Net
from training_fixtures import accuracy, cnn, loader, patterns, sgd

LOSS = F.cross_entropy


def train(model, cluster, loss_fn=LOSS, optimizer=None, epochs=3, batches=None):
    optimizer = optimizer or sgd(model)
    for _ in range(epochs):
        ap.train_epoch(model, batches or loader(), loss_fn, optimizer, cluster)


@pytest.fixture(autouse=True)
def only_our_warnings(caplog):
    caplog.handler.addFilter(ours := logging.Filter("add_package"))
    yield
    caplog.handler.removeFilter(ours)


def keras_cnn(keras):
    layers = keras.layers
    front = [keras.Input((1, 8, 8)), layers.Permute((2, 3, 1)), layers.RandomZoom(0.001)]
    front.append(layers.Conv2D(4, 3, padding="same"))
    middle = [layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.Dropout(0.1)]
    return keras.Sequential([*front, *middle, layers.Flatten(), layers.Dense(4)])


@torch.no_grad()
def keras_accuracy(model):
    images, labels = patterns().tensors
    return (model(images).argmax(1) == labels).float().mean()


def test_a_keras_model_learns(cluster, spread, caplog, keras):
    train(model := keras_cnn(keras), cluster, epochs=2)
    assert sum(batches for _, batches in spread) > 115 and not caplog.text
    assert keras_accuracy(model) > 0.9


def test_keras_in_training_mode_has_statistics_and_masks_of_its_own(
    cluster, spread, caplog, keras, tmp_path
):
    class Masks(keras.layers.Dropout):  # Keras could not load a class that nobody has registered.
        def call(self, x, training=False):
            with (tmp_path / f"{os.getpid()}.masks").open("a") as file:
                print(super().call(torch.ones(64), training=True).tolist(), file=file)
            return x

    images = keras.Input((1, 8, 8))
    x = Masks(0.5)((inner := keras_cnn(keras))(images))
    for _ in range(150):  # Deeper than Python's recursion limit allows a pickle to go.
        x = keras.layers.Identity()(x)
    model = Net(lambda self, x: self.net(x, training=True), net=keras.Model(images, x))
    for path in tmp_path.glob("*.masks"):
        path.unlink()
    train(model, cluster, epochs=2, batches=loader(batch_size=16))
    assert spread and not caplog.text and keras_accuracy(inner) > 0.9
    masks = [line for path in tmp_path.glob("*.masks") for line in path.read_text().splitlines()]
    assert len(set(masks)) == len(masks) == 64
    with torch.no_grad():
        variance = inner.layers[2](inner.layers[0](patterns().tensors[0])).var((0, 1, 2))
    torch.testing.assert_close(inner.layers[3].moving_variance.value, variance, rtol=0.4, atol=0)


@pytest.mark.parametrize(
    "kind", ["Rebuilt", "Restored", "ByReference", "ThroughGlobal", "compiled"]
)
def test_a_model_with_a_pickle_of_its_own_learns(cluster, spread, caplog, kind):
    inner = cnn() if kind == "compiled" else getattr(training_fixtures, kind)()
    train(torch.compile(inner, backend="eager") if kind == "compiled" else inner, cluster)
    assert sum(batches for _, batches in spread) > 170 and not caplog.text
    assert accuracy(inner if kind == "compiled" else inner.net) > 0.9


@pytest.mark.parametrize("kind", ["Cloning", "ThroughCache"])
def test_a_replica_that_would_not_train_its_weights_is_caught(cluster, spread, caplog, kind):
    train(model := getattr(training_fixtures, kind)(), cluster, epochs=1)
    assert spread == [] and "its replica would not learn" in caplog.text
    assert accuracy(model.net) > 0.8


def with_list_in_closure(model):
    losses = []

    def loss_fn(output, target):
        losses.append((loss := LOSS(output, target)).item())
        return loss

    return loss_fn


def with_sum_in_tensor(model):
    right = torch.zeros(4)

    def loss_fn(output, target):
        right.index_add_(0, target, (output.argmax(1) == target).float())
        return LOSS(output, target)

    return loss_fn


def with_metric(model):
    metric = model_zoo.library("torchmetrics").Accuracy("multiclass", num_classes=4)

    def loss_fn(output, target):
        metric.update(output, target)
        return LOSS(output, target)

    return loss_fn


def with_counter_in_hook(model):
    calls = 0

    def hook(*arguments):
        nonlocal calls
        calls += 1

    model[0].register_forward_hook(hook)
    return LOSS


def with_attribute(model):
    model[2] = Net(lambda self, x: setattr(self, "calls", self.calls + 1) or x.relu(), calls=0)
    return LOSS


def with_rebound_dict(model):
    def count(self, x):
        self.totals = {name: total + len(x) for name, total in self.totals.items()}
        return x.relu()

    model[2] = Net(count, totals={"samples": 0})
    return LOSS


def with_iterator(model):
    steps = itertools.count(1)
    return lambda output, target: next(steps) and LOSS(output, target)


SIDE_EFFECTS = {
    "model.2 (Net: totals)": with_rebound_dict,
    "steps (count": with_iterator,
    "loss_fn's losses (list)": with_list_in_closure,
    "loss_fn's right (Tensor)": with_sum_in_tensor,
    "loss_fn's metric (MulticlassAccuracy": with_metric,
    "logged_loss's HISTORY (list)": lambda model: training_fixtures.logged_loss,
    "hook's calls": with_counter_in_hook,
    "model.2 (Net: calls)": with_attribute,
}


@pytest.mark.parametrize("name", SIDE_EFFECTS)
def test_state_that_cannot_come_back_is_named_once(cluster, spread, caplog, name):
    model = cnn()
    train(model, cluster, SIDE_EFFECTS[name](model))
    (warning,) = caplog.messages
    assert name in warning and "For metrics" in warning


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_ordinary_models_give_no_warning(cluster, spread, caplog):
    def forward(self, x):
        x = checkpoint(self.features, x, use_reentrant=False).flatten(2)
        self.positions.setdefault((x.shape[1:], os.getpid()), torch.arange(16.0) / 16)
        self.auxiliary = x.square().mean()
        return self.head(self.attention(self.lstm(x)[0]).flatten(1))

    model = Net(
        forward,
        features=nn.Sequential(*cnn()[:4], nn.Dropout2d(0.1), nn.LazyConv2d(4, 1)),
        lstm=nn.LSTM(16, 8, batch_first=True),
        attention=nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        head=nn.utils.weight_norm(nn.Linear(32, 4)),
        positions={},
    )
    prune.l1_unstructured(model.features[0], "weight", 0.2)
    optimizer = torch.optim.AdamW(model.parameters())

    def clip(*arguments):
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    optimizer.register_step_pre_hook(clip)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=128)
    loss_fn = nn.CrossEntropyLoss(torch.ones(4))
    for _ in range(2):
        ap.train_epoch(model, loader(), loss_fn, optimizer, cluster, scheduler=scheduler)
    assert spread and not caplog.text


def test_a_step_that_the_user_has_wrapped_stays_wrapped(cluster, spread):
    model = cnn()
    optimizer, bias = sgd(model), model[5].bias.detach().clone()
    scheduler, step = torch.optim.lr_scheduler.StepLR(optimizer, 1000), optimizer.step

    @functools.wraps(step)
    def step_without_the_bias():
        model[5].bias.grad = None
        step()

    optimizer.step = step_without_the_bias
    ap.train_epoch(model, loader(), LOSS, optimizer, cluster, scheduler=scheduler)
    assert spread and model[5].bias.equal(bias)


def test_schedule_free_ends_its_warm_up_and_learns(cluster, spread, caplog):
    schedulefree, model, steps = pytest.importorskip("schedulefree"), cnn(), [0]
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), 0.02, warmup_steps=60)
    for _ in range(4):
        optimizer.train()
        train(model, cluster, optimizer=optimizer, epochs=1)
        optimizer.eval()
        steps.append(optimizer.param_groups[0]["k"])
    assert steps == sorted(set(steps)) and steps[-1] > 100
    assert optimizer.param_groups[0]["scheduled_lr"] >= 0.02  # A replica may have boosted it.
    assert accuracy(model) > 0.9 and not caplog.text


def test_prodigy_keeps_its_step_size_and_learns(cluster, spread, caplog):
    optimizer = pytest.importorskip("prodigyopt").Prodigy((model := cnn()).parameters())
    train(model, cluster, optimizer=optimizer)
    group = optimizer.param_groups[0]
    assert group["d"] > 1e-4 and group["k"] == optimizer.state[model[0].weight]["step"] > 80
    assert accuracy(model) > 0.9 and not caplog.text


def test_the_masters_groups_never_overwrite_a_replicas_own(
    cluster, spread, pin_plan, caplog, monkeypatch
):
    """The master trains too, while the data travels, and so counts steps of its own."""
    pin_plan(is_remote=True, bytes_per_second=1e15)  # The optimizer's state is always fetched.
    monkeypatch.setattr(data_payload, "_BLOCK_BYTES", 32 << 10)
    monkeypatch.setattr(round_builder, "_DATA_BYTES", 1)
    model, data = cnn(), patterns(2048)
    data.tensors[0][0, 0, 0, 0] = os.getpid() % 1000 / 1000
    optimizer, batches = training_fixtures.Counting(model.parameters()), loader(data)
    group = optimizer.param_groups[0]
    train(model, cluster, optimizer=optimizer, epochs=2, batches=batches)
    assert spread and not caplog.text and group["steps"] == len(group["history"]) > 6
    assert group["lr"] == pytest.approx(0.02 * 0.999 ** group["steps"])

    group.update(steps=0, history=[], lr=0.02)
    optimizer.state.clear()
    train(model, cluster, optimizer=optimizer, epochs=1, batches=batches)
    assert not caplog.text and 1 < group["steps"] <= 256


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("function", ["conv2d", "conv_transpose2d"])
def test_a_strided_1x1_convolution_has_the_right_gradient(
    cluster, spread, caplog, function, is_checkpointed
):
    def convolve(x, weight):
        return getattr(F, function)(x, weight, stride=2)

    def forward(self, x):
        x = self.first(x)
        if is_checkpointed:
            y = checkpoint(convolve, x, self.weight, use_reentrant=False)
        else:
            y = convolve(x, self.weight)
        exact = self.weight.detach().double().requires_grad_()
        convolve(x.detach().double(), exact).square().mean().backward()
        (found,) = torch.autograd.grad(y.square().mean(), self.weight, retain_graph=True)
        torch.testing.assert_close(found, exact.grad.float(), rtol=1e-3, atol=1e-4)
        return y.mean((2, 3))

    shape = (8, 3, 1, 1) if function == "conv2d" else (3, 8, 1, 1)
    model = Net(
        forward, first=nn.Conv2d(2, 3, 3, padding=1), weight=nn.Parameter(torch.randn(shape))
    )
    data = torch.utils.data.TensorDataset(torch.randn(256, 2, 32, 32), torch.arange(256) % 4)
    before, workers = copy.deepcopy(model.weight), {w.id for w in cluster.workers()}
    train(model, cluster, epochs=1, batches=loader(data))
    assert spread and not caplog.text and not model.weight.equal(before)
    assert {w.id for w in cluster.workers()} == workers
