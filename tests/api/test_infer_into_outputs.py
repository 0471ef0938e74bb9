"""`infer_into` with a model that returns several tensors."""

import re
from collections import OrderedDict, namedtuple
from dataclasses import make_dataclass

import numpy as np
import pytest
import torch

import add_package as ap
from add_package.api.arrays import views
from array_fixtures import Watched, assert_holds, blank, infer
from support import Net, conv, randn

Heads = namedtuple("Heads", "mask edges")
Swapped = namedtuple("Swapped", "edges mask")
Record = make_dataclass("Record", ["mask", "edges"])


def two_heads(pack=lambda *heads: heads):
    def forward(self, x):
        y = self.body(x)
        return pack(self.mask(y), self.edges(y))

    return Net(forward, body=conv(), mask=conv(3, 2), edges=conv(3, 16, stride=2))


@pytest.mark.parametrize(
    ("returns", "given"),
    [
        (lambda a, b: (a, b), lambda a, b: [a, b]),
        (lambda a, b: [a, b], lambda a, b: (a, b)),
        (lambda a, b: OrderedDict(mask=a, edges=b), lambda a, b: {"edges": b, "mask": a}),
        (Heads, lambda a, b: (a, b)),
        (Heads, lambda a, b: {"edges": b, "mask": a}),
        (Heads, lambda a, b: Swapped(b, a)),
        (Record, lambda a, b: {"edges": b, "mask": a}),
        (lambda a, b: (7, {"x": [a, None], "y": b}), lambda a, b: (None, {"x": [a], "y": b})),
    ],
)
def test_each_array_gets_its_tensor(in_process, returns, given):
    model, x = two_heads(returns), randn(1, 3, 16, 20)
    mask, edges = blank(16, 20, 2), blank(8, 10, 16)
    infer(in_process, model, x[0].permute(1, 2, 0), given(mask, edges), "HWC")
    assert_holds(mask, model.mask(model.body(x))[0].permute(1, 2, 0))
    assert_holds(edges, model.edges(model.body(x))[0].permute(1, 2, 0))


@pytest.mark.parametrize("given", [lambda a: (a,), lambda a: (a, None), lambda a: {"mask": a}])
def test_outputs_that_are_left_out_are_not_computed(in_process, given):
    model, x, out = two_heads(Heads), randn(1, 3, 16, 20), blank(2, 16, 20)
    run = infer(in_process, model, x, given(out))
    assert_holds(out, model(x).mask[0])
    alone = infer(in_process, torch.nn.Sequential(model.body, model.mask), x, out)
    assert run._flops == alone._flops
    assert {tile.shape for tile in run._tiles} == {(1, 2, 16, 20)}


def test_a_tensor_that_is_returned_twice_travels_once(in_process):
    model, x = Net(lambda self, x: (self.conv(x),) * 2, conv=conv()), 99 * randn(1, 3, 16, 16)
    rounded, exact = np.zeros((3, 16, 16), "int16"), blank(3, 16, 16)
    assert len(infer(in_process, model, x, (rounded, exact))._tiles) == 4
    assert_holds(exact, model(x)[0][0])
    assert (rounded == exact.round()).all()


@pytest.mark.parametrize("tile", [8, 32], ids=["several runs", "one run"])
def test_later_layers_read_an_output_before_it_is_rounded(in_process, monkeypatch, tile):
    monkeypatch.setattr(views, "_SMALL_BYTES", 1000)

    def forward(self, x):
        y = self.first(x)
        return x, y, (z := self.second(y)), z.mean((2, 3))

    model, x = Net(forward, first=conv(kernel=7), second=conv(kernel=7)), randn(1, 3, 16, 40)
    outs = blank(3, 16, 40), np.zeros((3, 16, 40), "int8"), blank(3, 16, 40), blank(3)
    infer(in_process, model, x, outs, tile=tile)
    for out, expected in zip(outs, model(x), strict=True):
        assert_holds(out, expected[0].round().char() if out.dtype == "int8" else expected[0])


def test_an_output_may_come_from_the_master(in_process):
    def forward(self, x):
        y = self.conv(x)
        return y.detach().histc(4), self.conv(y)

    model, x, outs = Net(forward, conv=conv()), randn(1, 3, 16, 16), (blank(4), blank(3, 16, 16))
    infer(in_process, model, x, outs)
    assert_holds(outs[0], model(x)[0])
    assert_holds(outs[1], model(x)[1][0])


