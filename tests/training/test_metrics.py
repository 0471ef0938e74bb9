"""An epoch's loss, and the note on its progress bar."""

import torch

from add_package.training.coordinator.metrics import EpochMetrics
from add_package.training.messages import RoundReport


def report(batches, samples, loss_sum):
    return RoundReport(batches, samples, loss_sum, None, {}, 0.0, 0.0, 0, 0, None)


def test_the_bar_shows_loss_speed_and_shares():
    metrics = EpochMetrics(4)
    metrics.add_step(torch.tensor(2.0), 10)
    assert str(metrics).startswith("loss 2.0000, ") and str(metrics).endswith("on this computer")
    metrics.add_round("b-0", report(1, 10, 10.0))
    metrics.add_round("a-0", report(2, 20, 10.0))
    assert str(metrics).startswith("loss 1.0000, ")
    assert str(metrics).endswith(" samples/s, averaged, not exact: a-0 50%, b-0 25%")
