"""Latency and rate are measured apart, and the forecast knows a shared medium."""

import pytest
import torch

import add_package as ap
from add_package.broker.messages import Times
from add_package.planning import profiler
from add_package.worker import probe
from support import conv, randn


@pytest.mark.parametrize("round_trip", [0.0002, 0.01, 0.03, 0.1])
@pytest.mark.parametrize("rate", [2.5e5, 1.25e6, 1.25e7, 1.25e8])
def test_the_rate_is_found_whatever_the_round_trip(monkeypatch, round_trip, rate):
    """The link is a model: TCP's window doubles in each round trip, and then stays."""
    window = 15_000

    def timed(transport, worker, timeout, size):
        nonlocal window
        fetching, left = round_trip * (size > 1), size
        while left > window and window < rate * round_trip:
            fetching, left, window = fetching + round_trip, left - window, 2 * window
        fetching += left / rate
        return 2 * round_trip + fetching, Times(
            1 + round_trip, 1 + round_trip + fetching, *[0] * 4, 1
        )

    monkeypatch.setattr(probe, "_timed", timed)
    link = probe.measure_link(None, "worker", 3)
    assert link.round_trip == pytest.approx(round_trip)
    assert link.latency == pytest.approx(2 * round_trip, abs=1e-5)
    assert 0.6 * rate < link.bytes_per_second < 1.05 * rate


@torch.no_grad()
def test_on_a_shared_medium_inputs_and_outputs_take_turns(master, pin_plan):
    seconds = []
    for is_shared in (False, True):
        pin_plan(is_remote=True, bytes_per_second=1e6, latency=0, is_half_duplex=is_shared)
        fast = ap.distribute(conv(), master, split="batch", tile=1)
        seconds.append(ap.explain(fast, randn(64, 3, 64, 64)).seconds)
    assert seconds[1] == pytest.approx(2 * seconds[0], rel=0.1)


def test_a_link_is_timed_again_after_a_doubt_but_not_at_once(master, monkeypatch):
    rates, usual = [1e8, 1e9], profiler.Profiler._profile
    monkeypatch.setattr(profiler, "measure_link", lambda *_: probe.LinkSpeed(rates.pop(), 0, 0))
    monkeypatch.setattr(
        profiler.Profiler, "_profile", lambda *a: usual(*a)._replace(is_remote=True)
    )
    speeds, found = profiler.profiler_of(master._queue), []
    for pause in (1000, 1000, 0):
        monkeypatch.setattr(profiler, "_RECHECK_SECONDS", pause)
        speeds.doubt_links()
        speeds.probe()
        found.append(speeds.profiles()[0].bytes_per_second)
    assert found == [1e9, 1e9, 1e8]