def test_a_warning_names_its_array(in_process, caplog):
    outs = {"mask": blank(2, 16, 16), "edges": np.zeros((16, 8, 8), "uint8")}
    infer(in_process, two_heads(Heads), 99 * randn(3, 16, 16), outs)
    assert "The model's result for out['edges'] has values from" in caplog.text


MASK, EDGES = blank(2, 16, 16), blank(16, 8, 8)


@pytest.mark.parametrize(
    ("returns", "out", "said"),
    [
        (
            lambda *heads: heads,
            MASK,
            "out is an array of the shape (2, 16, 16), and the model returns a tuple of the "
            "shapes [(1, 2, 16, 16), (1, 16, 8, 8)]",
        ),
        (
            lambda a, b: a,
            [MASK],
            "[(2, 16, 16)], and the model returns a tensor of the shape (1, 2",
        ),
        (lambda a, b: (a,), (MASK, EDGES), "(16, 8, 8)], and the model returns a tuple"),
        (Heads, (EDGES, MASK), "out[0] has the shape (16, 8, 8), and the model's result (1, 2, 16"),
        (Heads, {"mask": MASK, "egdes": EDGES}, "'edges': (1, 16, 8, 8)}. Leave out 'egdes'"),
        (
            lambda a, b: {"mask": a},
            (MASK,),
            "returns a dict of the shapes {'mask': (1, 2, 16, 16)}",
        ),
        (lambda a, b: (a, b), {"mask": MASK}, "out is a dict of the shapes {'mask': (2, 16, 16)}"),
        (lambda a, b: (a, None), (MASK, EDGES), "the model returns a NoneType there"),
        (Heads, (MASK, "edges.npy"), "out[1] is a str"),
        (Heads, (None, None), "out holds no array"),
        (Heads, {}, "out holds no array"),
        (Heads, (MASK, np.broadcast_to(0.0, EDGES.shape)), "out[1] is read-only"),
        (lambda a, b: (a, a), (MASK, MASK[::-1]), "out[0] and out[1] overlap"),
    ],
)
def test_an_out_of_the_wrong_form_is_refused_before_any_read(in_process, returns, out, said):
    source = Watched(np.ones((3, 16, 16)))
    with pytest.raises(ap.Error, match=re.escape(said)):
        infer(in_process, two_heads(returns), source, out)
    assert not source.reads and np.isnan(MASK).all() and np.isnan(EDGES).all()


def test_no_array_of_out_may_be_the_source(in_process):
    for source in (np.ones((3, 16, 16)), torch.ones(3, 16, 16, dtype=torch.bfloat16)):
        with pytest.raises(ap.Error, match=re.escape("out['mask'] is source")):
            infer(in_process, two_heads(Heads), source, {"edges": EDGES, "mask": source[1:]})


def test_arrays_that_only_look_alike_do_not_overlap(in_process):
    zarr = pytest.importorskip("zarr")
    model, x = two_heads(lambda mask, edges: (mask, -mask)), randn(1, 3, 16, 16)
    both = blank(16, 16, 4)
    empty = [zarr.create_array({}, shape=(16, 16, 2), dtype="f8") for _ in "ab"]
    for outs in ((both[..., :2], both[..., 2:]), empty):
        infer(in_process, model, x[0].permute(1, 2, 0), outs, "HWC")
        for out, expected in zip(outs, model(x), strict=True):
            assert_holds(out, expected[0].permute(1, 2, 0))


def test_files_that_are_open_for_reading_are_refused(in_process, tmp_path):
    zarr, h5py = pytest.importorskip("zarr"), pytest.importorskip("h5py")
    zarr.save(tmp_path / "out.zarr", MASK)
    with h5py.File(tmp_path / "out.h5", "w") as file:
        file["mask"] = MASK
    with h5py.File(tmp_path / "out.h5") as file:
        for out in (file, {"mask": zarr.open(tmp_path / "out.zarr", mode="r")}):
            with pytest.raises(ap.Error, match=re.escape("out['mask'] is read-only")):
                infer(in_process, two_heads(Heads), np.ones((3, 16, 16)), out)
