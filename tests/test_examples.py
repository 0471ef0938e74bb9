"""The scripts of examples/, at their small size, as a user runs them."""

import importlib.util
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"
fashion_mnist = runpy.run_path(str(EXAMPLES / "fashion_mnist.py"))
needs_data = pytest.mark.skipif(not fashion_mnist["find"](), reason="no Fashion-MNIST")


def needs(library):
    return pytest.mark.skipif(not importlib.util.find_spec(library), reason=f"no {library}")


@pytest.fixture
def example(cluster, tmp_path):
    """Runs one on `cluster`, in a folder of its own. Returns what it printed."""
    data = str(fashion_mnist["find"]().parent.absolute())
    env = {**os.environ, "ADD_PACKAGE_URL": cluster._address.url(), "FASHION_MNIST": data}

    def run(name, *options):
        command = [sys.executable, EXAMPLES / name, "--small", *options]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@needs_data
def test_the_data_is_normalised_and_labelled():
    images, labels = fashion_mnist["load"](train=False).tensors
    assert (images.shape, images.dtype) == ((10_000, 1, 28, 28), torch.float32)
    assert (labels.dtype, labels.bincount().tolist()) == (torch.int64, [1000] * 10)
    assert (images.mean(), images.std()) == pytest.approx((0, 1), abs=0.01)
    assert len(fashion_mnist["load"](train=True, limit=7)) == 7


def test_data_that_is_missing_or_damaged_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setenv("FASHION_MNIST", str(tmp_path))
    with pytest.raises(SystemExit, match=r"(?s)is not in .*apt-get install.*https://github"):
        fashion_mnist["load"](train=True)
    for content in (b"", b"<html>", b"\x1f\x8b\x08"):
        (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(content)
        with pytest.raises(SystemExit, match=r"(?s)Cannot read .*https://github"):
            fashion_mnist["load"](train=True)


@needs_data
def test_one_layer_is_split_three_ways(example):
    rows = [line.split() for line in example("split_one_layer.py").splitlines()[-3:]]
    assert [row[0] for row in rows] == ["batch", "space", "channel"]
    assert all(int(row[3]) > 1 and float(row[-1]) < 1e-4 for row in rows)


@needs_data
def test_an_image_is_upscaled_with_no_seams(example, tmp_path):
    printed = example("upscale_large_image.py")
    assert "workers did 100%" in printed
    assert re.search("within [01] of 255 grey levels", printed)  # Rounding may tip a pixel.
    assert Image.open(tmp_path / "upscaled" / "corner.png").getextrema() == (0, 255)


@needs_data
def test_a_sweep_ranks_its_trials(example):
    scores = [float(score) for score in re.findall(r"([\d.]+)%", example("sweep.py"))]
    assert (len(scores), scores) == (6, sorted(scores, reverse=True))
    assert scores[0] > 55


@needs_data
@needs("keras")
def test_a_keras_cnn_learns_on_the_workers(example):
    printed = example("keras_cnn.py")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", printed)[1]) > 55
    assert "workers did 100%" in printed


@needs_data
@pytest.mark.parametrize("way", ["distribute", "train_epoch"])
def test_a_cnn_learns_with_one_line_changed(example, way):
    printed = example("train_cnn.py", way)
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[1] < min(
        losses[0], 1.5
    )  # Whether so small a run is spread depends on the machine.
    assert ("workers did" in printed) == (way == "distribute")


def percentages(printed):
    return [float(number) for number in re.findall(r"([\d.]+)%", printed)]


@needs_data
@needs("timm")
def test_transfer_learning_on_a_folder(example, tmp_path):
    printed = example("transfer_learning.py", "--from-scratch")  # A test downloads nothing.
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert losses[1] < losses[0] and len(percentages(printed)) == 2
    assert torch.load(tmp_path / "model.pt")["fc.bias"].shape == (10,)


@needs_data
def test_upscaling_a_folder_resumes_and_skips_what_is_damaged(example, tmp_path):
    assert "Upscaled 40 pictures" in example("upscale_folder.py")
    *_, last = pictures = sorted(tmp_path.glob("upscaled/*/*.png"))
    assert len(pictures) == 40 and Image.open(last).size == (56, 56)
    before = last.read_bytes()
    last.unlink()
    (tmp_path / "photos/valid/damaged.JPG").write_text("<html>")
    assert "Upscaled 1 pictures into upscaled. 39 were there" in example("upscale_folder.py")
    assert last.read_bytes() == before


@needs_data
def test_a_gan_learns(example, tmp_path):
    distances = [float(number) for number in re.findall(r"distance ([\d.]+)", example("gan.py"))]
    assert min(distances[1:]) < distances[0] / 2 and (tmp_path / "drawn.png").exists()


@needs_data
@needs("torchvision")
def test_a_detector_learns(example):
    assert percentages(example("detector.py"))[-1] > 50


@needs_data
@needs("keras")
def test_a_saved_keras_model_trains_on_the_cluster(example, tmp_path):
    assert percentages(example("from_tensorflow.py"))[-1] > 55
    assert (tmp_path / "trained.keras").exists()


@needs_data
def test_an_h5_file_trains_on_the_cluster(example, keras, tmp_path):
    layers = keras.layers
    front = [keras.Input((28, 28, 1)), layers.Conv2D(8, 3, strides=2, activation="relu")]
    model = keras.Sequential([*front, layers.Flatten(), layers.Dense(10, activation="softmax")])
    model.compile(optimizer="sgd", loss="mse")
    model.save(tmp_path / "model.h5")
    assert percentages(example("from_tensorflow.py", "model.h5"))[-1] > 55
    assert (
        keras.saving.load_model(tmp_path / "trained.keras").count_params() == model.count_params()
    )


def test_a_drawn_folder_trains_with_the_files_that_users_keep_in_it(cluster, tmp_path):
    def run(script, *arguments, code=0):
        env = {**os.environ, "ADD_PACKAGE_URL": cluster._address.url()}
        command = [sys.executable, EXAMPLES / script, *arguments]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout + done.stderr

    assert "two or more subfolders" in run("train_folder.py", "my photos", code=2)
    run("draw_shapes.py", "my photos", "--small")
    circles = tmp_path / "my photos" / "circle"
    for name in ("Thumbs.db", "._0.jpg"):
        (circles / name).write_text("no picture")
    Image.open(circles / "0.jpg").convert("LA").resize((300, 200)).save(circles / "Grey.PNG")
    (circles / "cut off.jpg").write_bytes((circles / "1.jpg").read_bytes()[:-100])
    (tmp_path / "my photos" / "hexagon").mkdir()
    assert "Run train_folder.py here first" in run("classify.py", circles / "0.jpg", code=2)
    printed = run("train_folder.py", "my photos", "--epochs", "2")
    assert "cut off.jpg: image file is truncated" in printed
    assert "hexagon: it has no pictures" in printed
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", printed)]
    assert "\n801 pictures of 4 classes" in printed and losses[1] < losses[0]
    assert torch.load(tmp_path / "model.pt")["classes"][0] == "circle"
    answer = run("classify.py", circles / "Grey.PNG")
    assert re.fullmatch(r".*Grey.PNG: (circle|pentagon|square|triangle) \(\d+%\)\n", answer)
