"""What `infer_into` does with values that the dtype of `out`, or the model's, cannot hold."""

import contextlib
import math

import numpy as np
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.api.arrays import views
from support import EXACT, Net, conv, randn

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
KINDS = ["ndarray", "big-endian", "memmap", "tensor", "zarr", "h5py"]


@pytest.fixture
def array(tmp_path):
    """Makes an array of a kind, shape and dtype."""
    with contextlib.ExitStack() as files:

        def make(kind, shape, dtype):
            path = tmp_path / f"{kind}-{dtype}"
            if kind == "tensor":
                return torch.zeros(shape, dtype=getattr(torch, dtype))
            if kind == "memmap":
                return np.memmap(path, dtype, "w+", shape=shape)
            if kind == "zarr":
                return pytest.importorskip("zarr").open(path, mode="w", shape=shape, dtype=dtype)
            if kind == "h5py":
                file = files.enter_context(pytest.importorskip("h5py").File(path, "w"))
                return file.create_dataset("out", shape, dtype)
            return np.zeros(
                shape, np.dtype(dtype).newbyteorder(">" if kind == "big-endian" else "=")
            )

        yield make


def copier(dtype=torch.float64):
    """A convolution that returns its input."""
    layer = nn.Conv2d(1, 1, 1, bias=False).to(dtype)
    nn.init.ones_(layer.weight)
    return layer


def infer(cluster, model, values, out):
    """Sends a row of values through the model, in several tiles, and returns what `out` holds."""
    fast = ap.distribute(model, cluster, split="space", tile=8)
    ap.infer_into(fast, np.array([values]), out)
    assert fast.last_run.remote_fraction == 1
    return out[0].tolist()


def saturated(value, dtype):
    """In Python's integers, which hold every limit."""
    limits = np.iinfo(dtype)
    return 0 if value != value else round(min(max(value, limits.min), limits.max))


@pytest.mark.parametrize("kind", KINDS)
def test_integers_are_rounded_and_clamped_in_every_kind_of_array(in_process, array, kind):
    edges = [sign * 2.0**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64) for sign in (1, -1)]
    values = [280.5, -25.5, 0.5, 1.5, 2.6, -0.6, 254.999, 1e300, math.inf, -math.inf, math.nan]
    values += [*edges, *(math.nextafter(edge, 0) for edge in edges), *(x - 1 for x in edges)]
    for dtype in INTEGERS:
        written = infer(in_process, copier(), values, array(kind, (1, len(values)), dtype))
        assert written == [saturated(value, dtype) for value in values], dtype


@pytest.mark.parametrize("result", ["float32", "float16", "bfloat16", "int64", "uint8", "bool"])
def test_results_of_every_dtype_are_clamped(in_process, result):
    values = [280.5, -25.5, 127, 128, 2.0**15, 2.0**31, 2.0**62, -(2.0**62), 0]
    values = [0, 127, 128, 255] if result == "uint8" else values
    model = Net(lambda self, x: self.copy(x).to(getattr(torch, result)), copy=copier())
    plain = model(torch.tensor([[values]], dtype=torch.float64)).flatten().tolist()
    for dtype in INTEGERS:
        written = infer(in_process, model, values, np.zeros((1, len(values)), dtype))
        assert written == [saturated(value, dtype) for value in plain], dtype


def test_integers_of_64_bits_keep_every_digit(in_process):
    model = Net(lambda self, x: self.copy(x).long() + (2**62 + 1), copy=copier())
    assert infer(in_process, model, [0.0, 2.0], np.zeros((1, 2), "uint64")) == [
        2**62 + 1,
        2**62 + 3,
    ]


@pytest.mark.parametrize("kind", ["memmap", "tensor", "h5py"])
@pytest.mark.parametrize(
    ("dtype", "values", "expected", "warning"),
    [
        ("uint8", [280.5, -25.5], [255, 0], "from -25.5 to 280.5. As uint8, they were clamped"),
        ("uint8", [255.4, -0.4], [255, 0], None),
        ("int32", [math.nan, 1], [0, 1], "NaN, which became 0"),
        ("bool", [0.0, 1.0], [False, True], None),
        ("bool", [0.0, 0.1, -3], [False, True, True], "all but 0 became True"),
        ("bool", [math.nan, 1], [False, True], "NaN"),
        ("float16", [1e5, -7e4, 2], [math.inf, -math.inf, 2], "100000. As float16, the largest"),
        ("float16", [65504, math.inf, 1e-9], [65504, math.inf, 0], None),
        ("float32", [-1e39], [-math.inf], "became infinite"),
    ],
)
def test_one_warning_says_what_did_not_fit(
    in_process, array, caplog, recwarn, kind, dtype, values, expected, warning
):
    out = array(kind, (1, 10 * len(values)), dtype)
    assert infer(in_process, copier(), 10 * values, out) == 10 * expected
    said = [message for message in caplog.messages if message.startswith("infer_into")]
    assert [warning in message for message in said] == ([True] if warning else [])
    assert not [w for w in recwarn if w.category is RuntimeWarning]


