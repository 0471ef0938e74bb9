"""How long a round is, and how an epoch's last batches are shared."""

from types import SimpleNamespace

import pytest

from add_package.replication import dealing
from add_package.replication.dealing import Retrial, fair_share
from add_package.training.coordinator.round_sizing import round_seconds


def test_shares_make_all_replicas_end_together():
    assert fair_share(50, 1, 0, [(4, 0)]) == 40
    assert fair_share(5000, 1, 0, [(4, 0)]) == 4000
    assert fair_share(10, 1, 0, [(1, 4)]) == 7
    assert fair_share(10, 1, 0, [(1, 99)]) == 10
    assert fair_share(10, 1, 99, [(1, 0)]) == 0
    assert fair_share(2, 3, 0, [(1, 0)]) == 0


def test_a_worker_that_stays_too_slow_is_tried_ever_more_rarely(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(dealing, "time", clock)
    retrial = Retrial()

    def idle_seconds():
        started = clock.now
        while not retrial.revise(0, seconds=3):
            clock.now += 1
        retrial.note_work()
        return clock.now - started

    assert [idle_seconds() for _ in range(3)] == [30, 60, 120]
    assert retrial.revise(5, seconds=3) == 5
    assert idle_seconds() == 30


@pytest.mark.parametrize("batches", [8, 48, 5000])
def test_merging_keeps_to_its_share_however_short_the_epoch_is(batches):
    paces, merging = [0.12] * 3, 0.2
    assert len(paces) * merging / round_seconds(paces, batches, merging, 0.003, 0) <= 0.0801


def test_a_round_of_a_short_epoch_still_outlasts_its_transfer():
    paces = [2.0] * 3
    assert round_seconds(paces, 50, 0.01, 0.01, 0) == 3 * 2.0
    assert round_seconds(paces, 5000, 0.01, 0.01, 0) > 3 * 2.0
