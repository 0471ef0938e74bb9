"""An epoch's results, and the note on its progress bar."""

import torch

from add_package.reporting.loss_curve import LossCurve
from add_package.reporting.progress import Progress
from add_package.training.coordinator.metrics import EpochMetrics, first_number


def new_metrics(batches, loss_of, unit):
    (curve := LossCurve()).begin_epoch()
    return EpochMetrics(Progress(None, "train", batches, "batch"), curve, loss_of, unit)


def test_the_bar_shows_loss_speed_and_shares():
    metrics = new_metrics(4, lambda result: result, "samples")
    metrics.add_step((2.0, 10))
    assert str(metrics).startswith("loss 2.0000, ") and str(metrics).endswith("on this computer")
    metrics.add_round("b-0", [3], [(1.0, 10)])
    metrics.add_round("a-0", [1, 2], [(0.25, 10), (0.75, 10)])
    assert str(metrics).startswith("loss 1.0000, ")
    assert str(metrics).endswith(" samples/s, averaged, not exact: a-0 50%, b-0 25%")
    assert [loss for loss, _ in metrics.results()] == [2.0, 0.25, 0.75, 1.0]


def test_the_loss_of_any_result_is_its_first_real_number():
    metrics = new_metrics(2, first_number, "batches")
    metrics.add_step({"right": 7, "images": torch.ones(2), "loss": torch.tensor(0.5), "rate": 0.1})
    assert str(metrics).startswith("loss 0.5000, ")
    metrics.add_step(None)
    assert "loss" not in str(metrics)
