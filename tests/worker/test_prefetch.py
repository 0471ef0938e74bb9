"""Batches of tasks follow the link's latency."""

import pytest

from add_package.broker.worker_queue import Claim
from add_package.worker.prefetch import PrefetchPolicy

TASK = Claim("master", "abcd000000000001", "token")


def batch(round_trips, seconds=0.001, transfer=0.00005):
    policy = PrefetchPolicy()
    for trip in round_trips:
        policy.note_claim(trip)
    for _ in range(200):
        policy.note(TASK, seconds, transfer)
    return policy.batch_size(TASK)


def test_batches_grow_with_the_round_trip():
    sizes = [batch([trip]) for trip in (0.001, 0.01, 0.03, 0.1)]
    assert sizes == pytest.approx([20, 40, 120, 384], abs=1)


def test_one_slow_claim_does_not_make_a_link_far():
    assert batch([0.0002, 0.5]) == batch([0.0002])


def test_slow_or_large_tasks_are_not_hoarded():
    assert batch([0.03], seconds=5) == 0
    assert batch([0.03], seconds=0.5) == batch([0.03], transfer=0.2) == 1


@pytest.mark.parametrize(
    ("round_trip", "seconds", "size"), [(0.0002, 0.0001, 1), (0.01, 0.2, 1), (0.03, 0.025, 4)]
)
def test_tiles_come_in_batches_only_where_they_are_quicker_than_the_link(round_trip, seconds, size):
    policy = PrefetchPolicy()
    policy.note_claim(round_trip)
    for _ in range(10):
        policy.note_tile(seconds)
    assert policy.request(idle=False).batches == {"0000": size}
