"""How long a round is, and how an epoch's last batches are shared."""

import pytest

from add_package.replication.dealing import fair_share
from add_package.training.coordinator.round_sizing import round_seconds


def test_shares_make_all_replicas_end_together():
    assert fair_share(50, 1, 0, [(4, 0)]) == 40
    assert fair_share(5000, 1, 0, [(4, 0)]) == 4000
    assert fair_share(10, 1, 0, [(1, 4)]) == 7
    assert fair_share(10, 1, 0, [(1, 99)]) == 10
    assert fair_share(10, 1, 99, [(1, 0)]) == 0
    assert fair_share(2, 3, 0, [(1, 0)]) == 0


@pytest.mark.parametrize("batches", [8, 48, 5000])
def test_merging_keeps_to_its_share_however_short_the_epoch_is(batches):
    paces, merging = [0.12] * 3, 0.2
    assert len(paces) * merging / round_seconds(paces, batches, merging, 0.003, 0) <= 0.0801


def test_a_round_of_a_short_epoch_still_outlasts_its_transfer():
    paces = [2.0] * 3
    assert round_seconds(paces, 50, 0.01, 0.01, 0) == 3 * 2.0
    assert round_seconds(paces, 5000, 0.01, 0.01, 0) > 3 * 2.0
