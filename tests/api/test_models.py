"""Real architectures, unchanged."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import add_package as ap
from add_package.execution.evaluation import Evaluation
from forward_cases import calls_of
from model_zoo import ZOO, keras_cnn, vision
from parity import CASES, compare
from support import check, python, randn, randomize


@pytest.mark.parametrize(("training", "split"), CASES)
@pytest.mark.parametrize("name", ZOO)
def test_a_narrow_model_equals_plain_pytorch(cluster, name, training, split):
    narrow, _, shape = ZOO[name]
    try:
        _, run = compare(cluster, narrow, shape, training, split)
    except ModuleNotFoundError as error:
        pytest.skip(f"{error.name} is not installed")
    # NAFNet's LayerNorm brings its own backward.
    assert run.on_master == {} or (name == "NAFNet" and "LayerNormFunction" in run.on_master)


@pytest.mark.parametrize("name", ["SwinIR", "NAFNet", "Restormer", "ViT", "YOLO", "VAE decoder"])
def test_inference_on_one_image_is_one_graph(in_process, graphs, name):
    narrow, _, (_, *shape) = ZOO[name]
    model = randomize(narrow().double()).eval()
    with torch.no_grad():
        run = check(model, in_process, randn(1, *shape), split="space", tile=(shape[1] // 2, 99))
    assert (len(graphs), run.on_master) == (1, {})


@pytest.fixture
def graphs(monkeypatch):
    return calls_of(monkeypatch, Evaluation, "evaluate")


def test_only_the_statistics_of_keras_batch_normalization_reach_the_master(cluster, pinned, graphs):
    pytest.importorskip("keras")
    model, x = keras_cnn(), randn(64, 20, 20, 3)
    fast = ap.distribute(model, cluster, split="batch")
    fast(x, training=True).sum().backward()
    assert len(graphs) == 1
    assert fast.last_run.bytes_received < x.nbytes / 10


def test_building_yolo_leaves_no_trace(tmp_path):
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("ultralytics is not installed")
    script = """
        import os, sys, numpy, pytest, torch, model_zoo
        from PIL import Image

        def state():
            shown = repr(torch.full((40,), 1 / 3)), repr(numpy.full(40, 1 / 3))
            return torch.save, Image.open, dict(os.environ), shown

        def refuse_the_network(event, args):
            if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
                os._exit(1)

        model_zoo.vision()
        before = state()
        sys.addaudithook(refuse_the_network)
        try:
            model_zoo.yolo()
        except pytest.skip.Exception:
            pass
        print(state() == before)
    """
    paths = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[1])}
    with python(script, cwd=tmp_path, env=os.environ | paths) as process:
        assert process.stdout.read() == "True\n"
    assert not list(tmp_path.iterdir())


def test_keras_fits_and_predicts_through_the_wrapper(cluster, pinned):
    keras = pytest.importorskip("keras")
    random = np.random.default_rng(0)
    x, y = random.normal(size=(16, 20, 20, 3)), random.normal(size=(16, 4))
    fast, results = ap.distribute(keras_cnn(), cluster, split="batch"), []
    for net in (keras_cnn(), fast):
        net.compile(optimizer=keras.optimizers.SGD(0.05), loss="mse")
        losses = net.fit(x, y, batch_size=8, epochs=3, shuffle=False, verbose=0).history["loss"]
        trained = fast.last_run
        results.append([losses, net.get_weights(), net.predict(x, verbose=0)])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-9)
    assert losses[-1] < losses[0]
    assert trained.remote_fraction == fast.last_run.remote_fraction == 1
    assert trained.jobs > fast.last_run.jobs


def test_a_pretrained_resnet_gives_the_same_top_five_on_photographs(cluster):
    photos = pytest.importorskip("skimage.data")
    vision()
    timm = pytest.importorskip("timm")
    try:
        model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    shown = [photos.chelsea(), photos.coffee(), photos.astronaut(), photos.rocket()]
    x = torch.stack([prepare(Image.fromarray(photo)) for photo in shown])
    with torch.no_grad():
        expected = model(x).topk(5).indices
        for split in ("auto", "batch", "space", "channel"):
            fast = ap.distribute(model, cluster, split=split)
            assert torch.equal(fast(x).topk(5).indices, expected)
            assert fast.last_run.remote_fraction == 1 or split == "auto"
    assert expected[0, 0] in range(281, 286)  # a cat
    assert expected[1, 0] in (967, 968)  # an espresso, or a cup
