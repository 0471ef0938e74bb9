"""Tensors, blobs and signed records, to bytes and back."""

import contextlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from add_package.errors import Malformed
from add_package.wire.blob import CHUNK_BYTES, Blob
from add_package.wire.signing import new_id, seal, unseal
from add_package.wire.tensors import decode, encode

BASE = torch.arange(120.0).view(2, 3, 4, 5)
TENSORS = {
    "dense": BASE,
    "strided": BASE[:, ::2, 1:, ::3],
    "channels-last": BASE.contiguous(memory_format=torch.channels_last),
    "expanded": BASE[:1].expand(3, -1, -1, -1),
    "bfloat16": BASE.bfloat16(),
    "bool": BASE > 9,
    "conjugate": BASE.cfloat().mul(1j).conj(),
    "empty": BASE[:, :0],
    "0-dim": BASE[1, 1, 1, 1],
    "one element with a stride": BASE[0, 0, :1, 0],
}


@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_arrives_with_its_values_shape_and_dtype(name):
    arrived = decode(encode({"x": (TENSORS[name], torch.int8)}).join())["x"]
    torch.testing.assert_close(arrived[0], TENSORS[name], rtol=0, atol=0)
    assert arrived[1] is torch.int8


def test_a_view_travels_without_its_base_and_a_layout_is_kept():
    assert encode(torch.zeros(1000, 1000)[3]).ref.size < 5000
    assert decode(encode(TENSORS["channels-last"]).join()).stride() == (60, 1, 15, 3)


def test_chunks_add_up_to_the_blob():
    blob = Blob([b"a" * 10, b"", b"b" * (2 * CHUNK_BYTES), b"c"])
    assert blob.ref.matches(b"".join(blob.chunk(index) for index in range(blob.ref.chunks)))


@given(st.data())
def test_a_damaged_payload_is_malformed_or_decodes(data):
    payload = encode([BASE, BASE.long()[0]]).join()
    for _ in range(data.draw(st.integers(1, 3))):
        payload[data.draw(st.integers(0, 63))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(Malformed):
        decode(payload[: data.draw(st.sampled_from([None, 3, 50, 200]))])
    with pytest.raises(Malformed):
        decode(payload[:3])


@given(st.data())
def test_any_change_to_a_record_is_noticed(data):
    record = bytearray(seal(b"key", "here", subject := new_id(), {"a": 1}))
    assert unseal(b"key", "here", bytes(record)) == (subject, {"a": 1})
    record[data.draw(st.integers(2, len(record) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(Malformed):
        unseal(b"key", "here", bytes(record))
