"""The tools of benchmarks/deep_networks.py: the Wi-Fi cell, the upscaler and its inexact peer."""

import hashlib
import json
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from add_package.bench.models import upscaler
from center_fixture import needs_root, needs_sshd
from emulated_hosts import ADDRESSES, EmulatedHosts, Rate
from peers.overlapping_tiles import in_overlapping_tiles

# It answers each message with that message's hash, over one connection.
SERVER = """
import hashlib, multiprocessing.connection as mp, sys
with mp.Listener((sys.argv[1], 5000)) as listener:
    print(flush=True)
    with listener.accept() as connection:
        while message := connection.recv_bytes():
            connection.send(hashlib.sha256(message).hexdigest())
"""
# For each line of its input, it sends so many bytes, and prints the answer and the seconds.
CLIENT = """
import json, multiprocessing.connection as mp, random, sys, time
with mp.Client((sys.argv[1], 5000)) as connection:
    for size in sys.stdin:
        message, started = random.Random(0).randbytes(int(size)), time.monotonic()
        connection.send_bytes(message)
        print(json.dumps([connection.recv(), time.monotonic() - started]), flush=True)
    connection.send_bytes(b"")
"""


@pytest.fixture
def medium():
    """A medium with 200 Mbit/s of airtime, which a frame of 12,500 bytes takes for 1 ms."""
    pytest.importorskip("fcntl")
    from wifi_cell import Medium

    return Medium(200e6)


def test_a_lone_frame_takes_twice_its_airtime_and_3_to_7_ms(medium):
    delays = [medium.transmit(12_500, now) - now for now in range(1000)]
    assert (min(delays), max(delays)) == pytest.approx((0.004, 0.008), abs=5e-5)


def test_frames_share_the_air_in_order_and_a_full_queue_drops_them(medium):
    arrivals = [medium.transmit(12_500, now=1) for _ in range(150)]
    accepted = arrivals[: arrivals.index(None)]
    assert len(accepted) in (100, 101)
    assert not any(arrivals[len(accepted) :])
    assert accepted == sorted(accepted)
    for count, arrival in enumerate(accepted, 1):
        assert 0.003 <= arrival - (1 + count * 0.001) <= 0.007
    # The dropped frames took no airtime.
    assert 0.004 <= medium.transmit(12_500, now=1.101) - 1.101 <= 0.008


def test_rates_are_parsed_and_bad_ones_are_explained():
    assert Rate.parse("1Gbit") == (1e9, False)
    assert Rate.parse("wifi") == (200e6, True)
    assert Rate.parse("wifi:2.5mbit") == (2.5e6, True)
    for text in ("wifi:", "wifi:0mbit", "100", "1.2.3mbit"):
        with pytest.raises(ValueError, match="Give one like 10mbit"):
            Rate.parse(text)


@needs_root
@needs_sshd
def test_a_connection_delivers_over_wifi_and_survives_a_change_to_cable_and_back():
    if not (Path("/dev/net/tun").exists() and shutil.which("ip") and shutil.which("tc")):
        pytest.skip("needs /dev/net/tun and iproute2")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with EmulatedHosts("wifi") as hosts:
        server = hosts.start(2, [sys.executable, "-c", SERVER, ADDRESSES[2]], **pipes)
        assert server.stdout.readline()
        client = hosts.start(0, [sys.executable, "-c", CLIENT, ADDRESSES[2]], **pipes)

        def seconds_to_send(size):
            print(size, file=client.stdin, flush=True)
            digest, seconds = json.loads(client.stdout.readline())
            assert digest == hashlib.sha256(random.Random(0).randbytes(size)).hexdigest()
            return seconds

        # A busy machine only adds to these times.
        assert seconds_to_send(1) >= 0.006
        assert seconds_to_send(2_500_000) >= 0.2
        hosts.set_rate("1gbit")
        seconds_to_send(2_500_000)
        hosts.set_rate("wifi:4mbit")
        assert seconds_to_send(100_000) >= 0.4
        for process in (client, server):
            process.communicate()
            assert process.returncode == 0


def test_the_upscaler_has_351_convolutions_whose_outputs_stay_in_a_normal_range():
    torch.manual_seed(0)
    model, spreads = upscaler(), []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(lambda _, __, out: spreads.append(out.std().item()))
    with torch.no_grad():
        assert model(torch.randn(1, 3, 8, 10)).shape == (1, 3, 32, 40)
    assert len(spreads) == 351
    assert all(0.1 < spread < 1000 for spread in spreads)


@torch.no_grad()
def test_overlapping_tiles_are_exact_only_if_their_pad_covers_the_receptive_field():
    torch.manual_seed(0)
    model, x = upscaler(0, 4, 2).double(), torch.randn(1, 3, 19, 26).double()
    tiled = partial(in_overlapping_tiles, model, x, scale=4, tile=8)
    torch.testing.assert_close(tiled(pad=4), model(x))
    assert not torch.allclose(tiled(pad=1), model(x))
