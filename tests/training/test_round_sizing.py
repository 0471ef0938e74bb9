"""How an epoch's last batches are shared."""

from add_package.training.coordinator.round_sizing import fair_share


def test_shares_make_all_replicas_end_together():
    assert fair_share(50, 1, 0, [(4, 0)]) == 40
    assert fair_share(10, 1, 0, [(1, 4)]) == 7
    assert fair_share(10, 1, 0, [(1, 99)]) == 10
    assert fair_share(10, 1, 99, [(1, 0)]) == 0