def test_a_source_that_overflows_the_models_dtype_is_named(in_process, caplog):
    values = np.array([7, 65535], "uint16")
    assert infer(in_process, copier(torch.float16), values, np.zeros((1, 2))) == [7, math.inf]
    assert "source has values from 7 to 65535. As float16" in caplog.text


def test_what_is_no_real_number_is_refused(in_process):
    with pytest.raises(ap.Error, match="source is complex"):
        infer(in_process, copier(), [1j], np.zeros((1, 1)))
    with pytest.raises(ap.Error, match="result is complex"):
        infer(in_process, Net(lambda s, x: s.copy(x) * 1j, copy=copier()), [1.0], np.zeros((1, 1)))
    with pytest.raises(ap.Error, match="arrays of numbers"):
        infer(in_process, copier(), [1.0], np.zeros((1, 1), "U2"))


def test_later_layers_read_the_result_before_it_is_rounded(in_process, monkeypatch):
    monkeypatch.setattr(views, "_SMALL_BYTES", 1000)
    scores = []

    def scored(self, x):
        y = self.first(x)
        scores.append(self.wide(y).mean())
        return y

    model = Net(scored, first=conv(kernel=7), wide=nn.Sequential(*(conv(kernel=7) for _ in "abcd")))
    x, out = randn(1, 3, 40, 40), np.zeros((3, 40, 40), "uint8")
    ap.infer_into(ap.distribute(model, in_process, split="channel"), x, out)
    np.testing.assert_array_equal(out, model(x)[0].round().clamp(0, 255).detach())
    torch.testing.assert_close(*scores, **EXACT)


def test_large_labels_pass_exactly_through_a_model_without_weights(in_process):
    source = np.arange(2**25, 2**25 + 64, dtype="int32").reshape(8, 8)
    out = np.zeros((4, 4), "int32")
    ap.infer_into(ap.distribute(nn.MaxPool2d(2), in_process), source, out)
    assert (out == source[1::2, 1::2]).all()


@pytest.mark.parametrize("dtype", ["bool", "u1", "i1", "u2", ">u2", "i2", ">i2", "f2", ">f4", "i4"])
def test_a_narrow_source_travels_as_it_is(cluster, pinned, dtype):
    values = np.random.default_rng(0).integers(-(2**15), 2**15, (128, 128))
    source, out = (values > 0 if dtype == "bool" else values).astype(dtype), np.zeros((128, 128))
    model = Net(lambda self, x: self.conv(x / 7) - x, conv=conv(1, 1))
    fast = ap.distribute(model, cluster, split="space", tile=64)
    ap.infer_into(fast, source, out)
    expected = model(torch.tensor(source.astype(float))[None, None])[0, 0]
    torch.testing.assert_close(torch.tensor(out), expected, **EXACT)
    travelling = source.nbytes / (8 if dtype == "bool" else 1)
    assert travelling < fast.last_run.bytes_sent < 1.1 * travelling + 6000


def test_a_narrow_source_is_the_models_dtype_on_the_master_too(in_process):
    model = Net(lambda self, x: self.conv(x) * x.histc(2)[0] - x, conv=conv(1, 1))
    source, out = np.arange(256, dtype="uint8").reshape(16, 16), np.zeros((16, 16))
    ap.infer_into(ap.distribute(model, in_process, split="space", tile=8), source, out)
    expected = model(torch.tensor(source).double()[None, None])[0, 0]
    torch.testing.assert_close(torch.tensor(out), expected, **EXACT)


@pytest.mark.parametrize(("dtype", "expected"), [("uint8", 255), ("bool", True)])
def test_a_single_number_is_converted_too(in_process, array, dtype, expected):
    model, out = Net(lambda self, x: self.copy(x).sum(), copy=copier()), array("tensor", (), dtype)
    ap.infer_into(ap.distribute(model, in_process), np.full((9, 9), 7.0), out)
    assert out.item() == expected
