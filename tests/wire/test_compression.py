"""Compressed tensors come back bit for bit, and photographs shrink to a quarter."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import add_package
from add_package.errors import Malformed
from add_package.recording.snapshots import same_bits
from add_package.wire.compression import Compression
from add_package.wire.tensors import decode, encode

LEVELS = [Compression.PALETTE, Compression.DEFLATE]
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def photograph(side=224):
    picture = Image.open(Path(add_package.__file__).parent / "cli" / "demo" / "astronaut.jpg")
    return torch.tensor(np.array(picture.resize((side, side)))).permute(2, 0, 1)[None].contiguous()


def normalised(pixels):
    return (pixels / 255 - MEAN) / DEVIATION


def share_sent(tensor, level):
    """Asserts that the tensor arrives as it is, and returns the share of its bytes that travel."""
    blob = encode({1: tensor, 2: torch.arange(3)}, level)
    found = decode(blob.join())
    assert (found[1].shape, found[1].dtype) == (tensor.shape, tensor.dtype)
    assert same_bits(found[1], tensor) and found[2].tolist() == [0, 1, 2]
    return blob.size / tensor.nbytes


FORMS = {
    "normalised": lambda p: normalised(p),
    "from 0 to 255": lambda p: p.float(),
    "float64": lambda p: normalised(p).double(),
    "channels-last": lambda p: normalised(p).contiguous(memory_format=torch.channels_last),
    "a tile of it": lambda p: normalised(p)[..., 20:160, 30:170],
    "small images": lambda p: normalised(p).reshape(1, 3, 49, 32, 32)[0].transpose(0, 1),
    "standardised one by one": lambda p: torch.cat([p / 3 - 7, p / 11 + 2]),
    "a dim one": lambda p: normalised(p // 8),
    "one colour": lambda p: torch.full(p.shape, -0.3),
    "larger than a piece": lambda p: normalised(photograph(512)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_photograph_travels_in_a_quarter_of_its_size(form):
    x = FORMS[form](photograph())
    assert share_sent(x, Compression.NONE) >= 1
    assert share_sent(x, Compression.PALETTE) < 0.27
    assert share_sent(x, Compression.DEFLATE) < 0.22


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("place", [0, 70_000, -1])
@pytest.mark.parametrize("odd", ["a hair off", -0.0, torch.nan, torch.inf, 3e38])
def test_one_element_that_fits_no_palette_keeps_its_bits(level, place, odd):
    x = photograph(300).float()
    x[0, 1, 0, 1:3] = 0
    row = x[0, 1].view(-1)
    row[place] = torch.nextafter(row[1], torch.tensor(1.0)) if odd == "a hair off" else odd
    share_sent(x, level)


def test_what_has_no_palette_shrinks_only_by_zlib_and_only_if_that_pays():
    for x in (torch.randn(2, 32, 40, 40).relu(), photograph(), photograph().long()):
        assert share_sent(x, Compression.PALETTE) >= 1
        assert share_sent(x, Compression.DEFLATE) < 0.8
    noise = torch.randint(256, (1, 3, 100, 100), dtype=torch.uint8)
    assert 1 <= share_sent(noise, Compression.DEFLATE) < 1.01


@given(
    dtype=st.sampled_from(
        [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.complex64]
    ),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 4), st.sampled_from([1, 5000, 17_000])),
    colours=st.sampled_from([1, 2, 255, 256, 257, 5000]),
    scale=st.sampled_from([1e-42, 1e-7, 1, -3.3, 1e36]),
    shift=st.sampled_from([0, 1e4]),
    level=st.sampled_from(LEVELS),
)
def test_any_tensor_comes_back_bit_for_bit(dtype, shape, colours, scale, shift, level):
    values = torch.randint(colours, shape, generator=torch.Generator().manual_seed(0))
    share_sent((values.double() * scale + shift).to(dtype), level)


@pytest.mark.parametrize("level", LEVELS)
def test_a_damaged_one_is_refused_or_at_least_has_its_shape(level):
    x = normalised(photograph(130))
    data, refused = encode(x, level).join(), 0
    for place in [*range(4, 50), *range(50, len(data), 997)]:
        (damaged := bytearray(data))[place] ^= 0x55
        try:
            decode(memoryview(damaged))
        except Malformed:
            refused += 1
    assert refused > 10
    with pytest.raises(Malformed):
        decode(data[: len(data) // 2])
