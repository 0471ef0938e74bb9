"""`axes=` names the axes of the arrays of `infer_into`."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import add_package as ap
from add_package.api.arrays import views
from array_fixtures import Watched, assert_holds, blank, infer
from support import Net, conv, randn


def convolution(space, before, after):
    return getattr(nn, f"Conv{space}d")(before, after, 3, padding=1).double()


# The model's input and filters, then einsum's way from its input to the source and from its result
# to `out`. All spatial axes of a case have one size, so that only the numbers tell them apart.
@pytest.mark.parametrize(
    ("axes", "shape", "filters", "to_source", "to_out"),
    [
        ("HWC", (1, 3, 12, 12), 12, "nchw->hwc", "nchw->hwc"),
        ("hwc", (1, 3, 12, 12), 1, "nchw->hwc", "nchw->hwc"),
        ("HWC", (1, 3, 12, 12), 1, "nchw->hwc", "nchw->hw"),
        ("YXS", (1, 3, 12, 12), 2, "nchw->hwc", "nchw->hwc"),
        ("CHW", (1, 3, 12, 12), 2, "nchw->chw", "nchw->chw"),
        ("HCW", (1, 3, 12, 12), 2, "nchw->hcw", "nchw->hcw"),
        ("HW", (1, 1, 12, 12), 1, "nchw->hw", "nchw->hw"),
        ("HW", (1, 1, 12, 12), 2, "nchw->hw", "nchw->chw"),
        ("HW", (1, 1, 12, 12), 2, "nchw->hw", "nchw->hwc"),
        ("NHWC", (2, 3, 12, 12), 2, "nchw->nhwc", "nchw->nhwc"),
        ("BHWC", (1, 3, 12, 12), 2, "nchw->nhwc", "nchw->hwc"),
        ("NHW", (2, 1, 12, 12), 2, "nchw->nhw", "nchw->nchw"),
        ("TC", (1, 3, 30), 2, "nct->tc", "nct->tc"),
        ("T", (1, 1, 30), 1, "nct->t", "nct->t"),
        ("TYX", (2, 1, 12, 12), 1, "nchw->nhw", "nchw->nhw"),
        ("TYX", (1, 1, 10, 10, 10), 1, "ncdhw->dhw", "ncdhw->dhw"),
        ("DHW", (1, 1, 10, 10, 10), 2, "ncdhw->dhw", "ncdhw->cdhw"),
        ("XYZ", (1, 1, 10, 10, 10), 1, "ncdhw->dhw", "ncdhw->dhw"),
        ("ZYXC", (1, 2, 10, 10, 10), 3, "ncdhw->dhwc", "ncdhw->dhwc"),
        ("ZCYX", (1, 2, 10, 10, 10), 3, "ncdhw->dchw", "ncdhw->dchw"),
        ("XYZT", (2, 1, 10, 10, 10), 1, "ncdhw->dhwn", "ncdhw->dhwn"),
        ("TCZYX", (2, 2, 10, 10, 10), 3, "ncdhw->ncdhw", "ncdhw->ncdhw"),
    ],
)
def test_source_and_out_have_the_named_axes(in_process, axes, shape, filters, to_source, to_out):
    model, x = convolution(len(shape) - 2, shape[1], filters), randn(*shape)
    expected = torch.einsum(to_out, model(x))
    out = blank(*expected.shape)
    infer(in_process, model, torch.einsum(to_source, x).contiguous().numpy(), out, axes)
    assert_holds(out, expected)


def test_a_flat_ome_zarr_image_goes_to_a_model_for_flat_images(in_process):
    model, x, out = conv(3, 2), randn(1, 3, 12, 14), torch.empty(1, 2, 1, 12, 14).double()
    infer(in_process, model, x[:, :, None], out, "TCZYX")
    assert_holds(out.numpy(), model(x)[:, :, None])


@pytest.mark.parametrize(
    ("axes", "samples", "head", "arranged"),
    [
        ("HWC", 1, lambda y: y.argmax(1).double(), lambda y: y[0]),
        ("HWC", 1, lambda y: y.sum(1), lambda y: y[0, ..., None]),
        ("HWC", 1, lambda y: y[0], lambda y: y.permute(1, 2, 0)),
        ("HWC", 1, lambda y: y[0, 0], lambda y: y),
        ("HWC", 1, lambda y: y.mean((2, 3)), lambda y: y[0]),
        ("HWC", 1, lambda y: y.mean((2, 3)), lambda y: y),
        ("HWC", 1, lambda y: y.mean((2, 3), keepdim=True), lambda y: y.flatten()),
        ("HWC", 1, lambda y: y.mean(), lambda y: y),
        ("HWC", 1, lambda y: torch.cat([y, -y]), lambda y: y.permute(0, 2, 3, 1)),
        ("HWC", 1, lambda y: y.flatten(2), lambda y: y[0]),
        ("NHWC", 2, lambda y: y.sum(1), lambda y: y),
        ("NHWC", 4, lambda y: y.mean((2, 3)), lambda y: y),
        ("HWCN", 2, lambda y: y.sum(1), lambda y: y.permute(1, 2, 0)),
        ("HWCN", 4, lambda y: y.mean((2, 3)), lambda y: y.T),
    ],
)
def test_results_that_are_no_images(in_process, axes, samples, head, arranged):
    model, x = Net(lambda self, x: head(self.conv(x)), conv=conv(3, 4)), randn(samples, 3, 12, 12)
    expected = arranged(model(x))
    out = blank(*expected.shape)
    infer(in_process, model, torch.einsum(f"NCHW->{axes}", x).numpy(), out, axes)
    assert_holds(out, expected)


def test_a_model_may_rearrange_the_channels_before_its_first_convolution(in_process):
    model, x = nn.Sequential(nn.PixelUnshuffle(2), conv(12, 3)), randn(1, 3, 16, 20)
    infer(in_process, model, x[0].permute(1, 2, 0), out := blank(8, 10, 3), "HWC")
    assert_holds(out, model(x)[0].permute(1, 2, 0))


@pytest.mark.parametrize("small_bytes", [1000, 1 << 20])
@pytest.mark.parametrize(
    ("axes", "out_shape", "said"),
    [
        ("HW", (12, 14, 2), ["(12, 14, 3)", "Give 3 letters"]),
        ("NHWC", (12, 14, 2), ["(12, 14, 3)", "Give 3 letters"]),
        ("HHC", (12, 14, 2), ["(12, 14, 3)", "Two axes are H"]),
        ("HW?", (12, 14, 2), ["(12, 14, 3)", "'?' names no axis"]),
        ("CHW", (12, 14, 2), ["(12, 14, 3)", "gets (1, 12, 14, 3)", "takes 3 channels"]),
        ("ZYX", (12, 14, 2), ["(12, 14, 3)", "gets (1, 1, 12, 14, 3)", "2 spatial axes"]),
        ("HWC", (2, 12, 14), ["(1, 2, 12, 14), which is (12, 14, 2)"]),
        ("HWC", (14, 12, 2), ["(1, 2, 12, 14)"]),
        ("HWC", (12, 14), ["(1, 2, 12, 14)"]),
        ("HWC", (1, 12, 14, 2), ["(1, 2, 12, 14)"]),
    ],
)
def test_what_does_not_fit_is_refused_before_any_read(
    in_process, monkeypatch, small_bytes, axes, out_shape, said
):
    monkeypatch.setattr(views, "_SMALL_BYTES", small_bytes)
    source, out = Watched(np.ones((12, 14, 3))), blank(*out_shape)
    with pytest.raises(ValueError, match=re.escape(str(out_shape))) as caught:
        infer(in_process, conv(3, 2), source, out, axes)
    assert isinstance(caught.value, ap.Error)
    assert [text for text in said if text not in str(caught.value)] == []
    assert not source.reads and np.isnan(out).all()


def test_axes_are_a_string(in_process):
    with pytest.raises(TypeError, match="axes is a tuple"):
        infer(in_process, conv(), np.ones((9, 9, 3)), blank(9, 9, 3), (2, 0, 1))


def test_a_photograph_without_axes_gets_a_hint(in_process):
    fast, image = ap.distribute(conv(), in_process), np.zeros((13, 7, 3))
    with pytest.raises(RuntimeError, match=r"\(13, 7, 3\).*axes='HWC'"):
        ap.infer_into(fast, image, np.empty_like(image))
