"""`keras_fit` takes what `model.fit` takes, and the workers train."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import add_package as ap
from training_fixtures import patterns

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture(autouse=True)
def no_warning_of_ours(caplog):
    yield
    assert not [
        r.getMessage()
        for r in caplog.get_records("call")
        if r.name.startswith("add_package")
        and r.levelname == "WARNING"
        and "model.fit" not in r.getMessage()
    ]


def arrays():
    images, labels = patterns().tensors
    order = torch.randperm(len(labels))
    return images[order].permute(0, 2, 3, 1).double().numpy(), labels[order].numpy()


def compiled(keras, optimizer="adam", metrics=("accuracy",), **options):
    layers = keras.layers
    front = [keras.Input((8, 8, 1)), layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.8)]
    back = [layers.ReLU(), layers.Dropout(0.1), layers.Flatten(), layers.Dense(4, "softmax")]
    model = keras.Sequential(front + back)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=list(metrics), **options)
    return model


def on_workers(spread):
    return sum(batches for _, batches in spread)


def test_arrays_with_validation_and_epoch_callbacks(cluster, spread, keras, tmp_path, capsys):
    (x, y), callbacks = arrays(), keras.callbacks
    model = compiled(keras, keras.optimizers.Adam(0.01))
    given = [
        callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        callbacks.LearningRateScheduler(lambda epoch: 0.01 * (epoch < 3)),
        callbacks.EarlyStopping("val_accuracy", min_delta=0.5, patience=3),
        callbacks.CSVLogger(tmp_path / "log.csv"),
    ]
    history = ap.keras_fit(
        model, x, y, 16, 9, callbacks=given, validation_split=0.25, cluster=cluster
    )
    logs = history.history
    assert history is model.history and history.epoch == [0, 1, 2, 3]
    assert logs.keys() == {"loss", "accuracy", "val_loss", "val_accuracy", "learning_rate"}
    assert logs["loss"][-1] < logs["loss"][0] / 2 and logs["val_accuracy"][-1] > 0.9
    assert on_workers(spread) == 4 * 24 - 3 and int(model.optimizer.iterations) == 4 * 24
    assert "val_accuracy" in capsys.readouterr().out
    best = keras.saving.load_model(tmp_path / "best.keras")
    assert best.evaluate(x[384:], y[384:], verbose=0)[0] == pytest.approx(
        min(logs["val_loss"]), 1e-4
    )
    assert all(variable.numpy().any() for variable in model.optimizer.variables[-2:])
    model.fit(x, y, verbose=0)


def test_metrics_and_class_weights_are_those_of_fit(cluster, spread, keras):
    def train(fit):
        keras.utils.set_random_seed(0)
        inputs = {name: keras.Input((8, 8, 1), name=name) for name in "ab"}
        joined = keras.layers.Flatten()(inputs["a"] + inputs["b"] / 2)
        model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(joined))
        metrics = {"metrics": ["auc", "precision"], "weighted_metrics": ["accuracy"]}
        model.compile(keras.optimizers.SGD(0.0), "binary_crossentropy", **metrics)
        (x, y), options = arrays(), {"class_weight": {1: 5.0}, "batch_size": 20, "verbose": 0}
        return fit(model, {"a": x, "b": x}, y % 2, **options).history

    ours = train(lambda *args, **options: ap.keras_fit(*args, **options, cluster=cluster))
    expected = train(lambda model, *args, **options: model.fit(*args, **options))
    assert list(ours.values()) == [pytest.approx(values, 1e-5) for values in expected.values()]
    assert len(ours) == 4 and on_workers(spread) == 23


def py_dataset(keras, x, y):
    class Batches(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.epochs = 0

        def __len__(self):
            return 32

        def __getitem__(self, index):
            return x[index::32], y[index::32]

        def on_epoch_end(self):
            self.epochs += 1

    return Batches()


@pytest.mark.parametrize(
    ("form", "optimizer"), [("PyDataset", "adamw"), ("DataLoader", "rmsprop"), ("steps", "sgd")]
)
def test_each_form_of_data_and_optimizer_learns(cluster, spread, keras, form, optimizer):
    x, y = arrays()
    model = compiled(
        keras, keras.optimizers.get({"class_name": optimizer, "config": {"learning_rate": 0.03}})
    )
    data = {
        "PyDataset": {"x": py_dataset(keras, x, y), "class_weight": {0: 2}},
        "DataLoader": {
            "x": DataLoader(TensorDataset(torch.tensor(x).float(), torch.tensor(y)), 16)
        },
        "steps": {"x": x, "y": y, "batch_size": 10, "steps_per_epoch": 32},
    }[form]
    logs = ap.keras_fit(model, **data, epochs=3, validation_data=(x, y), verbose=0, cluster=cluster)
    assert logs.history["val_accuracy"][-1] > 0.9 and on_workers(spread) == 93
    assert getattr(data["x"], "epochs", 3) == 3


def test_a_schedule_follows_the_runs_position(cluster, spread, keras):
    """Only the 40th step has a learning rate, and the gradient is 1."""
    rates = keras.optimizers.schedules.PiecewiseConstantDecay([38, 39], [0.0, 1.0, 0.0])
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(rates), lambda target, output: output)
    weights, ones = [], np.ones((32, 1))
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weights.append(model.get_weights()[0].item())
    )
    ap.keras_fit(model, ones, ones, 1, 2, 0, [note], cluster=cluster)
    assert weights[0] == 0 and -1.001 < weights[1] < -0.3 and on_workers(spread) == 61


def test_what_cannot_be_spread_is_refused_or_is_fit(cluster, spread, keras, caplog):
    (x, y), model = arrays(), compiled(keras)
    before = model.get_weights()

    class EachBatch(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            pass

    lambdas = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: None)
    for callback in (EachBatch(), lambdas, keras.callbacks.ModelCheckpoint("m.keras", save_freq=5)):
        with pytest.raises(ap.Error, match=f"{type(callback).__name__} acts on each batch"):
            ap.keras_fit(model, x, y, callbacks=[callback], cluster=cluster)
    for message, arguments in {
        "not compiled": (keras.Sequential([keras.layers.Dense(1)]), x, y),
        "not a Keras model": (torch.nn.Linear(1, 1), x, y),
        "the same number": (model, x, y[1:]),
    }.items():
        with pytest.raises(ap.Error, match=message):
            ap.keras_fit(*arguments, cluster=cluster)
    np.testing.assert_equal(model.get_weights(), before)
    history = ap.keras_fit(
        model, ((x, y) for _ in range(2)), verbose=0, shuffle=False, cluster=cluster
    )
    assert history.epoch == [0] and "This is model.fit" in caplog.text and not spread


OTHER_BACKEND = """
import keras, add_package as ap
model = keras.Sequential([keras.layers.Dense(1)])
others = lambda m: ap.predict(m, []), lambda m: ap.train_epoch(m, 0, 0, 0)
for call in (ap.distribute, ap.keras_fit, *others):
    try:
        call(model)
    except ap.Error as error:
        print(error)
"""


def test_a_model_of_another_backend_is_told_how_to_load_on_torch(keras, tmp_path):
    """TensorFlow is large, so a module with the name of its Keras stands in."""
    (tmp_path / "keras.py").write_text(
        "class Layer: pass\nclass Sequential(Layer):\n def __init__(self, *a): pass\n"
        "class layers: Dense = int"
    )
    command = [sys.executable, "-c", OTHER_BACKEND]
    printed = subprocess.check_output(command, cwd=tmp_path, env=os.environ, text=True)
    assert printed.count("keras.saving.load_model") == printed.count("KERAS_BACKEND") == 4
